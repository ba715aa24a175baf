"""The parts of a loaded model, which Model, its Sessions and their streams all work through."""

import logging
import os
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from strata._binding.engine import Engine, Tokens
from strata._chat import Dialect, MaskerFactory, Tool
from strata._errors import ContextOverflowError, ModelFileError
from strata._gguf import Pack
from strata._gguf.fingerprint import fingerprint
from strata._loading.expert_scores import ExpertScores
from strata._options import sampling_defaults
from strata._scheduling import Job, PrefixCache, Scheduler
from strata._scheduling.archive import DiskArchive
from strata._text import ChatTemplate, Tokenizer

T = TypeVar("T")
logger = logging.getLogger("strata")

POLL_SECONDS = 0.05  # the longest that a wait goes without a look at Ctrl-C


def deadline_for(timeout: float | None) -> float:
    return float("inf") if timeout is None else time.monotonic() + timeout


class Runtime:
    """It takes the engine over, and closes it when it is closed, collected or left over at exit."""

    def __init__(
        self,
        pack: Pack,
        engine: Engine,
        context: int,
        tokenizer: Future[Tokenizer],
        cache_dir: Path | None,
        cache_bytes: int,
        scores: ExpertScores | None,
    ) -> None:
        try:
            self.engine, self.context, self.path = engine, context, pack.paths[0]
            self._tensors, self._head = pack.tensors, pack.head
            mapped = {tensor.path for tensor in (*pack.tensors.values(), *pack.head.values())}
            self._files = {path.absolute(): path.stat() for path in mapped}
            name = pack.metadata.get("general.name")
            self.name: str = name if isinstance(name, str) and name else self.path.stem
            self.architecture: str = pack.metadata["general.architecture"]
            self.tokenizer = tokenizer.result()
            self.vocabulary_hash = hash(tuple(pack.metadata["tokenizer.ggml.tokens"]))
            if self.tokenizer.size != engine.vocabulary:
                raise ModelFileError(
                    f"{self.path}: the tokenizer has {self.tokenizer.size} tokens, "
                    f"and the weights {engine.vocabulary}"
                )
            self.template = ChatTemplate(pack.metadata, self.tokenizer)
            self.dialect = Dialect(pack.metadata, self.tokenizer)
            self.maskers = MaskerFactory(self.tokenizer, self.dialect, engine.vocabulary)
            self.sampling = sampling_defaults(pack.metadata)
            archive = None
            if cache_dir:
                owner = f"{self.fingerprint[:24]}-{self.head_fingerprint[:12]}"
                archive = DiskArchive(cache_dir, cache_bytes, owner, engine)
            self.scheduler = Scheduler(engine, PrefixCache(archive), scores.write if scores else None)
        except BaseException:
            engine.close()
            raise
        self._finalizer = weakref.finalize(self, self.scheduler.close)

    def close(self) -> None:
        self._finalizer()
        self.template.close()

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self._tensors)

    @cached_property
    def head_fingerprint(self) -> str:
        """State includes the head's, so it serves only a Model with the same head, or with none."""
        return fingerprint(self._head)

    def render(
        self,
        messages: Sequence[Any],
        tools: Sequence[Tool],
        options: Mapping[str, Any],
        *,
        for_reply: bool = True,
    ) -> list[int]:
        variables: Mapping[str, Any] = options.get("template_options") or {}
        if (think := options.get("think")) is not None:
            variables = {"enable_thinking": bool(think), **variables}
        messages, definitions = self.dialect.prepare(messages, tools)
        return self.template.render(
            messages, tools=definitions, add_generation_prompt=for_reply, options=variables
        )

    def check_ids(self, ids: Any, *, room: int = 0) -> Tokens:
        """`ids` as an array, if they are all in the vocabulary and leave `room` tokens of the context."""
        tokens = np.asarray(None if isinstance(ids, str | bytes) else ids)
        if tokens.shape == (0,):
            raise ValueError("the prompt is empty")
        if tokens.ndim != 1 or (tokens.dtype.kind not in "iu" and not all(type(i) is int for i in ids)):
            raise TypeError(f"token ids must be a flat sequence of integers, not {ids!r:.60}")
        if len(wrong := np.flatnonzero((tokens < 0) | (tokens >= self.engine.vocabulary))):
            raise ValueError(
                f"token id {tokens[wrong[0]]} at position {wrong[0]} "
                f"is outside the vocabulary of {self.engine.vocabulary}"
            )
        if len(tokens) + room > self.context:
            raise ContextOverflowError(
                len(tokens) if len(tokens) > self.context else len(tokens) + room, self.context
            )
        return tokens.astype(np.int32)

    def marks(self, prompt: Tokens) -> list[int]:
        """Where to snapshot recurrent state: after the first message, the last two, and a few between."""
        ends = (np.flatnonzero(np.isin(prompt, list(self.tokenizer.stop_ids))) + 1).tolist()
        if not ends:
            return [len(prompt) - 1]
        marks = ends[-2:]
        for end in reversed(ends[1:-2]):
            if len(prompt) - end >= max(256, 2 * (len(prompt) - marks[0])):
                marks.insert(0, end)
        return [ends[0], *marks]

    def submit(self, job: Job) -> None:
        """Touching mapped weights that their file has lost would end the process, so look at it first."""
        for path, opened in self._files.items():
            with suppress(OSError):  # a file that is deleted or replaced stays mapped
                if os.path.samestat(now := path.stat(), opened) and now.st_size != opened.st_size:
                    raise ModelFileError(f"{path}: it was overwritten while in use: open the Model again")
        self.scheduler.submit(job)

    def call(self, task: Callable[[PrefixCache], T], timeout: float | None) -> T:
        """Run `task` on the worker, and wait for it."""
        future, deadline = self.scheduler.call(task), deadline_for(timeout)
        while not wait([future], POLL_SECONDS).done:
            self.scheduler.check_alive()
            if time.monotonic() > deadline:
                raise TimeoutError("the request did not finish within its timeout")
        return future.result()

    def wait(self, job: Job, seconds: float = POLL_SECONDS) -> None:
        """Wait a little for the job to change, and raise whatever has ended it."""
        self.scheduler.check_alive()
        if not job.finished:
            job.changed.wait(min(seconds, job.deadline - time.monotonic()))
        if job.error:
            raise job.error
        if not job.finished and time.monotonic() > job.deadline:
            raise TimeoutError("the request did not finish within its timeout")

    def run(self, job: Job) -> None:
        """See a job that needs no reader through, or cancel it if the wait is interrupted."""
        try:
            self.submit(job)
            while not job.finished or job.error:
                self.wait(job)
        finally:
            self.scheduler.cancel(job)
