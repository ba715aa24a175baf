"""`SpeculativeDecoder`: where a request's drafts come from, and how they have fared."""

import operator
import threading
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Literal, Protocol, TypeAlias, get_args, runtime_checkable

from strata._binding.native import lib
from strata._runtime import Runtime
from strata._support.arguments import check_number

DrafterName: TypeAlias = Literal["auto", "mtp", "lookup"]
MOST_DRAFTS: int = lib.STRATA_WINDOW_ROWS - 1


@runtime_checkable
class Drafter(Protocol):
    """A source of drafts. It runs on the Model's worker thread, and so cannot call that Model."""

    def propose(self, tokens: Sequence[int], limit: int, /) -> Sequence[int]:
        """Up to `limit` ids that may follow `tokens`, which are the prompt and the reply so far."""


@runtime_checkable
class OpenModel(Protocol):
    """A `strata.Model`, as far as drafting needs one."""

    _runtime: Runtime


@dataclass(frozen=True, slots=True)
class DraftStats:
    """`windows` counts verification batches, which are the steps after a prompt.

    Each yields the drafts that it accepts, and one more token.
    """

    windows: int = 0
    drafted: int = 0
    accepted: int = 0
    tokens: int = 0

    @property
    def tokens_per_window(self) -> float:
        return self.tokens / self.windows if self.windows else 0.0


class SpeculativeDecoder:
    """The `decoder` option of a call or a Session. Any number of them may share one, on any thread.

    Args:
        drafter: "mtp" (the model's own head), "lookup" (what followed the same tokens earlier), "auto" (both,
            as far as they exist and pay), a smaller Model with the same vocabulary, or a `Drafter`.
        drafts: how many each verification batch checks, from 1 to 7. None: as many as pay, which may be none.
    """

    def __init__(
        self, drafter: DrafterName | OpenModel | Drafter = "auto", *, drafts: int | None = None
    ) -> None:
        if isinstance(drafter, str):
            if drafter not in get_args(DrafterName):
                raise ValueError(f'a drafter\'s name must be "auto", "mtp" or "lookup", not {drafter!r}')
        elif not isinstance(drafter, OpenModel | Drafter):
            raise TypeError(f"drafter must be a name, a Model or a Drafter, not {type(drafter).__name__}")
        self._drafter = drafter
        self._drafts: int | None = (
            None if drafts is None else check_number("drafts", drafts, int, 1, MOST_DRAFTS)
        )
        self._stats = DraftStats()
        self._lock = threading.Lock()

    def __repr__(self) -> str:
        return f"SpeculativeDecoder({self._drafter!r}, drafts={self._drafts})"

    @property
    def stats(self) -> DraftStats:
        """Totals over the replies that have finished."""
        return self._stats

    def _record(self, reply: DraftStats) -> None:
        with self._lock:
            self._stats = DraftStats(*map(operator.add, astuple(self._stats), astuple(reply)))
