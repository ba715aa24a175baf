"""Keeps a caller's strings from becoming markers, whatever a template does with them.

A template's output is one string, in which its own `<|im_end|>` looks like a user's. So before rendering,
`GUARD` is put into the caller's strings wherever a marker could form. The tokenizer finds the markers,
drops the guards, and only then merges, so harmless text gets the ids it would have had without them.
"""

import re
from collections.abc import Collection, Sequence
from typing import Any, Self

# Two Byzantine musical symbols: printable, caseless and not space, so that no filter alters them.
# A caller who writes the pair gains nothing; it is dropped like any other.
GUARD = "\U0001d0f5\U0001d0f4"

_SYMBOL = re.compile(r"[^\w\s](?=.)")
_FIRST_WORD = re.compile(r"\W*+(\w+)")
_TAG = re.compile(r"""<[^<>\s'"]+>|\[[A-Z/_]+\]""")
_NAME = re.compile(r"""['".]/?(\w+)""")


class Marker(str):
    """A marker that strata itself writes into a message."""


class MarkedText(str):
    """A message's content in which the parts that are `Marker`s stay markers.

    No JSON data can be one, and once edited or normalized it is an ordinary string again.
    """

    parts: Sequence[str]

    def __new__(cls, *parts: str) -> Self:
        text = super().__new__(cls, "".join(parts))
        text.parts = parts
        return text


class Guard:
    def __init__(self, markers: Collection[str], source: str) -> None:
        for marker in markers:
            source = source.replace(marker, " ")

        # Every `<` is guarded, not only whole markers: a template may join strings or cut text out of
        # one. Tags that are no marker here and that the template may look for are left whole.
        tags = {tag for tag in _TAG.findall(source) if not any(tag in marker for marker in markers)}
        spared = "|".join(map(re.escape, tags)) or "(?!)"
        patterns: dict[str, set[str]] = {}
        for marker in markers:
            character, condition = _opener(marker)
            patterns.setdefault(character, set()).add(condition)
        self._openers = {
            character: re.compile(f"(?!{spared}){re.escape(character)}(?:{'|'.join(conditions)})")
            for character, conditions in patterns.items()
        }

        # A template may supply the opener itself, as in `'<' ~ key ~ '>'`, so a string that starts like
        # a marker's inside is guarded too, unless that word is a key or a value that the template names.
        self._insides = {found[1] for marker in markers if (found := _FIRST_WORD.match(marker))}
        self._insides -= set(_NAME.findall(source))

    def __call__(self, value: Any) -> Any:
        """A copy of JSON data with every string guarded, keys too."""
        if isinstance(value, dict):
            return {self(key): self(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self, value))
        if isinstance(value, MarkedText):
            return "".join(part if isinstance(part, Marker) else self(part) for part in value.parts)
        if not isinstance(value, str):
            return value
        if (found := _FIRST_WORD.match(value)) and found[1] in self._insides:
            value = found[0] + GUARD + value[found.end() :]
        for character, opener in self._openers.items():
            if character in value:
                # A replacement that refers to no group is made in C, which tells on megabytes of HTML.
                value = opener.sub(character.replace("\\", r"\\") + GUARD, value)
        return value


def _opener(marker: str) -> tuple[str, str]:
    """The character that the guard follows, and where: after a letter only if the rest comes too."""
    if symbol := _SYMBOL.search(marker):
        return symbol[0], ""
    return marker[0], f"(?={re.escape(marker[1:])})"
