"""The syntax of GLM models."""

import re
from collections.abc import Iterable, Sequence

from strata._chat.lark import Lark, either, literal
from strata._chat.syntaxes.bare_grammar import arguments_grammar, bare
from strata._chat.syntaxes.bare_values import BareSyntax, Unused
from strata._chat.syntaxes.base import Block, Call, Source
from strata._chat.tools import CheckedTool
from strata._text.guard import Marker

# A key with all but one of the four tags around it, or with one of them twice.
_DAMAGED_KEY = re.compile(
    r"<arg_key>([^<>]*)</arg_key>\s*<arg_value>"
    r"|</arg_value>([^<>]*)</arg_key>"
    r"|</arg_value>\s*(?:<arg_key>\s*)++([^<>]*)(?:</arg_key>|<arg_value>)"
)
_NAME_AND_KEY = re.compile(r"[\w.:/\n-]+</arg_key>")  # with no <arg_key> between them


class Glm(BareSyntax):
    """The name, then `<arg_key>` and `<arg_value>` for each argument."""

    inner_tags = ("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
    value_end = "</arg_value>"
    _EXPECTED = "it should be a name, then <arg_key> and <arg_value> for each argument"
    _HEAD = r"([\w.:/-]++)(?=\s*+</?(?:arg_key|arg_value|tool_call)>)"
    _INNER_HEAD = r"<tool_call>\s*(?P<name>[\w.:/-]++)(?=\s*+(?:<arg_key>|</tool_call>))"
    _KEY = r"<arg_key>(?P<key>[^<>]*)</arg_key>\s*<arg_value>"
    _TAIL = r"(?:\s*</tool_call>)+"
    _WEAK_TAIL = r"</tool_call>"

    def __init__(self, gap: str) -> None:
        """`gap` stands between the parts of a call: a line break up to GLM-4.6, and nothing since."""
        self._gap = gap

    def is_used_by(self, template: str) -> bool:
        between = f"</arg_key>{self._gap}<arg_value>"
        return "<tool_call>" in template and between in template.replace("\\n", "\n")

    def bare_openers(self, names: Iterable[str]) -> list[str]:
        return [
            name + gap + tag for name in names for gap in ("", "\n") for tag in ("<arg_key>", self.closer)
        ]

    def read(self, source: Source) -> Block | None:
        start = self.after_openers(source.text)
        if _NAME_AND_KEY.match(source.text, start):
            names = (name for name in source.tools if source.text.startswith(name, start))
            return self.read_broken(source, start, self._EXPECTED, max(names, key=len, default=""))
        return super().read(source)

    def _is_boundary(self, arguments: str, found: re.Match[str]) -> bool:
        return True

    def _value(self, written: str) -> str:
        return written

    def _looks_like_a_slip(self, key: str, written: str, unused: Unused) -> bool:
        unclosed = written.count("<arg_value>") - written.count(self.value_end)
        if unclosed > 0 and written.lstrip().startswith("<arg_value>"):
            return True
        if unclosed < 0 and written.rstrip().endswith(self.value_end):
            return True
        return any(unused.has("".join(groups).strip()) for groups in _DAMAGED_KEY.findall(written))

    def write(self, calls: Sequence[Call]) -> list[str]:
        gap = self._gap
        key_start, key_end, value_start, value_end = map(Marker, self.inner_tags)
        parts: list[str] = []
        for call in calls:
            parts += [gap, Marker(self.openers[0]), call.name, gap]
            for key, value in call.arguments.items():
                parts += [key_start, key, key_end, gap, value_start, bare(value), value_end, gap]
            parts.append(Marker(self.closer))
        return parts[1:]

    def grammar(self, lark: Lark, tools: Sequence[CheckedTool], several: bool) -> str:
        gap = literal(self._gap)
        key_start, key_end, value_start, _ = map(lark.marker, self.inner_tags)

        def head(key: str) -> str:
            return f"{gap} {key_start} {literal(key)} {key_end} {gap} {value_start}"

        body = either(
            f"{literal(tool.name)} {arguments_grammar(lark, tool, head, self.value_end)}" for tool in tools
        )
        call = lark.rule(f"{lark.marker(self.openers[0])} {body} {gap} {lark.marker(self.closer)}")
        return f"{call} ({gap} {call})*" if several else call
