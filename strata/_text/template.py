"""Messages to a prompt's token ids, through the model's own chat template."""

import math
import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from strata._errors import TemplateError
from strata._text.efforts import EFFORTS, nearest_effort, taken_efforts
from strata._text.guard import GUARD, Guard, MarkedText
from strata._text.messages import Message, plain, template_messages
from strata._text.pictures import as_parts, between_marks, mark, marks_in
from strata._text.sandbox import Sandbox
from strata._text.system_messages import place_system_messages
from strata._text.tokenizer import Tokenizer

_KEY = "tokenizer.chat_template"
_SAMPLE = "A sample."
_CHARACTERS_PER_TOKEN = 8  # twice what prose has, so that a prompt that fits is seldom encoded twice
_CHARACTERS_PER_SECOND = 5e6  # roughly what rendering and encoding together get through


class ChatTemplate:
    """Any thread may render. A missing or broken template is an error only then: raw prompts need none."""

    def __init__(self, metadata: Mapping[str, Any], tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._source = metadata.get(_KEY, metadata.get(f"{_KEY}.default"))
        self._tool_source = metadata.get(f"{_KEY}.tool_use", self._source)
        self._guards: dict[str, Guard] = {}
        self._probed: dict[tuple[str, str], str | None] = {}
        self._shown: dict[tuple[str, str, str, bool], str] = {}
        self._sandbox = Sandbox()

    def close(self) -> None:
        self._sandbox.close()

    @property
    def source(self) -> str:
        """The Jinja text that renders a chat without tools; empty if there is none."""
        return self._source if isinstance(self._source, str) else ""

    @property
    def tool_source(self) -> str:
        """The Jinja text that renders a chat with tools; empty if there is none."""
        return self._tool_source if isinstance(self._tool_source, str) else ""

    @property
    def reads_effort(self) -> bool:
        """Whether the `effort` of `render` has any effect."""
        return bool(self._efforts_of(self.source))

    def render(
        self,
        messages: Sequence[Any],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        options: Mapping[str, Any] | None = None,
        effort: str | None = None,
        limit: int | None = None,
        deadline: float = math.inf,
        picture: str = "",
    ) -> list[int]:
        """`options` are further variables of the template. Only a `MarkedText` can bring in a marker.

        `effort` is one of `EFFORTS`. `limit` and `deadline` are those of `Tokenizer.encode_prompt`.
        `picture` is the markers that stand for a picture's mark, where the template writes none itself.
        """
        turns = template_messages(messages)
        tools = plain(tools, "tools")
        options = plain(options, "options")
        if not turns:
            raise ValueError("messages is empty")
        if any(isinstance(turn["content"], list) for turn in turns):
            raise ValueError("a template reads only text, with a mark for each picture")
        if not isinstance(tools, list | None) or not all(isinstance(tool, dict) for tool in tools or ()):
            raise TypeError("tools should be a list of dicts")
        if not isinstance(options, dict | None):
            raise TypeError(f"template options should be a dict, not {type(options).__name__}")
        if effort is not None and effort not in EFFORTS:
            raise ValueError(f"a reasoning effort should be one of {', '.join(EFFORTS)}, not {effort!r}")
        for turn, message in zip(turns, messages, strict=True):
            if isinstance(message, dict) and isinstance(message.get("content"), MarkedText):
                turn["content"] = message["content"]
            if isinstance(message, dict) and "tool_calls" in turn:
                _keep_arguments_as_text(turn["tool_calls"], message["tool_calls"])

        source = self._source if tools is None else self._tool_source
        if not isinstance(source, str) or not source:
            raise TemplateError("the model file has no chat template: pass a raw prompt instead of messages")
        options = options or {}
        if effort is not None and (taken := self._efforts_of(source)):
            options.setdefault("reasoning_effort", nearest_effort(effort, taken))
        self._refuse_early(turns, limit, deadline)
        turns = place_system_messages(turns, partial(self._probe, source))
        text = self._run(source, turns, tools, add_generation_prompt, options, picture)
        return self._tokenizer.encode_prompt(text, GUARD, limit=limit, deadline=deadline)

    def _refuse_early(self, turns: list[Message], limit: int | None, deadline: float) -> None:
        """Spares the template a chat that is far too long. Only text that no template leaves out counts."""
        texts = [turn["content"].strip() for turn in turns if turn["role"] == "user" or turn is turns[-1]]
        room = math.inf if limit is None else _CHARACTERS_PER_TOKEN * limit
        reach = _CHARACTERS_PER_SECOND * (deadline - time.perf_counter())
        if sum(map(len, texts)) > min(room, reach):
            self._tokenizer.encode_prompt("\n".join(texts), limit=limit, deadline=deadline)

    def _efforts_of(self, source: str) -> list[str]:
        return taken_efforts(source, partial(self._probe, source))

    def _probe(self, source: str, turns: list[Message], options: Mapping[str, Any]) -> str | None:
        """The text of a small chat that shows what the template takes, or None if the template refuses it."""
        key = (source, repr((turns, options)))
        if key not in self._probed:
            try:
                self._probed[key] = self._run(source, turns, None, True, options)
            except TemplateError:
                self._probed[key] = None
        return self._probed[key]

    def _run(
        self,
        source: str,
        turns: list[Message],
        tools: Sequence[Mapping[str, Any]] | None,
        add_generation_prompt: bool,
        options: Mapping[str, Any],
        picture: str = "",
    ) -> str:
        if source not in self._guards:
            self._guards[source] = Guard(self._tokenizer.markers, source)
        guarded = [self._guards[source](turn) | {"role": turn["role"]} for turn in turns]
        needs_parts = self._needs_parts(source)
        for turn in guarded:
            text = turn["content"]
            has_pictures = bool(picture and marks_in(text))
            if needs_parts or (has_pictures and picture in self._shows(source, turn["role"], mark(0), True)):
                turn["content"] = as_parts(text)
            elif has_pictures:
                turn["content"] = picture.join(between_marks(text))
        return self._run_guarded(source, guarded, tools, add_generation_prompt, options)

    def _needs_parts(self, source: str) -> bool:
        """Some templates that know pictures drop a message whose content is a string."""
        if "image" not in source or _SAMPLE in self._shows(source, "user", _SAMPLE, False):
            return False
        return _SAMPLE in self._shows(source, "user", _SAMPLE, True)

    def _shows(self, source: str, role: str, text: str, in_parts: bool) -> str:
        """What the template makes of a chat that ends with this message. Empty if it refuses."""
        key = (source, role, text, in_parts)
        if key not in self._shown:
            before = [] if role == "user" else [{"role": "user", "content": "Hi"}]
            last = {"role": role, "content": as_parts(text) if in_parts else text}
            try:
                self._shown[key] = self._run_guarded(source, [*before, last], None, True, {})
            except TemplateError:
                self._shown[key] = ""
        return self._shown[key]

    def _run_guarded(
        self,
        source: str,
        turns: list[Message],
        tools: Sequence[Mapping[str, Any]] | None,
        add_generation_prompt: bool,
        options: Mapping[str, Any],
    ) -> str:
        guard = self._guards[source]
        variables = {
            "messages": turns,
            "tools": guard(tools),
            "add_generation_prompt": bool(add_generation_prompt),
        }
        for name, token in (("bos_token", self._tokenizer.bos_id), ("eos_token", self._tokenizer.eos_id)):
            variables[name] = "" if token is None else self._tokenizer.piece(token).decode(errors="replace")
        for name, value in options.items():
            if name in variables or not name.isidentifier():
                raise ValueError(f"{name!r} cannot be the name of a template option")
            variables[name] = guard(value)
        return self._sandbox.render(source, {"documents": None} | variables)


def _keep_arguments_as_text(calls: list[Message], given: Sequence[Any]) -> None:
    """Those that are a `MarkedText` were written for a template that takes no object."""
    for call, original in zip(calls, given, strict=True):
        match original:
            case {"function": {"arguments": MarkedText() as text}}:
                call["function"]["arguments"] = text
