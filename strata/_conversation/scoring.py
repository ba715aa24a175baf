"""How likely the model finds each token of a given text."""

from typing import Any

import numpy as np

from strata._conversation.options import MOST_LOGPROBS
from strata._errors import ContextOverflowError
from strata._events import Logprob
from strata._runtime import Runtime
from strata._scheduling import Job
from strata._scheduling.scores import Scores
from strata._support.arguments import check_number


class Scoring:
    """Run `job`, and then take `logprobs`."""

    def __init__(self, runtime: Runtime, prompt: Any, continuation: Any, top: int, deadline: float) -> None:
        top = check_number("top", top, int, 0, MOST_LOGPROBS)
        tokenizer = runtime.tokenizer
        if isinstance(prompt, str):
            prompt = tokenizer.encode_prompt(prompt, limit=runtime.context, deadline=deadline)
        if isinstance(continuation, str):
            continuation = tokenizer.encode_prompt(
                continuation, limit=runtime.context, deadline=deadline, follows=True
            )
        start = runtime.check_ids(prompt)
        is_empty = np.shape(continuation) == (0,)
        targets = start[:0] if is_empty else runtime.check_ids(continuation)
        if len(start) + len(targets) > runtime.context:
            raise ContextOverflowError(len(start) + len(targets), runtime.context)
        self._scores = Scores(targets, top)
        # The last token is scored, and never read.
        tokens = np.concatenate([start, targets[:-1]])
        self.job = Job(prompt=tokens, scores=self._scores, marks=[len(start) - 1], deadline=deadline)

    def logprobs(self) -> list[Logprob]:
        scores = self._scores
        rows = zip(
            scores.targets.tolist(),
            scores.logprobs.tolist(),
            scores.top_ids.tolist(),
            scores.top_logprobs.tolist(),
            strict=True,
        )
        return [
            Logprob(token, logprob, dict(zip(ids, values, strict=True)))
            for token, logprob, ids, values in rows
        ]
