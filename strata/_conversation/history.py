"""What Session and AsyncSession share: a history, its options, and a pin in the prefix cache."""

import copy
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeAlias, cast

import numpy as np

from strata._binding.engine import Tokens
from strata._chat import Schema, as_tools
from strata._chat.rounds import (
    last_results,
    pending_calls,
    result_message,
    with_every_call_answered,
    with_last_round_reopened,
)
from strata._conversation.options import ChatOptions, check_options, override
from strata._conversation.replying import Replying
from strata._conversation.session_file import SavedSession
from strata._conversation.stream import Stream
from strata._conversation.turn import Request
from strata._errors import (
    BusyError,
    ClosedError,
    ContextOverflowError,
    OutOfMemoryError,
    SessionFileError,
    TemplateError,
)
from strata._events import Message, Reply
from strata._runtime import Runtime, deadline_for, logger
from strata._scheduling import Job, Pin, PrefixCache, shared_length
from strata._support.arguments import check_number
from strata._text import normalize_messages
from strata.speculative import SpeculativeDecoder
from strata.speculative._drafting import Drafting

Input: TypeAlias = str | Mapping[str, Any] | Sequence[Any] | None


def as_list(given: Input) -> Sequence[Any]:
    """Messages that are not checked yet."""
    if given is None:
        return []
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    return given if isinstance(given, Sequence) else [given]


def as_messages(given: Input) -> list[Message]:
    return normalize_messages(as_list(given))


