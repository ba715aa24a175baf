"""The model's probabilities for a fixed set of answers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from strata._chat import as_tools
from strata._chat.dialect import Phase
from strata._conversation.history import History, Input, as_messages
from strata._runtime import deadline_for
from strata._scheduling import Job


class Choice:
    """Run `jobs` in order, so that the first reads the prompt for all, and then take `probabilities`."""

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
        runtime = history.runtime
        merged = history.merged({**options, "think": False})
        if deadline is None:
            deadline = deadline_for(merged.get("timeout"))
        tools = as_tools(merged.get("tools") or ())
        messages = history.messages + as_messages(question)
        prompt = runtime.render(messages, tools, merged, must_fit=True, deadline=deadline)
        thoughts = runtime.dialect.thoughts
        if thoughts and runtime.dialect.phase_after(prompt) is Phase.THOUGHT:
            prompt += thoughts.closing(runtime.tokenizer)

        spelled = {answer: runtime.tokenizer.encode(answer, special=False) for answer in answers}
        self._tokens = {}
        for answer, ids in spelled.items():
            # An answer that begins another would be credited with that one's probability too, unless it ends.
            begins_another = any(other[: len(ids)] == ids != other for other in spelled.values())
            self._tokens[answer] = [*ids, runtime.tokenizer.eos_id] if begins_another else ids
        self._jobs: dict[tuple[int, ...], Job] = {}  # answers of one token all share a job
        for ids in self._tokens.values():
            whole = runtime.check_ids(prompt + ids[:-1])
            logits = np.empty((len(ids), runtime.engine.vocabulary), np.float32)
            marks = [*runtime.marks(whole[: len(prompt)]), len(prompt) - 1]
            self._jobs.setdefault(
                tuple(ids[:-1]), Job(prompt=whole, logits=logits, marks=marks, deadline=deadline)
            )
        self.jobs = list(self._jobs.values())

    def probabilities(self) -> dict[str, float]:
        scores = []
        for ids in self._tokens.values():
            logits = np.asarray(self._jobs[tuple(ids[:-1])].logits, np.float64)
            logprobs = logits[range(len(ids)), ids] - np.logaddexp.reduce(logits, axis=1)
            scores.append(logprobs.sum())
        shares = np.exp(scores - np.logaddexp.reduce(scores))
        return dict(zip(self._tokens, shares.tolist(), strict=True))
