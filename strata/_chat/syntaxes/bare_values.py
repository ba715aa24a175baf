"""Reads the syntaxes whose values are not quoted, so that any tag may also be part of a value.

A tag counts as syntax only where it fits the call's form. A call that reads equally well as a slip of the
model's, with a tag missing or doubled, is flagged: either guess could run the tool with the wrong values.
"""

import re
from abc import abstractmethod
from collections.abc import Container, Iterator
from itertools import islice
from typing import Any, NamedTuple

from strata._chat.prose import QUOTES
from strata._chat.schema_tree import MOST_BRANCHES, JsonSchema, branches
from strata._chat.syntaxes.bare_grammar import bare
from strata._chat.syntaxes.base import CUT_OFF, PROSE, Block, Call, Source, Syntax, malformed
from strata._chat.tools import CheckedTool

_SAME_LINE = re.compile(r"[ \t]*[^\s<]")
_JSON_START = re.compile(r"[-\d\[{]|(?:true|false|null|none)\Z", re.IGNORECASE)


class Ending(NamedTuple):
    """Tags that may end a call."""

    start: int
    end: int
    is_sound: bool  # whether the last value is closed


class Unused:
    """The parameters that a call has not given. A tool that lists none may have any."""

    def __init__(self, tool: CheckedTool | None, given: Container[str]) -> None:
        self._given = given
        self._root = tool.schema if tool else {}
        forms = tool.forms if tool else []
        self._listed: list[tuple[str, Any]] = []
        for form in forms:
            self._listed += (
                dict.fromkeys(form.get("required", ()), True) | form.get("properties", {})
            ).items()
        takes_others = any(
            form.get("additionalProperties") or form.get("patternProperties") for form in forms
        )
        self._takes_any = takes_others or not self._listed

    def has(self, key: str) -> bool:
        return key not in self._given and (self._takes_any or any(key == name for name, _ in self._listed))

    def could_take(self, text: str) -> bool:
        """Whether `text` looks like a value for one of them."""
        schemas = (schema for key, schema in self._listed if key not in self._given)
        options = (
            option for schema in schemas for option in islice(branches(schema, self._root), MOST_BRANCHES)
        )
        return self._takes_any or any(_looks_like(text, option) for option in options)


def _is_quoted(found: re.Match[str]) -> bool:
    before = found.string[found.start() - 1]
    return before in QUOTES and found.string.startswith(before, found.end())


def _looks_like(text: str, schema: JsonSchema) -> bool:
    if "enum" in schema:
        return text.lower() in [bare(choice).lower() for choice in schema["enum"]]
    return schema.get("type", "string") == "string" or bool(_JSON_START.match(text))


