"""One question about one text, put so that the form of the answer does not spoil it."""

import json
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from strata.batch import _prompts
from strata.batch._calls import Calls, chosen
from strata.batch._evidence import Span, choices_named, find_quote
from strata.batch._prompts import Prompts
from strata.batch._questions import Survey
from strata.batch._rows import Outcome, total_cost
from strata.batch._shapes import Shape

_SURE = 0.9  # a choice that is this likely is not worth the time of a draft


class Asker:
    """`name` is a question of the survey, and `text` its wording for this document."""

    def __init__(self, calls: Calls, prompts: Prompts, survey: Survey) -> None:
        self._calls = calls
        self._prompts = prompts
        self._questions = survey.questions
        typed = {
            name: each for name, each in self._questions.items() if each.choices or each.schema is not None
        }
        self._shapes = {name: Shape.of(each) for name, each in typed.items()}
        self._part_shapes = {name: Shape.of(each, optional=True) for name, each in typed.items()}

    def ask(self, material: str, name: str, text: str) -> Outcome:
        if choices := self._questions[name].choices:
            return self._choose(material, text, choices, self._shapes[name])
        if name in self._shapes:
            return self._in_json(material, text, self._shapes[name])
        return self._calls.chat(self._prompts.messages(material, text))

    def ask_part(self, material: str, name: str, text: str) -> Outcome:
        """Whatever the schema or the choices, a part that does not say may answer null."""
        if name in self._part_shapes:
            return self._in_json(material, text, self._part_shapes[name])
        return self._calls.chat(self._prompts.messages(material, text))

    def with_quote(
        self, outcome: Outcome, material: str, text: str, document: str, places: list[Span]
    ) -> Outcome:
        """The quotation must be in one of the `places` of the document."""
        if outcome.answer is None:
            return outcome
        asked = self._calls.chat(self._prompts.messages(material, _prompts.for_quote(text)))
        if asked.error and not asked.cut_off:
            return Outcome(error=f"asking for the quotation: {asked.error}", cost=outcome.cost + asked.cost)
        quotes = (find_quote(document, asked.words, place) for place in places)
        return replace(outcome, quote=next(filter(None, quotes), None), cost=outcome.cost + asked.cost)

    def _choose(self, material: str, text: str, choices: Sequence[str], shape: Shape) -> Outcome:
        """A model that is in doubt first answers in words, and then says which choice that answer is.

        It says so once with the document and once without, and the answer's own words have a vote too. A
        small model errs in each of these, but seldom in the same way, so they are averaged.
        """
        first = self._calls.choose(self._prompts.messages(material, text), choices)
        limit = self._prompts.draft_tokens(shape)
        if not limit or not first.probabilities or first.probabilities[first.answer] >= _SURE:
            return first
        draft = self._calls.chat(self._prompts.messages(material, text), max_tokens=limit)
        if not draft.words:
            return replace(first, cost=first.cost + draft.cost)
        wording = _prompts.for_choice(text, draft.words)
        asked = [first]
        for messages in (self._prompts.messages(material, wording), self._prompts.alone(wording)):
            asked.append(self._calls.choose(messages, choices))
        cost = draft.cost + total_cost(asked)
        if failed := next((each for each in asked if each.error), None):
            return replace(failed, cost=cost)
        odds = [each.probabilities for each in asked if each.probabilities]
        if named := choices_named(choices, draft.words, text):
            odds.append(named)
        return chosen({choice: fmean(each[choice] for each in odds) for choice in choices}, cost)

    def _in_json(self, material: str, text: str, shape: Shape) -> Outcome:
        """A model that must begin with JSON garbles dates and invents amounts, so words come first."""
        draft = Outcome()
        if limit := self._prompts.draft_tokens(shape):
            draft = self._calls.chat(self._prompts.messages(material, text), max_tokens=limit)
            if draft.answer is not None and shape.is_answer(draft.answer):
                return replace(draft, answer=json.loads(draft.answer))
        wording = _prompts.in_json(text, shape, draft.words or None)
        outcome = self._calls.chat(self._prompts.messages(material, wording), schema=shape.schema)
        outcome = replace(outcome, cost=outcome.cost + draft.cost)
        if outcome.error:
            return outcome
        try:
            return replace(outcome, answer=shape.answer_in(outcome.answer), words=draft.words)
        except ValueError:
            return Outcome(
                error=f"a stop string cut the JSON short: {outcome.answer!r:.200}", cost=outcome.cost
            )
