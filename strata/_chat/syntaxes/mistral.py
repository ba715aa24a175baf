"""Mistral's syntaxes: a JSON list up to Mistral Small 3.1, and a name and `[ARGS]` since."""

import hashlib
import json
import re
from collections.abc import Iterable, Sequence

from strata._chat.lark import Lark, either, literal
from strata._chat.syntaxes.base import LOOKAHEAD, Block, Call, Source
from strata._chat.syntaxes.json_calls import DECODER, JsonList, arguments_grammar, call_with, reason_of
from strata._chat.tools import CheckedTool
from strata._text.guard import Marker

_OPENER = "[TOOL_CALLS]"
_ARGS = "[ARGS]"
_CALL_ID = "[CALL_ID]"
_ID_LENGTH = 9  # letters and digits; the templates refuse any other id
_HEAD = re.compile(r"([\w.:/-]++)(?:\[CALL_ID\]\w*+)*+(?:(?:\s*\[ARGS\])++\s*|(?=\{))")


class MistralList(JsonList):
    """`[TOOL_CALLS][{"name": ..., "arguments": ...}]`. It reads the later form too."""

    openers = (_OPENER,)
    inner_tags = (_ARGS, _CALL_ID)

    def is_used_by(self, template: str) -> bool:
        return _OPENER in template

    def bare_openers(self, names: Iterable[str]) -> list[str]:
        names = list(names)
        return [*super().bare_openers(names), *(name + tag for name in names for tag in self.inner_tags)]

    def call_id(self, given: str) -> str:
        if len(given) == _ID_LENGTH and given.isalnum():
            return given
        return hashlib.sha256(given.encode()).hexdigest()[:_ID_LENGTH]

    def read(self, source: Source) -> Block | None:
        text = source.text
        start = self.after_openers(text)
        head = _HEAD.match(text, start)
        if head is None:
            if _ARGS in text[start:LOOKAHEAD].partition(" ")[0]:
                return self.read_broken(source, start, f"it should be a name, {_ARGS} and a JSON object")
            return super().read(source)
        try:
            arguments, end = DECODER.raw_decode(text, head.end())
        except (ValueError, RecursionError) as error:
            return self.read_broken(source, start, reason_of(error), head[1])
        return self.end_block(source, [call_with(head[1], arguments, text[start:end])], end)

    def read_broken(self, source: Source, start: int, reason: str, name: str = "") -> Block | None:
        """There is no closer, so a call ends where the next begins."""
        end = self.next_opener(source.text, start)
        own = source._replace(text=source.text[:end], cut_off=source.cut_off and end == len(source.text))
        return super().read_broken(own, start, reason, name)


class Mistral(MistralList):
    """`[TOOL_CALLS]NAME[ARGS]{...}` for each call. Some models put `[CALL_ID]` and an id after the name."""

    def __init__(self, *, with_ids: bool) -> None:
        self._with_ids = with_ids

    @property
    def plain_head(self) -> str:
        return r"\[TOOL_CALLS\]\s*(?P<name>[\w.:/-]+)(?:\[CALL_ID\]\w*)?\[ARGS\]\s*\{"

    def is_used_by(self, template: str) -> bool:
        return _OPENER in template and _ARGS in template and self._with_ids == (_CALL_ID in template)

    def write(self, calls: Sequence[Call]) -> list[str]:
        parts: list[str] = []
        for call in calls:
            parts += [
                Marker(_OPENER),
                call.name,
                Marker(_ARGS),
                json.dumps(call.arguments, ensure_ascii=False),
            ]
        return parts

    def grammar(self, lark: Lark, tools: Sequence[CheckedTool], several: bool) -> str:
        own_id = f"({lark.marker(_CALL_ID)} /[A-Za-z0-9]{{{_ID_LENGTH}}}/)?" if self._with_ids else ""
        body = either(
            f"{literal(tool.name)} {own_id} {lark.marker(_ARGS)} {arguments_grammar(lark, tool)}"
            for tool in tools
        )
        call = lark.rule(f"{lark.marker(_OPENER)} {body}")
        return f"{call}+" if several else call
