"""The model's probabilities for a fixed set of answers.

The model is shown the options and asked for one, and each is credited with the probability that the reply
begins with it. That alone would favour short options, since a model seldom repeats a long one word for word.
So the probability of all other replies is shared out by a second question. Its reply is begun in JSON,
where a model copies options well, and only the first tokens of each option count.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from strata._chat import as_tools
from strata._conversation.history import History, Input, as_messages
from strata._events import Message
from strata._runtime import deadline_for
from strata._scheduling import Job, shared_length

Ids = tuple[int, ...]

OPENING = '{"answer": "'
_SETTLED = 0.95  # once the options as spelled have this much probability, the rest could change little
_NEGLIGIBLE = 1e-4  # a spelling whose first token is less likely is not followed to its end
_LEAST = 1e-30  # in place of zero, so that every probability has a logarithm
_DIGITS = 20  # numbers are padded to this width, so that they sort by value


def instructions(options: Sequence[str]) -> list[str]:
    """What may be added to the question: first to ask for the option itself, then for it in JSON."""
    shown = list(_as_shown(options).values())
    if any(re.search(r"[,\n]", option) for option in shown):
        by_name = "Answer with exactly one of:\n" + "\n".join(shown)
    else:
        by_name = "Answer with exactly one of: " + ", ".join(shown)
    if len(shown) == 1 or all(len(option) == 1 and option.isascii() for option in shown):
        return [by_name]  # none is longer than another
    schema = {"type": "object", "properties": {"answer": {"enum": shown}}}
    return [by_name, f"Answer in JSON with this schema: {json.dumps(schema, ensure_ascii=False)}"]


def _as_shown(options: Sequence[str]) -> dict[str, str]:
    """Sorted and in lower case, so that neither the caller's order nor the case bears on the answer."""
    case_matters = len({option.lower() for option in options}) < len(options)
    shown = {option: option if case_matters or len(option) == 1 else option.lower() for option in options}
    by_value = {option: re.sub(r"\d+", lambda n: n[0].zfill(_DIGITS), shown[option]) for option in options}
    return {option: shown[option] for option in sorted(options, key=lambda each: (by_value[each], each))}


def _beginnings(spellings: dict[Ids, int]) -> dict[Ids, int]:
    """Each up to the token that sets it apart, and one more to show that it is not some other word."""
    owners = defaultdict(set)
    for ids, at in spellings.items():
        for length in range(1, len(ids) + 1):
            owners[ids[:length]].add(at)
    beginnings = {}
    for ids, at in spellings.items():
        length = next((n for n in range(1, len(ids)) if len(owners[ids[:n]]) == 1), len(ids))
        beginnings[ids[: length + 1]] = at
    return beginnings


def _with_instruction(messages: list[Message], instruction: str) -> list[Message]:
    if messages and messages[-1]["role"] == "user":
        last = messages[-1]
        content = last["content"]
        added = f"\n{instruction}"
        content = content + added if isinstance(content, str) else [*content, {"type": "text", "text": added}]
        return [*messages[:-1], {**last, "content": content}]
    return [*messages, {"role": "user", "content": instruction}]


