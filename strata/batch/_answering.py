"""One document's answers, from one Model."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from strata._model import Model
from strata.batch import _prompts
from strata.batch._calls import ROW_ERRORS, Calls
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
        self._reader = Reader(runtime, self._calls, self._prompts.common)
        self._pool = ThreadPoolExecutor(min(_MOST_QUESTIONS, runtime.engine.max_outputs), "strata-question")

    def stop(self) -> None:
        self._calls.stop()

    def close(self) -> None:
        self._pool.shutdown()
        self._reader.release()

    def answer(self, text: str, names: Sequence[str]) -> dict[str, Outcome]:
        try:
            return self._answer(text, names)
        except ROW_ERRORS as error:  # a template may refuse a text even to count it
            return dict.fromkeys(names, Outcome(error=str(error)))

    def _answer(self, text: str, names: Sequence[str]) -> dict[str, Outcome]:
        material = _prompts.whole(text)
        tokens = self._prompts.count(material)
        too_long = [name for name in names if tokens > self._prompts.spare(name)]
        outcomes = self._ask(material, [name for name in names if name not in too_long])
        if too_long and self._survey.overflow == "split":
            outcomes |= self._answer_in_parts(text, too_long)
        return {name: outcomes.get(name) or self._refuse(tokens, name) for name in names}

    def _refuse(self, tokens: int, name: str) -> Outcome:
        return Outcome(
            error=f"the document has {tokens:,} tokens, and the context of {self._context:,} has room for "
            f'{self._prompts.spare(name):,}: raise the context, or set overflow to "split"'
        )

    def _ask_one(self, material: str, name: str) -> Outcome:
        return self._calls.ask(self._prompts.messages(material, name), self._survey.questions[name])

    def _ask(self, material: str, names: Sequence[str]) -> dict[str, Outcome]:
        if not names:
            return {}
        try:
            with self._reader.holding(self._prompts.prefix(material)) as reading:
                outcomes = list(self._pool.map(partial(self._ask_one, material), names))
        except ROW_ERRORS as error:
            return dict.fromkeys(names, Outcome(error=str(error)))
        for at, outcome in enumerate(outcomes):  # the first to have used the reading pays for it
            if outcome.cost.usage.cached_tokens + reading.usage.cached_tokens >= 0:
                outcomes[at] = replace(outcome, cost=outcome.cost + reading)
                break
        return dict(zip(names, outcomes, strict=True))

    def _answer_in_parts(self, text: str, names: Sequence[str]) -> dict[str, Outcome]:
        spans = list(
            split(text, self._prompts.part_size(), lambda each: self._prompts.count(_prompts.part(each)))
        )
        found: dict[str, list[Outcome]] = {name: [] for name in names}
        for start, end in spans:
            going = [name for name, so_far in found.items() if not so_far or so_far[-1].error is None]
            for name, outcome in self._ask(_prompts.part(text[start:end]), going).items():
                found[name].append(outcome)

        def conclude(name: str) -> Outcome:
            outcomes = found[name]
            if (last := outcomes[-1]).error is None:
                merged = self._merge(name, outcomes)
            else:
                error = f"part {len(outcomes)} of {len(spans)}: {last.error}"
                merged = replace(last, error=error, cost=total_cost(outcomes))
            used = zip(spans, outcomes, strict=False)
            return replace(merged, parts=[Part(start=a, end=b, answer=each.answer) for (a, b), each in used])

        with ThreadPoolExecutor(min(len(names), _MOST_MERGES), "strata-merge") as pool:
            return dict(zip(names, pool.map(conclude, names), strict=True))

    def _merge(self, name: str, outcomes: Sequence[Outcome]) -> Outcome:
        """One more call. If the answers are too many for that, each half of them is merged first."""
        if len(outcomes) == 1:
            return outcomes[0]
        material = _prompts.findings([outcome.answer for outcome in outcomes])
        if self._prompts.count(material) <= self._prompts.spare(name):
            merged = self._ask(material, [name])[name]
            error = merged.error and f"merging the parts: {merged.error}"
            return replace(merged, error=error, cost=merged.cost + total_cost(outcomes))
        if len(outcomes) == 2:
            error = "the parts' answers are too long to merge: raise the context, or ask for less"
            return Outcome(error=error, cost=total_cost(outcomes))
        middle = len(outcomes) // 2
        halves = [self._merge(name, half) for half in (outcomes[:middle], outcomes[middle:])]
        if failed := [half for half in halves if half.error]:
            return replace(failed[0], cost=total_cost(halves))
        return self._merge(name, halves)
