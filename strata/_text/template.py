"""Messages to a prompt's token ids, through the model's own chat template."""

from collections.abc import Mapping, Sequence
from typing import Any

from strata._errors import TemplateError
from strata._text.guard import GUARD, Guard, MarkedText
from strata._text.messages import plain, template_messages
from strata._text.sandbox import Sandbox
from strata._text.tokenizer import Tokenizer

_KEY = "tokenizer.chat_template"


class ChatTemplate:
    """Any thread may render. A missing or broken template is an error only then: raw prompts need none."""

    def __init__(self, metadata: Mapping[str, Any], tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._source = metadata.get(_KEY, metadata.get(f"{_KEY}.default"))
        self._tool_source = metadata.get(f"{_KEY}.tool_use", self._source)
        self._guards: dict[str, Guard] = {}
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

    def render(
        self,
        messages: Sequence[Any],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        options: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """`options` are further variables of the template. Only a `MarkedText` can bring in a marker."""
        turns, tools, options = template_messages(messages), plain(tools, "tools"), plain(options, "options")
        if not turns:
            raise ValueError("messages is empty")
        if not isinstance(tools, list | None) or not all(isinstance(tool, dict) for tool in tools or ()):
            raise TypeError("tools should be a list of dicts")
        if not isinstance(options, dict | None):
            raise TypeError(f"template options should be a dict, not {type(options).__name__}")
        for turn, message in zip(turns, messages, strict=True):
            if isinstance(message, dict) and isinstance(message.get("content"), MarkedText):
                turn["content"] = message["content"]

        source = self._source if tools is None else self._tool_source
        if not isinstance(source, str) or not source:
            raise TemplateError("the model file has no chat template: pass a raw prompt instead of messages")
        if source not in self._guards:
            self._guards[source] = Guard(self._tokenizer.markers, source)
        guard = self._guards[source]

        variables = {
            "messages": [guard(turn) | {"role": turn["role"]} for turn in turns],
            "tools": guard(tools),
            "add_generation_prompt": bool(add_generation_prompt),
        }
        for name, token in (("bos_token", self._tokenizer.bos_id), ("eos_token", self._tokenizer.eos_id)):
            variables[name] = "" if token is None else self._tokenizer.piece(token).decode(errors="replace")
        for name, value in (options or {}).items():
            if name in variables or not name.isidentifier():
                raise ValueError(f"{name!r} cannot be the name of a template option")
            variables[name] = guard(value)
        text = self._sandbox.render(source, {"documents": None} | variables)
        return self._tokenizer.encode_prompt(text, GUARD)