class Choice:
    """Run each of `jobs` before taking the next, which depends on it. Then take `probabilities`."""

    def __init__(
        self,
        history: History,
        question: Input,
        answers: Sequence[str],
        options: Mapping[str, Any],
        deadline: float | None = None,
    ) -> None:
        if isinstance(answers, str) or not all(isinstance(answer, str) for answer in answers):
            raise TypeError(f"options must be a list of strings, not {answers!r:.60}")
        if not answers or "" in answers or len(set(answers)) < len(answers):
            raise ValueError("options must be one or more different strings, none of them empty")
        history.check_open()
        self._runtime = history.runtime
        self._options = history.merged({**options, "think": False})
        self._deadline = deadline_for(self._options.get("timeout")) if deadline is None else deadline
        self._answers = list(answers)
        self._shown = _as_shown(answers)
        self._messages = messages = history.messages + as_messages(question)
        self._prompts = [self._render(_with_instruction(messages, each)) for each in instructions(answers)]
        for prompt in self._prompts[1:]:
            prompt += self._encode(OPENING)
        self._shared = min(shared_length(np.array(self._prompts[0]), np.array(p)) for p in self._prompts)
        self._spellings = self._spell(str)
        self._runtime.check_ids(
            max(self._prompts, key=len) + list(max(self._spellings, key=len)[:-1]), rendered=True
        )
        self._shares = np.zeros(len(answers))  # in the order of `_shown`
        self.jobs = self._plan()

    def probabilities(self) -> dict[str, float]:
        shares = np.maximum(self._shares, _LEAST)
        found = dict(zip(self._shown, (shares / shares.sum()).tolist(), strict=True))
        return {answer: found[answer] for answer in self._answers}

    def _render(self, messages: list[Message]) -> list[int]:
        runtime = self._runtime
        tools = as_tools(self._options.get("tools") or ())
        prompt = runtime.render(messages, tools, self._options, must_fit=True, deadline=self._deadline)
        return prompt + runtime.dialect.answer_opening(prompt, runtime.tokenizer)

    def _encode(self, text: str) -> Ids:
        return tuple(self._runtime.tokenizer.encode(text, special=False))

    def _spell(self, spell: Callable[[str], str]) -> dict[Ids, int]:
        """The ways in which the model may write the options, each with its option's place in `_shown`."""
        spellings = {self._encode(spell(shown)): at for at, shown in enumerate(self._shown.values())}
        for at, (given, shown) in enumerate(self._shown.items()):
            for text in (given, shown.capitalize(), shown.title()):
                spellings.setdefault(self._encode(spell(text)), at)
        return spellings

    def _plan(self) -> Iterator[Job]:
        self._shares = yield from self._credit(self._prompts[0], self._spellings)
        rest = 1 - self._shares.sum()
        if rest > 1 - _SETTLED and len(self._prompts) > 1:
            quoted = self._spell(lambda text: json.dumps(text, ensure_ascii=False)[1:-1])
            shares = np.maximum((yield from self._credit(self._prompts[1], _beginnings(quoted))), _LEAST)
            self._shares += rest * shares / shares.sum()

    def _credit(self, prompt: list[int], spellings: dict[Ids, int]) -> Generator[Job, None, Any]:
        """For each option, the probability that the reply begins with one of its spellings."""
        found = yield from self._score(prompt, list(spellings))
        shares = np.zeros(len(self._shown))
        # A spelling that begins another does not get that one's probability too.
        for ids in sorted(found, key=len, reverse=True):
            for length in range(1, len(ids)):
                if ids[:length] in found:
                    found[ids[:length]] = max(0.0, found[ids[:length]] - found[ids])
            shares[spellings[ids]] += found[ids]
        return shares

    def _score(self, prompt: list[int], replies: list[Ids]) -> Generator[Job, None, dict[Ids, float]]:
        """The probability that the model's reply begins with each of `replies`."""
        (first,) = yield from self._logprobs(prompt, ())
        found = {}
        for ids in replies:
            found[ids] = float(np.exp(first[ids[0]]))
            if len(ids) > 1 and found[ids] < _NEGLIGIBLE:
                found[ids] = 0.0
            elif len(ids) > 1:
                logprobs = yield from self._logprobs(prompt, ids[:-1])
                found[ids] = float(np.exp(logprobs[range(len(ids)), ids].sum()))
        return found

    def _logprobs(self, prompt: list[int], start: Ids) -> Generator[Job, None, Any]:
        """A row after the prompt, and one after each token of `start`."""
        runtime = self._runtime
        whole = runtime.check_ids([*prompt, *start], rendered=True)
        logits = np.empty((len(start) + 1, runtime.engine.vocabulary), np.float32)
        marks = sorted({*runtime.marks(whole[: len(prompt)]), self._shared, len(prompt) - 1})
        sights = runtime.sights(whole, self._messages)
        yield Job(prompt=whole, logits=logits, sights=sights, marks=marks, deadline=self._deadline)
        shifted = logits - logits.max(axis=1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
