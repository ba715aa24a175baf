"""Follows the quoting in a reply's prose, where a tag is only mentioned."""

import re
from typing import NamedTuple

QUOTES = "\"'`"
_KEPT = 1024  # characters of the current line: quotes pair up within a sentence or two
_FENCE = re.compile(r"\s*(`{3,}|~{3,})([^`]*)")
_LAST_TAGS = re.compile(r"(?:<[^<>]*>)++\Z")
_CODE_SPAN = re.compile(r"(?<!`)(`++)[^`].*?(?<!`)\1(?!`)")


class Prose(NamedTuple):
    """Where the text so far has left off."""

    line: str = ""
    fence: str = ""  # of the open block of code, if there is one

    def after(self, text: str) -> "Prose":
        *lines, line = (self.line + text).split("\n")
        fence = self.fence
        for whole in lines:
            fence = _fence_after(whole, fence)
        return Prose(line[-_KEPT:], fence)

    @property
    def in_sentence(self) -> bool:
        """Whether the text, less any tags at its end, has left off between two words of a line."""
        line = _LAST_TAGS.sub("", self.line) if self.line.endswith(">") else self.line
        return line.endswith((" ", "(", *QUOTES)) and not line.isspace()

    @property
    def in_code_span(self) -> bool:
        return not self.fence and "`" in _CODE_SPAN.sub("", self.line)

    @property
    def in_code_block(self) -> bool:
        return bool(self.fence and _fence_after(self.line, self.fence))

    @property
    def opening_quote(self) -> str:
        """The last character, if it opens a quotation."""
        last = self.line[-1:]
        if not last or last not in QUOTES:
            return ""
        is_open = len(re.findall(rf"(?<!\w){last}|{last}(?!\w)", self.line)) % 2  # not an apostrophe
        return last if is_open else ""

    def code_length(self, text: str, ended: bool) -> int | None:
        """How much of `text`, which comes next, is Markdown's code. None if that is not yet known.

        Code that is never closed counts as none: a stray backtick must not hide a call.
        """
        if self.in_code_block:
            found = re.search(rf"\n[ \t]*{self.fence}", text)
        elif not self.in_code_span:
            return 0
        elif self.line.endswith("`"):
            found = re.search("`", text)
        else:
            found = re.search("[`\n]", text)
            if found and found[0] == "\n":
                return 0
        if found:
            return found.end()
        return 0 if ended else None


def _fence_after(line: str, fence: str) -> str:
    found = _FENCE.fullmatch(line)
    if found is None:
        return fence
    if not fence:
        return found[1]
    return "" if found[1].startswith(fence) and not found[2].strip() else fence
