"""The parts of a loaded model, which Model, its Sessions and their streams all work through."""

import logging
import math
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from strata._binding.engine import Engine, Tokens
from strata._chat import CheckedTool, Dialect, MaskerFactory
from strata._chat.rounds import with_every_call_answered, with_faults_unwrapped
from strata._chat.trimming import render_trimmed
from strata._chat.unfinished import Unfinished
from strata._errors import BusyError, ClosedError, ContextOverflowError, ModelFileError
from strata._events import Message
from strata._gguf import Pack
from strata._loading.expert_scores import ExpertScores
from strata._loading.open_files import OpenFiles
from strata._loading.towers import Joined, tower_advice
from strata._options import sampling_defaults, thinking_budget
from strata._scheduling import Job, PrefixCache, Scheduler, Stats
from strata._scheduling.archive import DiskArchive
from strata._scheduling.sights import Sight
from strata._support.counters import Counters
from strata._support.shutdown import delays_exit
from strata._support.wakeup import Wakeup
from strata._text import ChatTemplate, Tokenizer, normalize_messages
from strata._text.pictures import marks_in, urls_in, with_marks
from strata._vision import Picture, Vision

T = TypeVar("T")
logger = logging.getLogger("strata")

POLL_SECONDS = 0.05  # the longest that a wait goes without a look at Ctrl-C
# Only a stalled worker ends a job without a word, so a task that is notified of all else can sleep this long.
_IDLE_SECONDS = 1.0
_CLOSEST_MARKS = 256  # tokens; a snapshot is large, and fewer than these are read again quickly


def deadline_for(timeout: float | None) -> float:
    return math.inf if timeout is None else time.perf_counter() + timeout


def timed_out() -> TimeoutError:
    return TimeoutError("the request did not finish within its timeout")


def name_of(pack: Pack) -> str:
    name = pack.metadata.get("general.name")
    return name if isinstance(name, str) and name else pack.paths[0].stem


