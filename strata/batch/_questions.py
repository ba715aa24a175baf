"""What a job asks, and with which options."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, Self, TypeAlias, get_args

from strata._chat import Schema
from strata._conversation.options import ChatOptions, SamplingOptions, check_options
from strata._options import Think
from strata._text.tokenizer import check_text

Overflow: TypeAlias = Literal["error", "split"]

# A job should give the same rows twice, and one reply that loops must not take the night.
_DEFAULTS = {"temperature": 0.0, "max_tokens": 4096}
_IN_BRACES = re.compile(r"(?<!\{)\{([^{}\n]+)\}")


@dataclass(frozen=True, slots=True)
class Question:
    """Answered in free text, in JSON that follows `schema`, or with one of `choices` and their odds.

    `{name}` in the text stands for the column of that name, where the document's table has one. With `quote`,
    the row also has the passage of the document that the answer rests on.
    """

    text: str
    _: KW_ONLY
    schema: Any = None
    choices: Sequence[str] | None = None
    quote: bool = False

    def __post_init__(self) -> None:
        check_text(self.text, "a question")
        if not self.text.strip():
            raise ValueError("a question cannot be empty")
        if not isinstance(self.quote, bool):
            raise TypeError(f"quote must be True or False, not {self.quote!r:.60}")
        if self.schema is not None:
            Schema(self.schema)
        if (choices := self.choices) is None:
            return
        if self.schema is not None:
            raise ValueError("a question takes a schema or choices, not both")
        if not isinstance(choices, list | tuple) or not all(isinstance(each, str) for each in choices):
            raise TypeError(f"choices must be a list of strings, not {choices!r:.60}")
        if len(choices) < 2 or "" in choices or len(set(choices)) < len(choices):
            raise ValueError("choices must be two or more different strings, none of them empty")
        object.__setattr__(self, "choices", tuple(choices))


Questions: TypeAlias = Mapping[str, str | Question] | Sequence[str | Question] | str | Question


class AnswerOptions(SamplingOptions, total=False):
    """The options of a chat that make sense for every question of a job."""

    think: Think | None
    template_options: Mapping[str, Any] | None


@dataclass(frozen=True, slots=True)
class Survey:
    """All that a worker needs to answer a document, checked."""

    questions: Mapping[str, Question]
    system: str | None
    overflow: Overflow
    options: ChatOptions

    @classmethod
    def check(
        cls, questions: Questions, system: str | None, overflow: Overflow, options: Mapping[str, Any]
    ) -> Self:
        if overflow not in get_args(Overflow):
            raise ValueError(f'overflow must be "error" or "split", not {overflow!r}')
        if system is not None:
            check_text(system, "system")
        checked = check_options(_DEFAULTS | dict(options), chat=True)
        for name in checked.keys() - AnswerOptions.__annotations__.keys():
            advice = ": give it to a Question" if name == "schema" else ""
            raise TypeError(f"a job takes no option {name!r}{advice}")
        return cls(_named(questions), system, overflow, checked)

    def column_names(self) -> list[str]:
        return [name for question in self.questions.values() for name in column_names(question.text)]


def _named(questions: Any) -> dict[str, Question]:
    """Questions that come without names are named by their text."""
    if isinstance(questions, str | Question):
        questions = [questions]
    if isinstance(questions, list | tuple):
        listed = list(map(_as_question, questions))
        questions = {question.text: question for question in listed}
        if len(questions) < len(listed):
            raise ValueError("two questions have the same text: name them, in a dict")
    if not isinstance(questions, Mapping):
        raise TypeError(f"questions must be a dict or a list, not {type(questions).__name__}")
    if not questions:
        raise ValueError("there are no questions")
    for name in questions:
        check_text(name, "a question's name")
    return {name: _as_question(question) for name, question in questions.items()}


def _as_question(question: object) -> Question:
    if isinstance(question, str):
        return Question(question)
    if not isinstance(question, Question):
        raise TypeError(f"a question must be a string or a Question, not {question!r:.60}")
    return question


def column_names(text: str) -> list[str]:
    """The names in single braces, any of which may be a column's."""
    return _IN_BRACES.findall(text)


def filled(text: str, values: Mapping[str, str]) -> str:
    """Braces around anything but a column's name stay as they are."""
    return _IN_BRACES.sub(lambda found: values.get(found[1], found[0]), text)
