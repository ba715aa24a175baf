"""A call's arguments while they are written, and how much of them a client may have."""

from strata._serving.faults import BREAK

# A shorter call gains little from streaming, and one that was never begun is easier to refuse.
_WORTH_STREAMING = 80  # characters


class PartialArguments:
    """The closing brace is never released: some clients run a call as soon as its text is JSON."""

    def __init__(self) -> None:
        self._sent: list[str] = []
        self._ready = ""
        self._depth = 0
        self._in_string = False
        self._escaped = False
        self._held = False  # all the rest waits for the verdict on the call

    def push(self, piece: str) -> str:
        """What may be sent now."""
        for position, character in enumerate(piece):
            self._held = self._held or not self._scan(character)
            if self._held:
                piece = piece[:position]
                break
        self._ready += piece
        if not self._sent and len(self._ready) < _WORTH_STREAMING:
            return ""
        self._sent.append(self._ready)
        self._ready = ""
        return self._sent[-1]

    def _scan(self, character: str) -> bool:
        """Whether the object is open after `character`."""
        if self._escaped:
            self._escaped = False
        elif self._in_string:
            self._escaped = character == "\\"
            self._in_string = character != '"'
        elif character == '"':
            self._in_string = True
        elif character in "{[":
            self._depth += 1
        elif character in "}]":
            self._depth -= 1
        return self._depth > 0

    @property
    def sent(self) -> str:
        return "".join(self._sent)

    def spoiler(self) -> str:
        """What makes the sent text unreadable, even to a parser that closes whatever is left open.

        LangChain's does that, and gives up only at a bracket of the wrong kind.
        """
        return "\\" * self._escaped + '"' * self._in_string + "]" * self._depth + BREAK
