"""The XML-like syntax of MiniMax-M2."""

import re
from collections.abc import Iterable, Sequence

from strata._chat.lark import Lark, either, literal
from strata._chat.syntaxes.bare_grammar import arguments_grammar, bare
from strata._chat.syntaxes.bare_values import Ending, Unused
from strata._chat.syntaxes.base import Call
from strata._chat.syntaxes.qwen_xml import QwenXml
from strata._chat.tools import CheckedTool
from strata._text.guard import Marker


class MiniMax(QwenXml):
    """`<invoke name="NAME">`, then `<parameter name="KEY">VALUE</parameter>` on a line for each argument.

    One pair of outer tags holds all of a reply's calls.
    """

    openers = ("<minimax:tool_call>",)
    closer = "</minimax:tool_call>"
    value_gap = ""
    _EXPECTED = (
        'it should be <invoke name="NAME">, <parameter name="KEY">VALUE</parameter> for each, </invoke>'
    )
    _HEAD = r'<invoke name="?([^<>"\n]*)"?>'
    _INNER_HEAD = (
        r'(?:<minimax:tool_call>\s*)?<invoke name="?(?P<name>[^<>"\n]*)"?>'
        r"(?=\s*(?:<parameter name=|</invoke>))"
    )
    _KEY = r'<parameter name="?(?P<key>[^<>"\n]*)"?>'
    _TAIL = r"(?:\s*</(?:invoke|minimax:tool_call)>)+"
    _WEAK_TAIL = r"</invoke>(?:\s*</minimax:tool_call>)?"

    def is_used_by(self, template: str) -> bool:
        return self.openers[0] in template and "<invoke name=" in template

    def bare_openers(self, names: Iterable[str]) -> list[str]:
        return ["<invoke name="]

    def _is_followed(self, text: str, ending: Ending, next_call: int) -> bool:
        return not text[ending.end : next_call].strip()

    def _is_boundary(self, arguments: str, found: re.Match[str]) -> bool:
        return "\n" in found["gap"] or not arguments.startswith("\n")

    def _value(self, written: str) -> str:
        return written

    def _looks_like_a_slip(self, key: str, written: str, unused: Unused) -> bool:
        return (
            written.lstrip().startswith(f'<parameter name="{key}">')
            or self._holds_next_key(written, False, unused)
            or self._holds_stray_end(written, False, unused)
        )

    def write(self, calls: Sequence[Call]) -> list[str]:
        return [
            Marker(self.openers[0]),
            "".join(f"\n{self._body(call)}" for call in calls) + "\n",
            Marker(self.closer),
        ]

    def _body(self, call: Call) -> str:
        lines = [
            f'<parameter name="{key}">{bare(value)}{self.value_end}' for key, value in call.arguments.items()
        ]
        return "\n".join([f'<invoke name="{call.name}">', *lines, "</invoke>"])

    def grammar(self, lark: Lark, tools: Sequence[CheckedTool], several: bool) -> str:
        def head(key: str) -> str:
            return literal(f'\n<parameter name="{key}">')

        bodies = []
        for tool in tools:
            name = literal(f'<invoke name="{tool.name}">')
            bodies.append(rf'{name} {arguments_grammar(lark, tool, head, self.value_end)} "\n</invoke>\n"')
        calls = lark.rule(either(bodies)) + "+" * several
        return rf'{lark.marker(self.openers[0])} "\n" {calls} {lark.marker(self.closer)}'
