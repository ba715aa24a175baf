"""What the model reads, and whether it fits. The question comes last, so that all before it is read once."""

from collections.abc import Sequence

import numpy as np

from strata._binding.engine import Tokens
from strata._chat import Schema
from strata._conversation.choice import OPENING, instructions
from strata._events import Message
from strata._options import thinking_budget
from strata._runtime import Runtime
from strata._scheduling import shared_length
from strata.batch._questions import Question, Survey
from strata.batch._shapes import Shape

_LEAST_ROOM = 256  # tokens for the answer, without which a document counts as too long
_PART_ROOM = 1024  # tokens for the answer about a part, where the size of parts is ours to choose
_LEAST_PART = 16  # tokens of text, with fewer than which a part says nothing
_DRAFT_TOKENS = (
    96  # a few sentences. An answer that needs more is no single fact, and gains nothing by a draft
)
_JOIN_TOKENS = 4  # text may be tokenized otherwise where two pieces meet
_CLOSING_TOKENS = 8  # for closing a thought that the template opens


def whole(text: str) -> str:
    return f"<document>\n{text}\n</document>" if text else ""


def part(text: str) -> str:
    return f"This is one part of a longer document, and may not hold the answer.\n{whole(text)}"


def findings(passages: Sequence[str], answers: Sequence[str]) -> str:
    """What is left of a long document for the last call: the parts' answers, and the passages behind them."""
    excerpts = "These are the passages of a long document that bear on the question.\n" + whole(
        "\n".join(passages)
    )
    if not answers:
        return excerpts
    return (
        "The parts of a long document, each read alone, gave these answers. "
        "A part that lacked the facts may have guessed.\n"
        "<answers>\n" + "\n".join(answers) + f"\n</answers>\n{excerpts}"
    )


def in_json(text: str, shape: Shape, draft: str | None = None) -> str:
    """A logit mask alone would not tell the model what the fields mean."""
    if draft is None:
        return f"{text}\nAnswer in JSON with this schema: {shape.description}"
    return f"{text}\nAnswer: {draft}\n\nGive that answer in JSON with this schema: {shape.description}"


def for_choice(text: str, draft: str) -> str:
    return f"{text}\nAnswer: {draft}\n\nWhich of these is that answer?"


def for_quote(text: str) -> str:
    return f"{text}\nDo not answer it. Copy the sentence of the document that answers it, word for word."


class Prompts:
    """`material` is what comes before the question: a whole document, a part, or the findings of parts."""

    def __init__(self, runtime: Runtime, survey: Survey) -> None:
        self._runtime = runtime
        self._survey = survey
        self.frame = len(self.prefix(" "))
        self.common = shared_length(self._render(whole("a"), ""), self._render(whole("1"), ""))
        self._bare = len(self._render(" ", ""))
        self._additions = {name: self._addition(question) for name, question in survey.questions.items()}
        for name, question in survey.questions.items():
            if self.spare(name, question.text) < self.count(part(" ")) + _LEAST_PART:
                raise ValueError(
                    f"the question {name!r} leaves no room for a document in a context of {runtime.context}"
                )
            if question.schema is not None:  # what cannot be enforced is refused before any work
                runtime.maskers.make([], schema=Schema(question.schema), max_tokens=1, chat=False)

    def draft_tokens(self, shape: Shape) -> int:
        """How long an answer in words may be, before it is put into its form. 0 if there is to be none."""
        options = self._survey.options
        think = options.get("think")
        thinks = self._runtime.dialect.thoughts and (think is None or thinking_budget(think) != 0)
        if thinks or shape.has_list:  # a thought is a draft, and a list would be written twice
            return 0
        return min(_DRAFT_TOKENS, options.get("max_tokens") or _DRAFT_TOKENS, self._runtime.context // 8)

    def _addition(self, question: Question) -> int:
        """The most tokens that a call about a whole document adds to the question's own text."""
        additions = [self._length(for_quote("")) if question.quote else 0]
        if question.choices:
            drafting = self._length(for_choice("", "")) + self.draft_tokens(Shape.of(question))
            additions += [drafting + self._length(each) for each in instructions(question.choices)]
        elif question.schema is not None:
            shape = Shape.of(question)
            additions.append(self._length(in_json("", shape, "")) + self.draft_tokens(shape))
        return max(additions)

    def messages(self, material: str, question: str) -> list[Message]:
        system = [] if self._survey.system is None else [{"role": "system", "content": self._survey.system}]
        content = f"{material}\n\nQuestion: {question}" if material else question
        return [*system, {"role": "user", "content": content}]

    def alone(self, question: str) -> list[Message]:
        return self.messages("", f"Question: {question}")

    def _render(self, material: str, question: str) -> Tokens:
        ids = self._runtime.render(self.messages(material, question), (), self._survey.options)
        return np.array(ids, np.int32)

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
        return max(0, len(self._render(material, "")) - self._bare)

    def _length(self, text: str) -> int:
        return len(self._runtime.tokenizer.encode(text, False))

    def asking(self, name: str, text: str) -> int:
        """The tokens after the material, when the question `name` is put as `text`."""
        return self._bare - self.frame + self._length(text) + self._additions[name]

    def spare(self, name: str, text: str, room: int = _LEAST_ROOM) -> int:
        """The tokens that a question and `room` for its answer leave for the material."""
        context = self._runtime.context
        question = self._survey.questions[name]
        room = min(room, self._survey.options.get("max_tokens") or room, context // 4)
        if question.choices:
            choosing = max(map(self._length, question.choices)) + self._length(OPENING) + _CLOSING_TOKENS
            room = max(room, choosing) if question.quote else choosing
        return context - self.frame - self.asking(name, text) - room - _JOIN_TOKENS

    def part_size(self, texts: dict[str, str]) -> int:
        """One size for all questions, so that they share the parts."""
        sizes = [self._spare_in_part(name, text) for name, text in texts.items()]
        return max(self.count(part(" ")) + _LEAST_PART, min(sizes))

    def _spare_in_part(self, name: str, text: str) -> int:
        question = self._survey.questions[name]
        context = self._runtime.context
        room = min(_PART_ROOM, self._survey.options.get("max_tokens") or _PART_ROOM, context // 4)
        if question.choices or question.schema is not None:
            shape = Shape.of(question, optional=True)
            asking = self._length(in_json(text, shape, "")) + self.draft_tokens(shape)
        else:
            asking = self._length(text)
        return context - self._bare - asking - room - _JOIN_TOKENS
