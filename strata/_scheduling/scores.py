"""Logits, reduced to a few numbers a row as each step gives them. A long text has gigabytes of them."""

import numpy as np
from numpy.typing import NDArray

from strata._binding.engine import Tokens


class Scores:
    """Row `i` has the log-probability of `targets[i]`, and the `top` likeliest tokens, the best first."""

    def __init__(self, targets: Tokens, top: int) -> None:
        self.targets = targets
        self.logprobs = np.empty(len(targets), np.float64)
        self.top_ids = np.empty((len(targets), top), np.int32)
        self.top_logprobs = np.empty((len(targets), top), np.float64)

    def take(self, first: int, logits: NDArray[np.float32]) -> None:
        """The rows from `first` on. They go one at a time, so that each stays in the processor's cache."""
        top = self.top_ids.shape[1]
        for index, row in enumerate(logits, first):
            highest = row.max()
            log_total = float(highest) + np.log(np.exp(row - highest).sum(dtype=np.float64))
            self.logprobs[index] = float(row[self.targets[index]]) - log_total
            if top:
                ids = np.argpartition(row, -top)[-top:]
                ids = ids[np.lexsort([ids, -row[ids]])]
                self.top_ids[index] = ids
                self.top_logprobs[index] = row[ids].astype(np.float64) - log_total
