"""One request, as the worker and the caller share it."""

import sys
import time
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from strata._binding.engine import Sequence, Tokens
from strata._binding.sampler import Sampler
from strata._scheduling.prefixes import Pin
from strata._scheduling.scores import Scores
from strata._scheduling.sights import Sight
from strata._support.wakeup import Wakeup


@dataclass(eq=False, kw_only=True)
class Job:
    """Read `prompt`; then fill `logits` or `scores` for its last rows, generate with `sampler`, or stop."""

    prompt: Tokens
    sampler: Sampler | None = None
    logits: NDArray[np.float32] | None = None
    scores: Scores | None = None
    sights: list[Sight] = field(default_factory=list)  # for the negative ids in `prompt`
    marks: list[int] = field(default_factory=list)  # lengths to which a later prompt is likely to return
    pin: Pin | None = None
    deadline: float = float("inf")

    # The worker writes these, and then notifies `changed`.
    cached: int = 0
    read: int = 0
    error: BaseException | None = None
    finished: bool = False
    changed: Wakeup = field(default_factory=Wakeup)
    submitted_at: float = field(default_factory=time.perf_counter)
    started_at: float | None = None
    first_token_at: float | None = None
    finished_at: float | None = None

    # These are the worker's own.
    cancelled: bool = False
    sequence: Sequence | None = None
    unread: Tokens = field(init=False)  # the rest of the prompt; after an eviction, of the reply too
    snapshots: list[Sequence] = field(default_factory=list)
    leader: "Job | None" = None  # a job that was running first, and begins with the same `shared` tokens
    shared: int = 0
    follows: bool = False  # whether it lets the leader read those tokens for it
    most_rows: int = sys.maxsize  # of a step; lowered if memory runs short
    suspect: bool = False  # it was part of a step that failed, and takes the next one alone

    def __post_init__(self) -> None:
        self.unread = self.prompt

    def release(self) -> None:
        """Let go of all state."""
        self.sequence = self.pin = self.leader = None
        self.snapshots = []
        for sight in self.sights:
            sight.release()

    @property
    def is_over(self) -> bool:
        if self.cancelled:
            return True
        return self.sampler.ended if self.sampler else self.sequence is not None and not len(self.unread)

    @property
    def paused(self) -> bool:
        """Whether it waits for its reader."""
        return self.sampler is not None and not self.sampler.ready

    @property
    def held(self) -> int:
        """How many tokens have state."""
        return 0 if self.sequence is None else len(self.sequence)

    @property
    def outputs(self) -> int:
        """How many of the prompt's last rows it needs the logits of."""
        if self.scores:
            return len(self.scores.targets)
        return len(self.logits) if self.logits is not None else int(self.sampler is not None)

    def reusable(self, prompt_only: bool) -> Tokens:
        """`unread` without the last rows, which must be computed since no cache holds logits."""
        tokens = self.unread[: len(self.unread) - self.outputs]
        return tokens[: len(self.prompt)] if prompt_only else tokens

    @property
    def behind_leader(self) -> bool:
        """Whether it waits for tokens that its leader is still reading."""
        leader = self.leader
        return (
            self.follows and leader is not None and leader.sequence is not None and leader.held < self.shared
        )
