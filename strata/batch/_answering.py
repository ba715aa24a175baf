"""One document's answers, from one Model."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from strata._model import Model
from strata.batch import _prompts
from strata.batch._asking import Asker
from strata.batch._calls import ROW_ERRORS, Calls
from strata.batch._evidence import Passages, Span
from strata.batch._merging import Merger
from strata.batch._prompts import Prompts
from strata.batch._questions import Survey
from strata.batch._reading import Reader
from strata.batch._rows import Outcome, Part, total_cost
from strata.batch._splitting import split

# Each call in flight holds a thread, so these bound the threads however many questions there are.
_MOST_QUESTIONS = 64
_MOST_MERGES = 16


class Answerer:
    """Any thread may call `answer`. The questions of all documents in hand decode as one batch."""

    def __init__(self, model: Model, survey: Survey) -> None:
        runtime = model._runtime
        self._survey = survey
        self._context = model.context
        self._prompts = Prompts(runtime, survey)
        self._calls = Calls(model, survey.options)
        self._asker = Asker(self._calls, self._prompts, survey)
        self._reader = Reader(runtime, self._calls, self._prompts.common)
        self._pool = ThreadPoolExecutor(min(_MOST_QUESTIONS, runtime.engine.max_outputs), "strata-question")

    def stop(self) -> None:
        self._calls.stop()

    def close(self) -> None:
        self._pool.shutdown()
        self._reader.release()

    def answer(self, document: str, questions: Mapping[str, str]) -> dict[str, Outcome]:
        """`questions` has each one's name, and its text with this document's columns filled in."""
        try:
            return self._answer(document, questions)
        except ROW_ERRORS as error:  # a template may refuse a text even to count it
            return dict.fromkeys(questions, Outcome(error=str(error)))

    def _answer(self, document: str, questions: Mapping[str, str]) -> dict[str, Outcome]:
        material = _prompts.whole(document)
        tokens = self._prompts.count(material)
        too_long = {
            name: text for name, text in questions.items() if tokens > self._prompts.spare(name, text)
        }
        fitting = {name: text for name, text in questions.items() if name not in too_long}
        everywhere = [(0, len(document))]
        outcomes = self._ask_all(
            material, fitting, lambda name, text: self._ask(material, name, text, document, everywhere)
        )
        if too_long and document and self._survey.overflow == "split":
            outcomes |= self._answer_in_parts(document, too_long)
        return {
            name: outcomes.get(name) or self._refuse(tokens, name, text) for name, text in questions.items()
        }

    def _refuse(self, tokens: int, name: str, text: str) -> Outcome:
        spare = self._prompts.spare(name, text)
        if spare < 0:
            return Outcome(
                error=f"with its columns, the question is too long for the context of {self._context:,}"
            )
        return Outcome(
            error=f"the document has {tokens:,} tokens, and the context of {self._context:,} has room for "
            f'{spare:,}: raise the context, or set overflow to "split"'
        )

    def _ask(self, material: str, name: str, text: str, document: str, places: list[Span]) -> Outcome:
        outcome = self._asker.ask(material, name, text)
        if self._survey.questions[name].quote:
            return self._asker.with_quote(outcome, material, text, document, places)
        return outcome

    def _ask_all(
        self, material: str, questions: Mapping[str, str], ask: Callable[[str, str], Outcome]
    ) -> dict[str, Outcome]:
        """Reads `material` once, and then calls `ask(name, text)` for all questions side by side."""
        if not questions or not material:
            return dict(zip(questions, self._pool.map(ask, questions, questions.values()), strict=True))
        try:
            with self._reader.holding(self._prompts.prefix(material)) as reading:
                outcomes = list(self._pool.map(ask, questions, questions.values()))
        except ROW_ERRORS as error:
            return dict.fromkeys(questions, Outcome(error=str(error)))
        for at, outcome in enumerate(outcomes):  # the first to have used the reading pays for it
            if outcome.cost.usage.cached_tokens + reading.usage.cached_tokens >= 0:
                outcomes[at] = replace(outcome, cost=outcome.cost + reading)
                break
        return dict(zip(questions, outcomes, strict=True))

    def _answer_in_parts(self, document: str, questions: dict[str, str]) -> dict[str, Outcome]:
        size = self._prompts.part_size(questions)
        spans = list(split(document, size, lambda each: self._prompts.count(_prompts.part(each))))
        found: dict[str, list[Outcome]] = {name: [] for name in questions}
        for start, end in spans:
            going = {
                name: questions[name] for name, so_far in found.items() if not so_far or not so_far[-1].error
            }
            material = _prompts.part(document[start:end])
            for name, outcome in self._ask_all(
                material, going, partial(self._asker.ask_part, material)
            ).items():
                found[name].append(outcome)
        passages = Passages(document)

        def conclude(name: str) -> Outcome:
            outcomes = found[name]
            last = outcomes[-1]
            if last.error:
                merged = Outcome(
                    error=f"part {len(outcomes)} of {len(spans)}: {last.error}", cut_off=last.cut_off
                )
            else:
                merged = self._merger(document, passages, name, questions[name]).merge(spans, outcomes)
            parts = [
                Part(start=a, end=b, answer=each.answer)
                for (a, b), each in zip(spans, outcomes, strict=False)
            ]
            return replace(merged, parts=parts, cost=merged.cost + total_cost(outcomes))

        with ThreadPoolExecutor(min(len(questions), _MOST_MERGES), "strata-merge") as pool:
            return dict(zip(questions, pool.map(conclude, questions), strict=True))

    def _merger(self, document: str, passages: Passages, name: str, text: str) -> Merger:
        room = min(self._prompts.spare(name, text), self._prompts.part_size({name: text}))

        def ask(material: str, last: bool, places: list[Span]) -> Outcome:
            if last:
                call = partial(self._ask, material, document=document, places=places)
            else:
                call = partial(self._asker.ask_part, material)
            return self._ask_all(material, {name: text}, call)[name]

        def fits(material: str) -> bool:
            return self._prompts.count(material) <= room

        return Merger(document, passages, text, bool(self._survey.questions[name].choices), fits, ask)