class Runtime:
    """It takes the engine over, and closes it when it is closed, collected or left over at exit."""

    def __init__(
        self,
        pack: Pack,
        files: OpenFiles,
        engine: Engine,
        context: int,
        tokenizer: Future[Tokenizer],
        cache_dir: Path | None,
        cache_bytes: int,
        scores: ExpertScores | None,
        tower: Joined | None,
        tower_options: dict[str, Any],
    ) -> None:
        try:
            files.check_names()
            self.engine = engine
            self.context = context
            self.counters = Counters()
            self.path = pack.paths[0]
            self.fingerprint = files.fingerprint
            self.head_fingerprint = files.head_fingerprint
            self._files = files
            self.name = name_of(pack)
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
                if engine.repeatable:  # state from any other arithmetic would change its bits
                    owner += f"-{engine.arithmetic}"
                archive = DiskArchive(cache_dir, cache_bytes, owner, engine)
            self.scheduler = Scheduler(engine, PrefixCache(archive), scores.write if scores else None)
        except BaseException:
            engine.close()
            raise
        self._parts = ExitStack()
        self._finalizer = weakref.finalize(self, self._parts.close)
        self._parts.callback(self.scheduler.close)
        self.vision = None
        if tower:
            self.vision = Vision(tower, tower_options, self.tokenizer, self.scheduler.wake)
            self._parts.callback(self.vision.close)

    def close(self) -> None:
        with suppress(ClosedError), delays_exit():  # if it is too late, the exit runs the finalizer
            self._finalizer()
            self.template.close()
            self._files.close()

    def check_open(self) -> None:
        self.scheduler.check_open()

    def stats(self) -> Stats:
        return self.scheduler.stats()

    def render(
        self,
        messages: Sequence[Any],
        tools: Sequence[CheckedTool],
        options: Mapping[str, Any],
        *,
        for_reply: bool = True,
        must_fit: bool = False,
        deadline: float = math.inf,
    ) -> list[int]:
        """With `must_fit`, a prompt that is far over the context is refused before all of it is tokenized.

        The rows of a picture have negative ids, for which a job needs `sights`.
        """
        checked = normalize_messages(messages)
        pictures = self._pictures(checked)
        checked = with_marks(checked)
        unfinished = None
        if options.get("continue_final_message"):
            unfinished = Unfinished.last_of(checked, self.dialect)
            checked.pop()
        if unfinished and must_fit:  # these give up early on text that is far too long
            self.tokenizer.encode_prompt(unfinished.content, limit=self.context, deadline=deadline)
            self.tokenizer.encode_prompt(unfinished.reasoning, limit=self.context, deadline=deadline)
        checked = with_every_call_answered(checked)
        render = partial(
            self._render,
            pictures=pictures,
            unfinished=unfinished,
            tools=tools,
            options=options,
            for_reply=for_reply,
            limit=self.context if must_fit else None,
            deadline=deadline,
        )
        if options.get("overflow") != "trim":
            return render(checked)
        count = partial(self._count, pictures=pictures, deadline=deadline)
        return render_trimmed(render, checked, tools, count, self.context, options.get("max_tokens"))

    def _pictures(self, messages: Sequence[Message]) -> dict[int, Picture]:
        """By the numbers of their marks."""
        urls = list(urls_in(messages))
        if self.vision:
            return dict(enumerate(map(self.vision.picture, urls))) | self.vision.lent
        if urls:
            raise ValueError(f"{self.name} reads only text: {tower_advice(self.architecture)}")
        return {}

    def sights(self, prompt: Tokens, messages: Sequence[Any]) -> list[Sight]:
        """For a job whose prompt was rendered from these normalized messages."""
        if self.vision is None or prompt.min() >= 0:
            return []
        return self.vision.sights(prompt, self._pictures(messages).values())

    def with_placeholders(self, prompt: list[int]) -> list[int]:
        return [self.vision.placeholder if id < 0 else id for id in prompt] if self.vision else prompt

    def clear_cache(self, prefixes: PrefixCache) -> None:
        prefixes.clear()
        if self.vision:
            self.vision.clear()

    def _count(self, text: str, pictures: Mapping[int, Picture], deadline: float) -> int:
        """Exact only up to a little over the context."""
        rows = sum(len(pictures[number].cut.moves) for number in marks_in(text))
        try:
            return rows + len(self.tokenizer.encode_prompt(text, limit=self.context, deadline=deadline))
        except ContextOverflowError as error:
            return error.needed

    def _render(
        self,
        messages: list[Message],
        pictures: Mapping[int, Picture],
        unfinished: Unfinished | None,
        tools: Sequence[CheckedTool],
        options: Mapping[str, Any],
        for_reply: bool,
        limit: int | None,
        deadline: float,
    ) -> list[int]:
        variables: Mapping[str, Any] = options.get("template_options") or {}
        think = options.get("think")
        if think is not None:
            variables = {"enable_thinking": thinking_budget(think) != 0, **variables}
        messages, definitions = self.dialect.prepare(list(map(with_faults_unwrapped, messages)), tools)
        shown = [pictures[number] for message in messages for number in marks_in(message["content"])]
        rows = sum(len(picture.cut.moves) for picture in shown)
        if limit is not None and rows > limit:
            raise ContextOverflowError(rows, limit, at_least=True)
        prompt = self.template.render(
            messages,
            tools=definitions,
            add_generation_prompt=for_reply,
            options=variables,
            effort=think if isinstance(think, str) else None,
            limit=limit,
            deadline=deadline,
            picture=self.vision.markers if self.vision else "",
        )
        if self.vision and shown:
            prompt = self.vision.expand(prompt, shown)
        if unfinished:
            prompt += unfinished.tokens_after(prompt, self.dialect, self.tokenizer)
        return prompt

    def check_ids(self, ids: Any, *, room: int = 0, rendered: bool = False) -> Tokens:
        """`ids` as an array, if they are all in the vocabulary and leave `room` tokens of the context.

        Only those that were `rendered` may be a picture's.
        """
        tokens = np.asarray(None if isinstance(ids, str | bytes) else ids)
        if tokens.shape == (0,):
            raise ValueError("the prompt is empty")
        if tokens.ndim != 1 or (tokens.dtype.kind not in "iu" and not all(type(i) is int for i in ids)):
            raise TypeError(f"token ids must be a flat sequence of integers, not {ids!r:.60}")
        wrong = np.flatnonzero(((tokens < 0) & (not rendered)) | (tokens >= self.engine.vocabulary))
        if len(wrong):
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
        ends = (np.flatnonzero(np.isin(prompt, list(self.tokenizer.message_ends))) + 1).tolist()
        if not ends:
            return [len(prompt) - 1]
        marks = ends[-2:]
        for end in reversed(ends[1:-2]):
            if len(prompt) - end >= max(_CLOSEST_MARKS, 2 * (len(prompt) - marks[0])):
                marks.insert(0, end)
        return [ends[0], *marks]

    def submit(self, job: Job) -> None:
        self.scheduler.check_open()
        self._files.check_content()
        self.scheduler.submit(job)

    def check_result(self, job: Job) -> None:
        """For a job that has ended. If the weights changed under it, its result and its state are wrong."""
        try:
            self._files.check_content()
        except ModelFileError:
            with suppress(ClosedError, BusyError):
                self.scheduler.call(partial(PrefixCache.distrust, tokens=job.prompt))
            raise

    def call(self, task: Callable[[PrefixCache], T], timeout: float | None) -> T:
        """Run `task` on the worker, and wait for it."""
        future = self.scheduler.call(task)
        deadline = deadline_for(timeout)
        while not wait([future], POLL_SECONDS).done:
            self.scheduler.check_alive()
            if time.perf_counter() > deadline:
                raise timed_out()
        return future.result()

    async def call_async(self, task: Callable[[PrefixCache], T]) -> T:
        future = self.scheduler.call(task)
        done = Wakeup()
        future.add_done_callback(lambda _: done.notify())
        while not future.done():
            self.scheduler.check_alive()
            await done.wait_async(_IDLE_SECONDS)
        return future.result()

    def wait(self, job: Job, seconds: float = POLL_SECONDS) -> None:
        """Wait a little for the job to change, and raise whatever has ended it."""
        self.scheduler.check_alive()
        if not job.finished:
            job.changed.wait(min(seconds, job.deadline - time.perf_counter()))
        if job.error:
            raise job.error
        if not job.finished and time.perf_counter() > job.deadline:
            raise timed_out()

    async def wait_async(self, job: Job, seconds: float = _IDLE_SECONDS) -> None:
        await job.changed.wait_async(min(seconds, job.deadline - time.perf_counter()))

    def run(self, job: Job) -> None:
        """See a job that needs no reader through, or cancel it if the wait is interrupted."""
        try:
            self.submit(job)
            self.finish(job)
        finally:
            self.scheduler.cancel(job)

    async def run_async(self, job: Job) -> None:
        try:
            self.submit(job)
            await self.finish_async(job)
        finally:
            self.scheduler.cancel(job)

    def finish(self, job: Job) -> None:
        """Wait for the end of a job that was submitted."""
        while not job.finished or job.error:
            self.wait(job)
        self.check_result(job)

    async def finish_async(self, job: Job) -> None:
        while not job.finished or job.error:
            await self.wait_async(job)
            self.wait(job, 0)
        self.check_result(job)
