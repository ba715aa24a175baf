"""A saved Session. docs/sessions.md has the format."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from strata._chat.rounds import rounds
from strata._errors import SessionFileError
from strata._events import Message
from strata._support.checked_file import Bytes, read_file, write_file
from strata._text import normalize_messages
from strata._text.pictures import refuse_files

SESSION = b"STRATAss"
_UNCHECKED = "it comes from a file that does not say whether it was complete; make the call again"
_ONCE_IGNORED = ("function_call", "audio", "prefix", "partial")  # a message that has one is refused today


@dataclass(frozen=True, slots=True)
class SavedSession:
    fingerprint: str
    head: str
    model: str
    messages: list[Message]
    options: dict[str, Any]
    state: Bytes | None
    arithmetic: str | None  # what computed the state, if that was repeatable

    def write(self, path: Path) -> None:
        description = {
            "fingerprint": self.fingerprint,
            "head": self.head,
            "model": self.model,
            "messages": self.messages,
            "options": self.options,
            "faults_marked": True,
        }
        if self.arithmetic:
            description["arithmetic"] = self.arithmetic
        write_file(path, SESSION, description, self.state)

    @classmethod
    def read(cls, path: Path) -> Self:
        description, state = read_file(path, SESSION)
        match description:
            case {
                "fingerprint": str(fingerprint),
                "model": str(model),
                "messages": list(messages),
                "options": dict(options),
            }:
                if isinstance(bias := options.get("logit_bias"), dict):  # JSON's keys are strings
                    options["logit_bias"] = {int(k) if k.isdecimal() else k: v for k, v in bias.items()}
                read_messages = normalize_messages if description.get("faults_marked") else _upgraded
                try:
                    refuse_files(messages)
                    messages = read_messages(messages)
                except (TypeError, ValueError) as error:
                    raise SessionFileError(f"{path}: damaged: {error}") from error
                head = str(description.get("head"))
                return cls(fingerprint, head, model, messages, options, state, description.get("arithmetic"))
        raise SessionFileError(f"{path}: damaged: its description lacks a field")


def _upgraded(saved: Sequence[Any]) -> list[Message]:
    """The messages of release 0.1.0, which saved a call that was cut off just as it saved a sound one."""
    for message in saved:
        for field in _ONCE_IGNORED:
            if isinstance(message, dict) and message.get("role") == "assistant" and message.get(field):
                message[f"ignored_{field}"] = message.pop(field)
    messages = normalize_messages(saved)
    for each in rounds(messages):
        for call in each.unanswered:
            call["error"] = _UNCHECKED
    return messages
