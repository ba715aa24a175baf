"""The text that a browser would show."""

import re
from html.parser import HTMLParser
from pathlib import Path

from strata.batch._formats.text import open_text

_CHARSET = re.compile(rb"<meta[^>]+charset\s*=\s*[\"']?([\w-]+)", re.IGNORECASE)
_UNSEEN = re.compile("script|style|template")
_BLOCK = re.compile(
    "p|h[1-6]|title|div|section|article|main|header|footer|nav|aside|blockquote|pre|[uod]l|table|hr"
    "|figure|address|form|details"
)
_LINE = re.compile("li|tr|d[td]|caption|figcaption|summary|option")


class _Reader(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.pieces: list[str] = []
        self._unseen = self._verbatim = self._cells = 0
        # What is owed before the next text.
        self._breaks = 0
        self._gap = ""

    def _mark(self, tag: str, step: int) -> None:
        if _UNSEEN.fullmatch(tag):
            self._unseen = max(0, self._unseen + step)
        elif _BLOCK.fullmatch(tag):
            self._breaks = 2
        elif _LINE.fullmatch(tag):
            self._breaks = max(1, self._breaks)
        if tag == "pre":
            self._verbatim = max(0, self._verbatim + step)

    def handle_starttag(self, tag: str, attrs: object) -> None:
        self._mark(tag, 1)
        if tag == "br":
            self._breaks = min(2, self._breaks + 1)
        elif tag == "tr":
            self._cells = 0
        elif tag in ("td", "th"):
            if self._cells:
                self._gap = " "
                self._write("|")
                self._gap = " "
            self._cells += 1

    def handle_endtag(self, tag: str) -> None:
        self._mark(tag, -1)

    def handle_data(self, data: str) -> None:
        if self._unseen:
            return
        if self._verbatim:
            return self._write(data)
        if data[:1].isspace():
            self._gap = " "
        if words := data.split():
            self._write(" ".join(words))
            self._gap = " " if data[-1].isspace() else ""

    def _write(self, text: str) -> None:
        self.pieces += ["\n" * self._breaks or self._gap, text]
        self._breaks = 0
        self._gap = ""


def html_text(path: Path, head: bytes, encoding: str | None) -> str:
    declared = found[1].decode().lower() if (found := _CHARSET.search(head)) else None
    if declared and re.match("utf|gb|iso-8859-1$|latin-?1$|windows-1252", declared):
        declared = None  # these labels often outlive the encoding, and the bytes will tell
    reader = _Reader()
    with open_text(path, encoding, declared) as text:
        reader.feed(text.read())
    reader.close()
    return "".join(reader.pieces)