class BareSyntax(Syntax):
    """A call is a head with the tool's name, then a key and a value for each argument, then a tail."""

    quotes_strings = False

    value_end: str
    value_gap = ""  # what templates put on both sides of a value
    _EXPECTED: str  # the form of a call, for an error
    _HEAD: str  # after the opener; it captures the name
    _INNER_HEAD: str  # a head that is surely one, with its opener; it captures `name`
    _KEY: str  # all that stands before a value; it captures `key`
    _TAIL: str  # after the last value's end
    _WEAK_TAIL: str  # what may end a call even though the last value is not closed

    @property
    def plain_head(self) -> str:
        return self._INNER_HEAD

    @property
    def plain_key(self) -> str:
        """A pattern for all that stands before a value, as templates write it. It captures `key`."""
        return rf"\s*{self._KEY}{self.value_gap}"

    def holds_call(self, value: str) -> bool:
        return re.search(self._INNER_HEAD, value) is not None

    @abstractmethod
    def _is_boundary(self, arguments: str, found: re.Match[str]) -> bool:
        """Whether a value's end and the next key, found in a call's arguments, are meant as syntax."""

    @abstractmethod
    def _value(self, written: str) -> str: ...

    @abstractmethod
    def _looks_like_a_slip(self, key: str, written: str, unused: Unused) -> bool:
        """Whether a value is what a call with one tag missing or doubled would give."""

    def read(self, source: Source) -> Block | None:
        text = source.text
        start = self.after_openers(text)
        head = re.compile(self._HEAD).match(text, start)
        if head is None:
            if re.compile(self._KEY).match(text, start) and not source.in_sentence:
                return self.read_broken(source, start, self._EXPECTED)
            return self.read_unshaped(source, start, self._EXPECTED)
        name = head[1].strip()
        if not re.compile(rf"\s*(?:{self._KEY})|{self._TAIL}").match(text, head.end()):
            if source.is_too_short_to_tell:
                return None
            if self._is_lone_head(source, name, text[head.end() :].strip(), has_opener=start > 0):
                return PROSE
        ending = self._find_ending(source, head.end())
        if ending is None:
            return None
        arguments, error = self._read_arguments(text[head.end() : ending.start], source.tools.get(name))
        if not ending.is_sound:
            error = CUT_OFF if source.cut_off else malformed(f"a closing tag is missing: {self._EXPECTED}")
        raw = text[start : ending.end].strip().removesuffix(self.closer).rstrip()
        return Block([Call(name, arguments, raw, error)], ending.end)

    def _is_lone_head(self, source: Source, name: str, rest: str, has_opener: bool) -> bool:
        """Whether a head that no key follows is only mentioned, and not the start of a faulty call."""
        if source.cut_off and not re.search(r"\s", rest):
            return False
        if source.in_sentence:
            return not (name in source.tools and rest.startswith("<"))
        has_more_tags = rest.startswith("<") or self.value_end in rest
        return not (has_more_tags or (has_opener and name in source.tools))

    def _tags(self, text: str, start: int, wanted: str) -> Iterator[tuple[re.Match[str], int]]:
        """The heads, endings and `wanted` tags, each with the count of calls that are open around it."""
        ending = rf"(?P<sound>{re.escape(self.value_end)})(?:{self._TAIL})|{self._WEAK_TAIL}"
        depth = 0
        for found in re.compile(rf"{self._INNER_HEAD}|(?P<ending>{ending})|{wanted}").finditer(text, start):
            yield found, depth
            if found["name"] is not None:
                depth += 1
            elif found["ending"]:
                depth = max(0, depth - 1)

    def _find_ending(self, source: Source, start: int) -> Ending | None:
        """The last ending that belongs to no other call, so a value may hold endings and whole calls."""
        text = source.text
        tail = re.compile(self._TAIL).match(text, start)
        best = Ending(start, tail.end(), is_sound=True) if tail else None
        others: list[Ending] = []
        inner_names = set()
        is_doubtful = False
        for found, depth in self._tags(text, best.end if best else start, "(?!)"):
            if found["name"] is not None:
                inner_names.add(found["name"])
                if best and best.is_sound and not depth and self._is_followed(text, best, found.start()):
                    return best
                continue
            is_sound = bool(found["sound"])
            ending = Ending(found.end("sound") if is_sound else found.start(), found.end(), is_sound)
            if depth:
                others.append(ending)
            elif best is None or not best.is_sound:
                best = ending
            elif is_sound and not _is_quoted(found):
                # If a sentence runs on after it, this may as well be talk of tags after a whole call.
                runs_on = _SAME_LINE.match(text, ending.end) and text.endswith(self.closer, 0, best.end)
                best = ending
                is_doubtful = bool(runs_on)
        if not source.ended:
            return None
        # Had the reply gone on, a later ending could have shown that the last one was part of a value.
        if source.cut_off and not (tail and best and best.start == start):
            is_closed = best and best.is_sound and text.endswith(self.closer, 0, best.end)
            if best and is_closed and not re.compile(self._INNER_HEAD).search(text, best.end):
                return best._replace(is_sound=False)
            return Ending(len(text), len(text), is_sound=False)
        if best is None and others:
            # A head was never closed: it is part of a value, or the model began its call anew.
            is_plain = len(others) == 1 and inner_names.isdisjoint(source.tools)
            return others[-1]._replace(is_sound=others[-1].is_sound and is_plain)
        if best is None:
            return Ending(len(text), len(text), is_sound=False)
        if is_doubtful:
            return best._replace(is_sound=False)
        rest = text[best.end :].strip()
        if self.closer.startswith(rest):
            return best._replace(end=len(text))
        return best

    def _is_followed(self, text: str, ending: Ending, next_call: int) -> bool:
        """Whether a call is closed and the next comes at once. It then need not wait for the reply's end."""
        return text.endswith(self.closer, 0, ending.end) and not text[ending.end : next_call].strip()

    def _read_arguments(self, text: str, tool: CheckedTool | None) -> tuple[dict[str, str], str | None]:
        """`text` runs from the head through the last value's end."""
        if not text.strip():
            return {}, None
        first = re.match(rf"\s*(?:{self._KEY})", text)
        if first is None:
            return {}, malformed(self._EXPECTED)
        written: list[tuple[str, str]] = []
        key = first["key"]
        start = first.end()
        for found, depth in self._tags(text, start, rf"{re.escape(self.value_end)}(?P<gap>\s*){self._KEY}"):
            if found["key"] is not None and not depth and self._is_boundary(text, found):
                written.append((key.strip(), text[start : found.start()]))
                key = found["key"]
                start = found.end()
        if text.endswith(self.value_end, start):
            written.append((key.strip(), text[start : -len(self.value_end)]))

        arguments = {key: self._value(value) for key, value in written}
        unused = Unused(tool, arguments)
        for key, value in written:
            if self._value(value) != arguments[key]:
                return arguments, malformed(f"{key} has two values")
            if self._looks_like_a_slip(key, self._without_calls(value), unused):
                return arguments, malformed(f"a tag seems to be missing or doubled in the value of {key}")
        return arguments, None

    def _without_calls(self, value: str) -> str:
        """A value less the whole calls in it, whose tags say nothing about the call around them."""
        kept = []
        start = opened = 0
        for found, depth in self._tags(value, 0, "(?!)"):
            if found["name"] is not None and not depth:
                opened = found.start()
            elif found["ending"] and depth == 1:
                kept.append(value[start:opened])
                start = found.end()
        return "...".join([*kept, value[start:]])
