"""A call's arguments as JSON text, piece by piece while the model writes them.

This reads only a call in its plainest form, and falls silent at anything else. The syntax's own reading
decides what the call is. So the object's closing brace is never written here: it comes with that verdict.
"""

import json
import re
from collections.abc import Callable, Generator, Mapping
from itertools import islice
from typing import Any, TypeAlias, TypeVar

from strata._chat.calls import new_call_id, part_for, typed_value
from strata._chat.schema_tree import MOST_BRANCHES, branches
from strata._chat.syntaxes import Syntax
from strata._chat.syntaxes.bare_values import BareSyntax
from strata._chat.syntaxes.base import LOOKAHEAD
from strata._chat.syntaxes.json_calls import DECODER
from strata._chat.tools import CheckedTool
from strata._events import ToolCallDelta
from strata._text.messages import plain

T = TypeVar("T")
_Reading: TypeAlias = Generator[None, None, T]  # it yields whenever it needs more text

_LONGEST_WORD = 16  # characters; an unquoted value that is longer is no `null` or `None`
_STRING = r'"(?:[^"\\]|\\.)*+"'
_SCALAR = r"[\w.+-]++"
_TOKEN = rf'\s*(["{{}}\[\],:]|{_SCALAR}(?=.))'
# Whole characters of a JSON string. A surrogate counts only with its other half.
_CHARACTERS = r'(?:[^"\\]++|\\[^u]|\\u(?![dD][89a-fA-F])\w{4}|\\u[dD][89abAB]\w\w\\u\w{4})++'


class CallFollower:
    """Is fed the text from what may be a call's opener on. Each character is looked at about once."""

    def __init__(self, syntax: Syntax, tools: Mapping[str, CheckedTool]) -> None:
        self.id = new_call_id()
        self.name = ""
        self._syntax = syntax
        self._transcribe: Callable[[str], str] = lambda text: text
        self._unread = ""
        self._unsent: list[str] = []
        self._sent: list[str] = []
        self._reading: _Reading[None] | None = self._read_call(tools)

    @property
    def sent(self) -> str:
        return "".join(self._sent)

    def feed(self, text: str) -> ToolCallDelta | None:
        if self._reading is None:
            return None
        self._unread += self._transcribe(text)
        try:
            next(self._reading)
        except (StopIteration, ValueError):
            self._reading = None
        piece = "".join(self._unsent)
        self._unsent = []
        if not piece:
            return None
        self._sent.append(piece)
        return ToolCallDelta(self.id, self.name, piece)

    def _take(self, pattern: str) -> _Reading[re.Match[str]]:
        while not (found := re.match(pattern, self._unread, re.DOTALL)):
            if len(self._unread) > LOOKAHEAD:
                raise ValueError("the call is not in its plainest form")
            yield
        self._unread = self._unread[found.end() :]
        return found

    def _read_call(self, tools: Mapping[str, CheckedTool]) -> _Reading[None]:
        head = yield from self._take(self._syntax.plain_head)
        tool = tools.get(head["name"])
        if tool is None:
            return
        self.name = tool.name
        self._transcribe = self._syntax.transcriber()
        self._unread = self._transcribe(self._unread)
        self._unsent.append("{")
        if len(tool.forms) != 1:  # then a value's type may depend on the arguments after it
            return
        while True:
            if isinstance(self._syntax, BareSyntax):
                yield from self._read_bare_argument(self._syntax, tool)
            else:
                yield from self._read_quoted_argument(tool)
            self._unsent.append(", ")

    def _read_quoted_argument(self, tool: CheckedTool) -> _Reading[None]:
        """Through the comma after it."""
        found = yield from self._take(rf"\s*({_STRING})\s*:\s*(?=\S)")
        key = DECODER.decode(found[1])
        self._unsent.append(f"{_dumps(key)}: ")
        is_text = self._unread.startswith('"') and "string" in _kinds(key, tool)
        if is_text or self._unread.startswith(("[", "{")):
            yield from self._copy_json()
        else:
            found = yield from self._take(rf"({_STRING}|{_SCALAR})(?=\s*[,}}])")
            self._unsent.append(_dumps(typed_value(key, DECODER.decode(found[1]), tool, quotes_strings=True)))
        yield from self._take(r'\s*,(?=\s*")')

    def _read_bare_argument(self, syntax: BareSyntax, tool: CheckedTool) -> _Reading[None]:
        """Up to the next one's key. Until that comes, a value's end may be part of the value."""
        found = yield from self._take(syntax.plain_key)
        key = found["key"].strip()
        self._unsent.append(f"{_dumps(key)}: ")
        end = syntax.value_gap + syntax.value_end
        boundary = rf"{re.escape(end)}(?={syntax.plain_key})"
        while len(self._unread) < _LONGEST_WORD + len(end) and end not in self._unread:
            yield
        kinds = _kinds(key, tool)
        start = self._unread.lstrip()[:1]
        may_be_json = start in "[{-0123456789" and not kinds <= {"string", "null"}
        if "string" in kinds and not may_be_json and syntax.value_end not in self._unread:
            written = yield from self._copy_text(syntax.value_end, len(end))
            last = yield from self._take(rf"((?:(?!{re.escape(syntax.value_end)}).)*?){boundary}")
            written += last[1]
            rest = _dumps(last[1])[1:]
        elif "string" not in kinds and start in ("[", "{"):
            yield from self._copy_json()
            yield from self._take(rf"\s*{boundary}")
            return
        else:
            whole = yield from self._take(rf"((?:(?!{re.escape(syntax.value_end)}).)*?){boundary}")
            written = whole[1]
            rest = _dumps(typed_value(key, written, tool, quotes_strings=False))
        if syntax.holds_call(written):
            raise ValueError("the tags after the value may be those of the call inside it")
        self._unsent.append(rest)

    def _copy_text(self, tag: str, held: int) -> _Reading[str]:
        """Opens a string and fills it until `tag` shows, which takes the last `held` characters."""
        self._unsent.append('"')
        copied = []
        while tag not in self._unread:
            copied.append(self._unread[:-held])
            self._unread = self._unread[-held:]
            self._unsent.append(_dumps(copied[-1])[1:-1])
            yield
        return "".join(copied)

    def _copy_json(self) -> _Reading[None]:
        """One string, array or object, spelled as `json.dumps` would."""
        depth = 0
        while True:
            found = yield from self._take(_TOKEN)
            token = found[1]
            if token == '"':
                yield from self._copy_string()
            elif token in ",:":
                self._unsent.append(f"{token} ")
            elif token in ("[", "]", "{", "}"):
                depth += 1 if token in "[{" else -1
                self._unsent.append(token)
            else:
                self._unsent.append(_dumps(DECODER.decode(token)))
            if depth == 0:
                return

    def _copy_string(self) -> _Reading[None]:
        self._unsent.append('"')
        while (found := (yield from self._take(f'"|{_CHARACTERS}')))[0] != '"':
            self._unsent.append(_dumps(DECODER.decode(f'"{found[0]}"'))[1:-1])
        self._unsent.append('"')


def _dumps(value: Any) -> str:
    return json.dumps(plain(value, "a value"), ensure_ascii=False)


def _kinds(key: str, tool: CheckedTool) -> set[str]:
    """The JSON types that a parameter takes. Only one that takes free text has "string"."""
    kinds = set()
    for option in islice(branches(part_for(key, tool.forms[0]), tool.schema), MOST_BRANCHES):
        if "enum" in option or "const" in option:
            kinds.add("choice")
        else:
            kinds |= {option["type"]} if "type" in option else {"string", "any"}
    return kinds
