"""The XML-like syntax of Qwen3-Coder and later Qwen models."""

import re
from collections.abc import Iterable, Sequence

from strata._chat.lark import Lark, either, literal
from strata._chat.syntaxes.bare_grammar import arguments_grammar, bare
from strata._chat.syntaxes.bare_values import BareSyntax, Unused
from strata._chat.syntaxes.base import Call, tagged_grammar, write_tagged
from strata._chat.tools import CheckedTool

_PARAMETER_TAG = re.compile(r"<parameter[ =>]|</parameter>")


class QwenXml(BareSyntax):
    """`<function=NAME>`, then `<parameter=KEY>` and a value for each argument.

    Templates put every tag on a line of its own, which tells most tags in a value from the call's own.
    """

    value_end = "</parameter>"
    value_gap = "\n"
    _EXPECTED = "it should be <function=NAME>, <parameter=KEY>VALUE</parameter> for each, </function>"
    _HEAD = r"<function=([^<>\n]*)>"
    _INNER_HEAD = r"(?:<tool_call>\s*)?<function=(?P<name>[^<>\n]*)>(?=\s*(?:<parameter=|</function>))"
    _KEY = r"<parameter=(?P<key>[^<>\n]*)>"
    _TAIL = r"(?:\s*</(?:function|tool_call)>)+"
    _WEAK_TAIL = r"</function>(?:\s*</tool_call>)?"

    def is_used_by(self, template: str) -> bool:
        return all(tag in template for tag in ("<tool_call>", "<function=", "<parameter="))

    def bare_openers(self, names: Iterable[str]) -> list[str]:
        return ["<function="]

    def _is_boundary(self, arguments: str, found: re.Match[str]) -> bool:
        first_value = arguments.index(">") + 1
        if not (arguments.startswith("\n", first_value) and arguments.endswith(f"\n{self.value_end}")):
            return True  # this call does not keep its tags on lines of their own
        before = arguments.endswith("\n", 0, found.start())
        between = "\n" in found["gap"]
        # A line break just before a value's end belongs to that tag.
        after = re.compile(rf"\n(?!{self.value_end})").match(arguments, found.end()) is not None
        return before + between + after >= 2  # a model may leave out one of the three

    def _value(self, written: str) -> str:
        return written.removeprefix("\n").removesuffix("\n")

    def _looks_like_a_slip(self, key: str, written: str, unused: Unused) -> bool:
        value = self._value(written)
        on_own_lines = written.startswith("\n") and written.endswith("\n")
        is_key_doubled = value.lstrip().startswith(f"<parameter={key}>" + "\n" * on_own_lines)
        return (
            is_key_doubled
            or self._holds_next_key(value, on_own_lines, unused)
            or self._holds_stray_end(value, on_own_lines, unused)
        )

    def _holds_next_key(self, value: str, on_own_lines: bool, unused: Unused) -> bool:
        """As if the value's own end were missing."""
        for found in re.finditer(self._KEY, value):
            touches_break = value.endswith("\n", 0, found.start()) or value.startswith("\n", found.end())
            if unused.has(found["key"].strip()) and (
                not (on_own_lines or _is_spaced(found)) or (touches_break and found.end() < len(value))
            ):
                return True
        return False

    def _holds_stray_end(self, value: str, on_own_lines: bool, unused: Unused) -> bool:
        """As if the value's end were doubled, or the next key missing."""
        depth = 0
        for found in _PARAMETER_TAG.finditer(value):
            if found[0] != self.value_end:
                depth += 1
            elif depth:
                depth -= 1
            elif not on_own_lines or value.endswith("\n", 0, found.start()):
                rest = value[found.end() :].strip()
                if not rest:
                    return True
                stands_alone = value.startswith("\n", found.end()) or not (on_own_lines or _is_spaced(found))
                if stands_alone and not rest.startswith("</") and unused.could_take(rest):
                    return True
        return False

    def write(self, calls: Sequence[Call]) -> list[str]:
        return write_tagged(self, map(self._body, calls))

    def _body(self, call: Call) -> str:
        lines = [
            f"<parameter={key}>\n{bare(value)}\n{self.value_end}" for key, value in call.arguments.items()
        ]
        return "\n".join([f"<function={call.name}>", *lines, "</function>"])

    def grammar(self, lark: Lark, tools: Sequence[CheckedTool], several: bool) -> str:
        def head(key: str) -> str:
            return literal(f"\n<parameter={key}>\n")

        bodies = []
        for tool in tools:
            arguments = arguments_grammar(lark, tool, head, f"\n{self.value_end}")
            bodies.append(rf'{literal(f"<function={tool.name}>")} {arguments} "\n</function>"')
        return tagged_grammar(self, lark, either(bodies), several)


def _is_spaced(found: re.Match[str]) -> bool:
    """Whether a tag stands between spaces, like a word."""
    return found.string.endswith(" ", 0, found.start()) and found.string.startswith(" ", found.end())
