"""Splits text, as it arrives, into prose and blocks of calls. The pieces join to the text again."""

import copy
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

from strata._chat.prose import Prose
from strata._chat.syntaxes import Block, Call, Source, Syntax
from strata._chat.syntaxes.base import PROSE, malformed
from strata._chat.tools import CheckedTool

# Held text is read again each time it has grown by this share, so a long call costs linear time.
REREAD_SHARE = 1 / 32


class Calls(NamedTuple):
    """A block and its text. One without calls is a closer that the model repeated."""

    calls: list[Call]
    text: str

    @property
    def is_whole(self) -> bool:
        return not any(call.error for call in self.calls)


Piece: TypeAlias = str | Calls


class Splitter:
    """Holds back what may start a call, and a call until no later text can change how it is read.

    A call that `is_done_with` the text after it is not held any longer. In a `structured` answer, which a
    grammar holds to one form or the other, only whole calls at the start count.
    """

    def __init__(
        self,
        syntax: Syntax,
        tools: Mapping[str, CheckedTool],
        is_done_with: Callable[[str], bool],
        structured: bool = False,
        begun: str = "",
    ) -> None:
        """`begun` is prose that came before, in the prompt."""
        self._syntax = syntax
        self._tools = tools
        self._is_done_with = is_done_with
        self._structured = structured
        self._is_searching = bool(tools)
        openers = [*syntax.openers, syntax.closer, *([] if structured else syntax.bare_openers(tools))]
        self._opener = re.compile("|".join(map(re.escape, openers)))
        self._opener_starts = {opener[:length] for opener in openers for length in range(1, len(opener))}
        self._longest_opener = max(map(len, openers))
        self._held: list[str] = []
        self._unread = 0  # characters that may arrive before the held text is read again
        self._follows_call = False
        self._prose = Prose().after(begun)

    @property
    def possible_call(self) -> str:
        """The held text, unless it stands where a call would only be shown."""
        held = "".join(self._held)
        prose = self._prose
        is_shown = held and (prose.in_code_block or prose.in_code_span or prose.opening_quote)
        return "" if is_shown else held

    @property
    def is_holding(self) -> bool:
        return any(self._held)

    @property
    def prose_so_far(self) -> Prose:
        """With the held text taken as prose."""
        return self._prose.after("".join(self._held))

    def feed(self, text: str) -> list[Piece]:
        self._held.append(text)
        self._unread -= len(text)
        return [] if self._unread > 0 else self._split(ended=False, cut_off=False)

    def finish(self, cut_off: bool) -> list[Piece]:
        return self._split(ended=True, cut_off=cut_off)

    def preview(self, text: str) -> list[Piece]:
        """What is held, as it would be split if the reply ended with `text`. It changes nothing."""
        other = copy.copy(self)
        other._held = [*self._held, text]
        return other.finish(cut_off=False)

    def _split(self, ended: bool, cut_off: bool) -> list[Piece]:
        text = "".join(self._held)
        pieces: list[Piece] = []
        while text:
            piece = self._next_piece(text, ended, cut_off)
            if piece is None:
                break
            pieces.append(piece)
            if isinstance(piece, Calls):
                text = text[len(piece.text) :]
                self._prose = Prose()
                self._follows_call = True
                continue
            text = text[len(piece) :]
            self._prose = self._prose.after(piece)
            if not piece.isspace():
                self._follows_call = False
                self._is_searching &= not (self._syntax.leading or self._structured)
        self._held = [text]
        self._unread = int(len(text) * REREAD_SHARE)
        return pieces

    def _next_piece(self, text: str, ended: bool, cut_off: bool) -> Piece | None:
        if not self._is_searching:
            return text
        opener = self._opener.search(text)
        if opener is None:
            return text[: len(text) if ended else self._possible_opener(text)] or None
        if opener.start():
            return text[: opener.start()]
        if opener[0] == self._syntax.closer:
            return Calls([], opener[0]) if self._follows_call else opener[0]
        quoted = self._prose.code_length(text, ended)
        if quoted != 0:
            return None if quoted is None else text[:quoted]

        in_sentence = self._prose.in_sentence and not text.startswith("\n", opener.end())
        source = Source(text, self._tools, ended, cut_off, in_sentence)
        block = self._syntax.read(source) or self._read_early(source)
        if block is None:
            return None
        is_mention = block is PROSE or self._is_mention(source, block)
        if is_mention is None:
            return None
        if is_mention:
            return opener[0]
        if quote := self._prose.opening_quote:
            if block.end == len(text) and not ended:
                return None
            if text.startswith(quote, block.end):
                return text[: block.end]
        calls = block.calls
        if re.fullmatch(r"\w\w", self._prose.line[-1:] + text[0]):  # the name may be the end of a longer one
            calls = [
                call._replace(error=malformed(f"{self._syntax.openers[0]} is missing")) for call in calls
            ]
        return Calls(calls, text[: block.end])

    def _possible_opener(self, text: str) -> int:
        """Where the text's end may be the start of an opener, or else its length."""
        starts = range(max(0, len(text) - self._longest_opener), len(text))
        return next((start for start in starts if text[start:] in self._opener_starts), len(text))

    def _read_early(self, source: Source) -> Block | None:
        block = self._syntax.read(source._replace(ended=True))
        assert block
        is_whole = block.calls and not any(call.error for call in block.calls)
        return block if is_whole and self._is_done_with(source.text[block.end :].lstrip()) else None

    def _is_mention(self, source: Source, block: Block) -> bool | None:
        """Whether a block only shows what calls look like, with a made-up name. None if not yet known."""
        if source.cut_off and block.end == len(source.text) and self._syntax.closer not in source.text:
            return False
        if self._structured:
            return any(call.error or call.name not in self._tools for call in block.calls)
        is_empty = not any(call.raw for call in block.calls)
        if not (source.in_sentence or is_empty) or any(call.name in self._tools for call in block.calls):
            return False
        rest_of_line, line_break, _ = source.text[block.end :].partition("\n")
        if rest_of_line.strip()[:1] not in ("", "<") or (
            source.in_sentence and any(call.error for call in block.calls)
        ):
            return True
        return False if line_break or source.ended else None
