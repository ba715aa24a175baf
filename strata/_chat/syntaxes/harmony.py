"""The calls of gpt-oss. They are messages of their own, which `strata._chat.harmony` finds."""

import copy
import json
from collections.abc import Sequence
from typing import Any

from strata._chat.lark import Lark, either, literal
from strata._chat.syntaxes.bare_grammar import bare
from strata._chat.syntaxes.base import PROSE, Block, Call, Source, Syntax, with_text_as_thought
from strata._chat.syntaxes.json_calls import arguments_grammar
from strata._chat.tools import CheckedTool
from strata._text.guard import Marker
from strata._text.messages import Message


class HarmonyCalls(Syntax):
    """`commentary to=functions.NAME <|constrain|>json<|message|>{...}`, one a reply."""

    openers = ("<|channel|>",)
    closer = "<|call|>"
    needs_tokens = ("<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>")

    @property
    def plain_head(self) -> str:
        """The parser gives a follower the name, a space and the message."""
        return r"(?P<name>\S+)\s+\{"

    def is_used_by(self, template: str) -> bool:
        return "<|channel|>" in template and "<|message|>" in template

    def read(self, source: Source) -> Block | None:
        return PROSE

    def write(self, calls: Sequence[Call]) -> list[str]:
        parts: list[str] = []
        for call in calls:
            parts += [Marker("<|end|>"), Marker("<|start|>"), "assistant", Marker("<|channel|>")]
            parts += [f"commentary to=functions.{call.name} json", Marker("<|message|>")]
            parts.append(json.dumps(call.arguments, ensure_ascii=False))
        return parts

    def grammar(self, lark: Lark, tools: Sequence[CheckedTool], several: bool) -> str:
        """From the channel's name on."""
        form = f'{lark.marker("<|constrain|>")} "json" {lark.marker("<|message|>")}'
        return either(
            f"{literal(f'commentary to=functions.{tool.name} ')} {form} {arguments_grammar(lark, tool)}"
            for tool in tools
        )

    def adapt_definition(self, definition: dict[str, Any]) -> dict[str, Any]:
        """Its template joins the description to text, and so too a default among choices."""
        function = copy.deepcopy(definition["function"])
        function.setdefault("description", "")
        for schema in function.get("parameters", {}).get("properties", {}).values():
            if isinstance(schema, dict) and "default" in schema and schema.keys() & {"enum", "oneOf"}:
                schema["default"] = bare(schema["default"])
        return definition | {"function": function}

    def adapt(self, turns: list[Message], template: str) -> list[Message]:
        """Its template shows only a turn's first call, and takes every result for that call's."""
        adapted: list[Message] = []
        later_calls: list[Message] = []
        for turn in turns:
            if turn["role"] != "tool":
                later_calls = turn.get("tool_calls", [])[1:]
                turn = with_text_as_thought(turn)
            elif later_calls and adapted[-1]["role"] == "tool":
                adapted.append({"role": "assistant", "content": "", "tool_calls": [later_calls.pop(0)]})
            adapted.append(turn)
        return adapted
