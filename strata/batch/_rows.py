"""What a job gives: a row for each document and question, and a summary."""

from collections.abc import Iterable
from dataclasses import asdict, astuple, dataclass, field
from typing import Any, Literal, TypedDict

from strata._events import Timings, Usage


class Part(TypedDict):
    """The characters `text[start:end]` of a document that was split, and what they alone gave."""

    start: int
    end: int
    answer: Any


class Quote(TypedDict):
    """The characters `start` to `end` of the text that the model read. `page` is for PDFs and slides."""

    text: str
    start: int
    end: int
    page: int | None


class Digests(TypedDict):
    """The hashes that a rerun knows a row by.

    Attributes:
        key: of which document it is, however its path was spelled.
        group: of the documents that it came with: a file, or a collection in memory.
        file: of the source's bytes.
        text: of the document's text.
        question: of the question with its schema or choices.
        request: of all that the answer depends on, but the document.
        unnamed: whether the question has no name but its text.
    """

    key: str
    group: str
    file: str | None
    text: str | None
    question: str
    request: str
    unnamed: bool


class Row(TypedDict):
    """One line of the output. If there is an `error`, the `answer` is None."""

    document: str
    question: str
    answer: Any
    error: str | None
    finish_reason: Literal["stop", "length", "error"]
    probabilities: dict[str, float] | None
    parts: list[Part] | None
    usage: dict[str, int]
    timings: dict[str, float]
    fingerprint: str
    quote: Quote | None
    source: str | None
    question_text: str | None
    columns: dict[str, Any]
    stale: bool
    digests: Digests | None


class Label(TypedDict):
    """The fields of a row that say what it is the answer to."""

    document: str
    question: str
    fingerprint: str
    source: str | None
    question_text: str
    columns: dict[str, Any]
    digests: Digests


@dataclass(frozen=True, slots=True)
class Summary:
    """Each of the job's rows was `answered` now, `failed` now, or was `kept` from an earlier run."""

    documents: int
    answered: int
    failed: int
    kept: int
    read_tokens: int
    completion_tokens: int
    seconds: float

    def __str__(self) -> str:
        return (
            f"{self.documents:,} documents: {self.answered:,} rows answered, {self.failed:,} failed, "
            f"{self.kept:,} kept; {self.read_tokens:,} tokens read and {self.completion_tokens:,} written "
            f"in {self.seconds:,.1f} s"
        )


@dataclass(frozen=True, slots=True)
class Cost:
    """The usage and the seconds of one or more calls."""

    usage: Usage = field(default_factory=lambda: Usage(0, 0, 0))
    queue_seconds: float = 0.0
    prompt_seconds: float = 0.0
    decode_seconds: float = 0.0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(
            Usage(*(a + b for a, b in zip(astuple(self.usage), astuple(other.usage), strict=True))),
            self.queue_seconds + other.queue_seconds,
            self.prompt_seconds + other.prompt_seconds,
            self.decode_seconds + other.decode_seconds,
        )

    def timings(self) -> Timings:
        read = self.usage.prompt_tokens - self.usage.cached_tokens
        written = self.usage.completion_tokens
        return Timings(
            self.queue_seconds,
            self.prompt_seconds,
            self.decode_seconds,
            read / self.prompt_seconds if self.prompt_seconds else 0.0,
            max(0, written - 1) / self.decode_seconds if self.decode_seconds else 0.0,
        )


@dataclass(frozen=True, slots=True)
class Outcome:
    """What came of a question. `words` is what the model wrote in free text, even if that was cut off."""

    answer: Any = None
    error: str | None = None
    cut_off: bool = False
    probabilities: dict[str, float] | None = None
    parts: list[Part] | None = None
    quote: Quote | None = None
    words: str = ""
    cost: Cost = field(default_factory=Cost)

    def _finish_reason(self) -> Literal["stop", "length", "error"]:
        if self.error is None:
            return "stop"
        return "length" if self.cut_off else "error"

    def row(self, label: Label) -> Row:
        return Row(
            document=label["document"],
            question=label["question"],
            answer=self.answer,
            error=self.error,
            finish_reason=self._finish_reason(),
            probabilities=self.probabilities,
            parts=self.parts,
            usage=asdict(self.cost.usage),
            timings={name: round(value, 4) for name, value in asdict(self.cost.timings()).items()},
            fingerprint=label["fingerprint"],
            quote=self.quote,
            source=label["source"],
            question_text=label["question_text"],
            columns=label["columns"],
            stale=False,
            digests=label["digests"],
        )


def total_cost(outcomes: Iterable[Outcome]) -> Cost:
    return sum((outcome.cost for outcome in outcomes), Cost())