class History:
    def __init__(self, runtime: Runtime, messages: list[Message], options: Mapping[str, Any]) -> None:
        runtime.scheduler.check_open()
        self.runtime = runtime
        self.messages = messages  # replaced, never changed, so forks and streams can share it
        self.options = check_options(options, chat=True)
        if self.options.get("continue_final_message"):
            raise ValueError("continue_final_message is an option of one call, not of a Session")
        Drafting(runtime, self.options)  # refuses an unfit decoder now, not at the first turn
        self._pin = Pin()
        self._holders: dict[str, object] = {}
        self._closed = False

    def check_open(self) -> None:
        if self._closed:
            raise ClosedError("the Session is closed")
        self.runtime.scheduler.check_open()

    def close(self) -> None:
        self._closed = True
        self._pin = Pin()  # the cache forgets a pin once nothing refers to it

    def claim(self, holder: object) -> None:
        """Unlike a lock it knows its holder, so a release is safe wherever Ctrl-C has struck."""
        self.check_open()
        if self._holders.setdefault("turn", holder) is not holder:
            raise BusyError("the Session is in the middle of another turn; fork it to run two at once")

    def release(self, holder: object) -> None:
        if self._holders.get("turn") is holder:
            del self._holders["turn"]

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        holder = object()
        try:
            self.claim(holder)
            yield
        finally:
            self.release(holder)

    def merged(self, options: Mapping[str, Any]) -> ChatOptions:
        return override(self.options, check_options(options, chat=True))

    def deadline(self, timeout: float | None) -> float:
        """For a call whose only option is `timeout`."""
        options = self.merged({} if timeout is None else {"timeout": timeout})
        return deadline_for(options.get("timeout"))

    def stream(self, given: Input, options: Mapping[str, Any], *, exclusive: bool = True) -> Stream:
        """Without `exclusive`, the caller already holds the turn."""
        holder = object()

        def begin() -> Request:
            if exclusive:
                self.claim(holder)
            messages = self.messages + as_messages(given)
            merged = self.merged(options)
            if not merged.get("continue_final_message"):  # or that message would not be the last
                messages = with_every_call_answered(messages)
            return Request(messages, True, merged, self._pin, last_results(self.messages))

        return Stream(Replying(self.runtime, begin, self._commit, partial(self.release, holder)))

    def _commit(self, request: Request, reply: Reply) -> None:
        before = request.prompt[:-1] if request.options.get("continue_final_message") else request.prompt
        self.messages = [*cast(list[Message], before), copy.deepcopy(reply.message)]

    def fork(self) -> Self:
        self.check_open()
        fork = copy.copy(self)
        fork._pin = Pin()
        fork._holders = {}
        # On the worker, which may not have pinned the last turn yet.
        self.runtime.scheduler.call(partial(PrefixCache.share, original=self._pin, pin=fork._pin))
        return fork

    def rewind(self, turns: int) -> None:
        turns = check_number("turns", turns, int, 0, math.inf)
        with self.exclusive():
            roles = [message["role"] for message in self.messages]
            starts = [i for i, role in enumerate(roles) if role == "user" and roles[i - 1 : i] != ["user"]]
            if turns > len(starts):
                raise ValueError(f"cannot rewind {turns} turns: the Session has {len(starts)}")
            if turns:
                self.messages = with_last_round_reopened(self.messages[: starts[-turns]])

    def _known_prefix(self, messages: list[Message], deadline: float) -> Tokens:
        """The tokens that the next prompt will begin with, whatever is said next."""
        tools = as_tools(self.options.get("tools") or ())
        render = partial(
            self.runtime.render, tools=tools, options=self.options, must_fit=True, deadline=deadline
        )
        calls = pending_calls(messages)
        if messages and messages[-1]["role"] in ("user", "tool") and not calls:
            return self.runtime.check_ids(render(messages, for_reply=False), rendered=True)
        # Templates may refuse a history without a question, or write earlier turns differently before one.
        # So two next messages are tried, and what their prompts share is known.
        prompts = []
        for text in ("a", "?"):
            following = result_message(calls[0], text) if calls else {"role": "user", "content": text}
            prompts.append(np.array(render([*messages, following])))
        return self.runtime.check_ids(
            prompts[0][: max(1, shared_length(prompts[0], prompts[1]))], rendered=True
        )

    def prefill_job(self, deadline: float) -> Job:
        messages = self.messages
        prompt = self._known_prefix(messages, deadline)
        # The last token may merge with the next message's first character.
        return Job(
            prompt=prompt,
            sights=self.runtime.sights(prompt, messages),
            marks=[*self.runtime.marks(prompt), len(prompt) - 1],
            pin=self._pin,
            deadline=deadline,
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        self.check_open()
        messages = self.messages
        try:
            prompt = self._known_prefix(messages, math.inf)
        except (
            ContextOverflowError,
            TemplateError,
            ValueError,
        ):  # the messages are worth saving all the same
            prompt = np.empty(0, np.int32)

        def export(prefixes: PrefixCache) -> Any:
            sequence = prefixes.find(prompt)[0]
            return None if sequence is None else sequence.export()

        state = self.runtime.call(export, self.options.get("timeout"))
        definitions = [tool.definition for tool in as_tools(self.options.get("tools") or ())]
        options = {**self.options, "tools": definitions or None}
        if options.get("schema") is not None:
            options["schema"] = Schema(options["schema"]).json_schema
        if isinstance(options.get("decoder"), SpeculativeDecoder):
            del options["decoder"]
        runtime = self.runtime
        saved = SavedSession(
            runtime.fingerprint,
            runtime.head_fingerprint,
            runtime.name,
            messages,
            options,
            state,
            runtime.engine.arithmetic,
        )
        saved.write(Path(path))

    @classmethod
    def load(cls, runtime: Runtime, path: str | os.PathLike[str], options: Mapping[str, Any]) -> Self:
        runtime.scheduler.check_open()
        saved = SavedSession.read(Path(path))
        if saved.fingerprint != runtime.fingerprint:
            raise SessionFileError(
                f"{path}: it was saved with another model file ({saved.model}), not {runtime.path.name}"
            )
        if saved.options.get("decoder") == "mtp" and not runtime.engine.has_draft_head:
            saved.options["decoder"] = "auto"
        # Those that the caller replaces are not checked, so a tool that is refused today locks nobody out.
        kept = {name: value for name, value in saved.options.items() if name not in options}
        try:
            history = cls(runtime, saved.messages, kept)
        except (TypeError, ValueError) as error:
            raise SessionFileError(f"{path}: damaged, or it has an option to replace: {error}") from error
        history = cls(runtime, history.messages, history.merged(options))
        if saved.head != runtime.head_fingerprint:
            logger.info("%s: its state will be rebuilt from its messages: the MTP head differs", path)
            return history
        if runtime.engine.repeatable and saved.arithmetic != runtime.engine.arithmetic:
            logger.info("%s: its state will be rebuilt from its messages: the arithmetic differs", path)
            return history

        runtime.call(partial(history._restore, saved, path), history.options.get("timeout"))
        return history

    def _restore(self, saved: SavedSession, path: str | os.PathLike[str], prefixes: PrefixCache) -> None:
        while saved.state is not None:
            try:
                prefixes.add([self.runtime.engine.restore(saved.state)], self._pin)
                return
            except (ValueError, OutOfMemoryError) as error:
                if isinstance(error, OutOfMemoryError) and prefixes.evict(pinned_too=False):
                    continue
                logger.info("%s: its state will be rebuilt from its messages: %s", path, error)
                return
