"""What the model reads, and whether it fits. The question comes last, so that all before it is read once."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from strata._binding.engine import Tokens
from strata._chat import Schema
from strata._events import Message
from strata._runtime import Runtime
from strata._scheduling import shared_length
from strata.batch._questions import Survey, wording

_LEAST_ROOM = 256  # tokens for the answer, without which a document counts as too long
_PART_ROOM = 1024  # tokens for the answer about a part, where the size of parts is ours to choose
_LEAST_PART = 16  # tokens of text, with fewer than which a part says nothing


def whole(text: str) -> str:
    return f"<document>\n{text}\n</document>"


def part(text: str) -> str:
    return f"This is one part of a longer document.\n{whole(text)}"


def findings(answers: Sequence[Any]) -> str:
    lines = (
        f"Part {number}: {answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False)}"
        for number, answer in enumerate(answers, 1)
    )
    return (
        "The question below was put to each part of a long document in turn, with these answers.\n"
        "<answers>\n" + "\n".join(lines) + "\n</answers>\n"
        "Combine them into one answer for the whole document. A part may have had nothing to go on."
    )


class Prompts:
    """`material` is what comes before the question: a whole document, a part, or the findings of parts."""

    def __init__(self, runtime: Runtime, survey: Survey) -> None:
        self._runtime = runtime
        self._survey = survey
        self._wordings = {name: wording(question) for name, question in survey.questions.items()}
        self.frame = len(self.prefix(""))
        self.common = shared_length(self._render(whole("a"), ""), self._render(whole("1"), ""))
        self._bare = len(self._render("", ""))
        self.asking = {
            name: len(self._render("", text)) - self.frame for name, text in self._wordings.items()
        }
        for name, question in survey.questions.items():
            if self.spare(name) < self.count(part("")) + _LEAST_PART:
                raise ValueError(
                    f"the question {name!r} leaves no room for a document in a context of {runtime.context}"
                )
            if question.schema is not None:  # what cannot be enforced is refused before any work
                runtime.maskers.make([], schema=Schema(question.schema), max_tokens=1, chat=False)

    def _messages(self, material: str, question: str) -> list[Message]:
        system = [] if self._survey.system is None else [{"role": "system", "content": self._survey.system}]
        return [*system, {"role": "user", "content": f"{material}\n\nQuestion: {question}"}]

    def _render(self, material: str, question: str) -> Tokens:
        ids = self._runtime.render(self._messages(material, question), (), self._survey.options)
        return np.array(ids, np.int32)

    def messages(self, material: str, name: str) -> list[Message]:
        return self._messages(material, self._wordings[name])

    def prefix(self, material: str) -> Tokens:
        """The tokens that every question about `material` begins with."""
        # Two questions that begin unlike, so that no token which merges with a question's start is kept.
        a = self._render(material, "What")
        b = self._render(material, "(1")
        return a[: shared_length(a, b)]

    def count(self, material: str) -> int:
        """As the template writes it, unless it is far too long for that to matter."""
        if len(material) > self._runtime.context:
            tokens = self._length(material)
            if tokens > 2 * self._runtime.context:
                return tokens
        return len(self._render(material, "")) - self._bare

    def _length(self, text: str) -> int:
        return len(self._runtime.tokenizer.encode(text, False))

    def spare(self, name: str, room: int = _LEAST_ROOM) -> int:
        """The tokens that a question and `room` for its answer leave for the material."""
        context = self._runtime.context
        if choices := self._survey.questions[name].choices:
            room = max(map(self._length, choices)) + 8  # a thought that the template opens is closed
        else:
            room = min(room, self._survey.options.get("max_tokens") or room, context // 4)
        return context - self.frame - self.asking[name] - room - 4  # tokens may merge otherwise at the joins

    def part_size(self) -> int:
        """One size for all questions, so that they share the parts."""
        return max(
            self.count(part("")) + _LEAST_PART, min(self.spare(name, _PART_ROOM) for name in self.asking)
        )
