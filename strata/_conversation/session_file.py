"""A saved Session. docs/sessions.md has the format."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from strata._errors import SessionFileError
from strata._events import Message
from strata._support.checked_file import Bytes, read_file, write_file

SESSION = b"STRATAss"


@dataclass(frozen=True, slots=True)
class SavedSession:
    fingerprint: str
    head: str
    model: str
    messages: list[Message]
    options: dict[str, Any]
    state: Bytes | None

    def write(self, path: Path) -> None:
        description = {
            name: getattr(self, name) for name in ("fingerprint", "head", "model", "messages", "options")
        }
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
                return cls(fingerprint, str(description.get("head")), model, messages, options, state)
        raise SessionFileError(f"{path}: damaged: its description lacks a field")
