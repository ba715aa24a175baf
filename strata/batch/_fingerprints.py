"""Digests of all that an answer depends on, by which a rerun knows what has changed."""

import hashlib
import json
from dataclasses import dataclass
from typing import Self

from strata._model import Model
from strata.batch._questions import Survey, wording

VERSION = 1  # of the rows' format
_NO_BEARING = ("timeout", "decoder")


def _digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]  # 128 bits


@dataclass(frozen=True, slots=True)
class Identity:
    """The same on any machine and at any path, for a model that gives the same answers."""

    digest: str
    context: int

    @classmethod
    def of(cls, model: Model) -> Self:
        runtime = model._runtime
        digest = _digest(runtime.fingerprint, runtime.template.source, runtime.sampling, model._kv)
        return cls(digest, model.context)


class Fingerprints:
    def __init__(self, model: Identity, survey: Survey) -> None:
        options = {k: v for k, v in survey.options.items() if k not in _NO_BEARING and v is not None}
        self._questions = {
            name: _digest(model.digest, survey.system, options, wording(question), question.choices)
            for name, question in survey.questions.items()
        }
        self._splitting = survey.overflow, model.context

    def of(self, text: str) -> dict[str, tuple[str, str]]:
        """For each question: of a row answered whole, and of one in parts, which the context bears on."""
        document = hashlib.sha256(text.encode()).hexdigest()
        return {
            name: (_stamp(document, question), _stamp(document, question, self._splitting))
            for name, question in self._questions.items()
        }


def of_unreadable(origin: str | None) -> str:
    """Shared by a file's unreadable documents, whose rows go when that file is read again."""
    return _stamp("unreadable", origin)


def _stamp(*values: object) -> str:
    return f"{VERSION}-{_digest(*values)}"
