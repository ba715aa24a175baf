"""Tokens to text as they arrive, up to a stop string."""

import codecs
from collections.abc import Sequence

from strata._text.tokenizer import Tokenizer, check_text


class TextStream:
    """Holds back the bytes of an unfinished character, and text that may turn out to start a stop string.

    Unless `continuation` is set the text starts a message, so SentencePiece's leading space is dropped.
    """

    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str], *, continuation: bool) -> None:
        self.stops = (stop,) if isinstance(stop, str) else tuple(stop)
        for text in self.stops:
            check_text(text, "a stop string")
            if not text:
                raise ValueError("a stop string cannot be empty")
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._drop_space = tokenizer.add_space_prefix and not continuation
        self._held = ""
        self.matched: str | None = None

    @property
    def stopped(self) -> bool:
        return self.matched is not None

    def push(self, token: int) -> str:
        """The text that is now safe to show; nothing once a stop string has matched."""
        piece = self._tokenizer.piece(token)
        if self._drop_space and piece:
            piece = piece.removeprefix(b" ")
            self._drop_space = False
        return self.release(self._decoder.decode(piece))

    def flush(self) -> str:
        """Whatever is still held back when the tokens end."""
        text = self.release(self._decoder.decode(b"", final=True)) + self._held
        self._held = ""
        return text

    def release(self, new: str) -> str:
        """Like `push`, for text that is already decoded."""
        if self.stopped:
            return ""
        text = self._held + new
        # The match that ends first wins, so the result does not depend on how the text was cut into tokens.
        matches = [(start + len(stop), start) for stop in self.stops if (start := text.find(stop)) >= 0]
        if matches:
            end, start = min(matches)
            self.matched = text[start:end]
            self._held = ""
            return text[:start]
        safe = len(text)
        for stop in self.stops:
            start = text.find(stop[0], 0, safe)
            while start >= 0 and not stop.startswith(text[start:]):
                start = text.find(stop[0], start + 1, safe)
            if start >= 0:
                safe = start
        self._held = text[safe:]
        return text[:safe]
