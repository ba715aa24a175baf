"""One answer for a long document, from what its parts gave."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from strata.batch import _prompts
from strata.batch._evidence import Passages, Span
from strata.batch._rows import Cost, Outcome

_PASSAGES = 3  # from each part: the sentence with the fact, and two that may qualify it


@dataclass(frozen=True, slots=True)
class _Finding:
    """The answer of the parts `first` to `last`, counted from 1, and its passages with the best first."""

    first: int
    last: int
    outcome: Outcome
    passages: list[Span]

    def line(self) -> str:
        """A single value is given in the part's own words, since a guess shows better in those."""
        answer = self.outcome.answer
        if self.outcome.words and not isinstance(answer, dict | list):
            answer = self.outcome.words
        label = f"Part {self.first}" if self.first == self.last else f"Parts {self.first} to {self.last}"
        return f"{label}: {answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False)}"


class Merger:
    """For one question about one document.

    A part that lacks the fact often answers all the same. So the call that merges sees the sentences of
    the document that each answer is closest to, and can tell a finding from a guess.

    Args:
        is_choice: whether the question has choices.
        fits: whether a material leaves room for the question.
        ask: puts the question about a material. It is told whether the call is the last, and the passages.
    """

    def __init__(
        self,
        document: str,
        passages: Passages,
        question: str,
        is_choice: bool,
        fits: Callable[[str], bool],
        ask: Callable[[str, bool, list[Span]], Outcome],
    ) -> None:
        self._document = document
        self._passages = passages
        self._question = question
        self._is_choice = is_choice
        self._fits = fits
        self._ask = ask
        self._cost = Cost()

    def merge(self, spans: Sequence[Span], outcomes: Sequence[Outcome]) -> Outcome:
        """Its cost is that of merging alone."""
        findings = [
            self._finding(number, number, span, outcome)
            for number, (span, outcome) in enumerate(zip(spans, outcomes, strict=True), 1)
        ]
        return replace(self._merge(findings, spans, last=True), cost=self._cost)

    def _finding(self, first: int, last: int, span: Span, outcome: Outcome) -> _Finding:
        answer = "" if outcome.answer is None else json.dumps(outcome.answer, ensure_ascii=False)
        passages = self._passages.closest(f"{self._question} {outcome.words} {answer}", span, _PASSAGES)
        return _Finding(first, last, outcome, passages)

    def _merge(self, findings: list[_Finding], spans: Sequence[Span], *, last: bool) -> Outcome:
        """If the findings are too many for one call, each half of them is merged first."""
        answered = [each for each in findings if each.outcome.answer is not None]
        # Where parts choose differently, those that guessed would outvote the one that knows.
        is_disputed = self._is_choice and len({each.outcome.answer for each in answered}) > 1
        least = 0 if len(findings) <= 2 else 1
        for count in range(_PASSAGES, least - 1, -1):
            places = sorted(span for each in findings for span in each.passages[:count])
            answers = [] if is_disputed and places else [each.line() for each in answered]
            material = _prompts.findings([self._document[slice(*span)] for span in places], answers)
            if self._fits(material):
                merged = self._ask(material, last, places)
                self._cost += merged.cost
                return replace(merged, error=merged.error and f"merging the parts: {merged.error}")
        if len(findings) <= 2:
            return Outcome(
                error="the parts' answers are too long to merge: raise the context, or ask for less"
            )
        middle = len(findings) // 2
        halves = []
        for half in (findings[:middle], findings[middle:]):
            outcome = half[0].outcome if len(half) == 1 else self._merge(half, spans, last=False)
            if outcome.error:
                return outcome
            span = spans[half[0].first - 1][0], spans[half[-1].last - 1][1]
            halves.append(self._finding(half[0].first, half[-1].last, span, outcome))
        return self._merge(halves, spans, last=last)
