"""Digests of all that an answer depends on, by which a rerun knows what has changed."""

import hashlib
import json
import os
from dataclasses import dataclass
from typing import Self

from strata._chat import Schema
from strata._model import Model
from strata.batch._questions import Question, Survey

VERSION = 2  # of the rows' format
_NO_BEARING = ("timeout", "decoder")


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]  # 128 bits


def file_digest(path: str) -> str | None:
    """None for what is not a file that can be read."""
    if not os.path.isfile(path):  # opening a pipe would wait for its writer
        return None
    try:
        with open(path, "rb") as file:
            return digest(hashlib.file_digest(file, "sha256").hexdigest())
    except OSError:
        return None


@dataclass(frozen=True, slots=True)
class Identity:
    """The same on any machine and at any path, for a model that gives the same answers."""

    digest: str
    context: int
    tower: str | None = None  # its fingerprint, which bears only on documents with pictures

    @classmethod
    def of(cls, model: Model) -> Self:
        runtime = model._runtime
        found = digest(runtime.fingerprint, runtime.template.source, runtime.sampling, model._kv)
        return cls(found, model.context, runtime.vision.files.fingerprint if runtime.vision else None)


class Fingerprints:
    """The hash after a fingerprint's version is the same in both versions, so rows of the first resume."""

    def __init__(self, model: Identity, survey: Survey) -> None:
        options = {k: v for k, v in survey.options.items() if k not in _NO_BEARING and v is not None}
        self._setting = model.digest, survey.system, options
        self._splitting = survey.overflow, model.context
        self._survey = survey
        self._forms = {name: _form(question) for name, question in survey.questions.items()}
        self.questions = {
            name: digest(question.text, self._forms[name], question.quote)
            for name, question in survey.questions.items()
        }
        self.requests = {name: self._request(name, each.text) for name, each in survey.questions.items()}

    def _request(self, name: str, text: str) -> str:
        question = self._survey.questions[name]
        quote = ["quote"] if question.quote else []
        return digest(*self._setting, text + self._forms[name], question.choices, *quote)

    def of(self, document: str, name: str, text: str) -> tuple[str, str]:
        """Of a row answered whole, and of one in parts, which the context bears on.

        `document` is a `text_digest`, and `text` the question with its columns filled in.
        """
        request = self._request(name, text)
        return stamp(document, request), stamp(document, request, self._splitting)


def text_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def stamp(*values: object) -> str:
    return f"{VERSION}-{digest(*values)}"


def _form(question: Question) -> str:
    """Stored rows were hashed with these words. They are not the prompt, and must not follow it."""
    if question.choices:
        return f"\nAnswer with exactly one of: {', '.join(question.choices)}"
    if question.schema is not None:
        schema = json.dumps(Schema(question.schema).json_schema, ensure_ascii=False)
        return f"\nAnswer in JSON with this schema: {schema}"
    return ""
