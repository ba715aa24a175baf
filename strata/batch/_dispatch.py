"""The loop of a job: documents go to the workers, and their rows to the journal."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass

from strata.batch._corpus import Item
from strata.batch._documents import Unreadable
from strata.batch._fingerprints import Fingerprints, of_unreadable
from strata.batch._journal import Journal
from strata.batch._progress import Tally
from strata.batch._questions import Survey
from strata.batch._rows import Outcome, Row
from strata.batch._workers import Workers


@dataclass(frozen=True, slots=True)
class _Ticket:
    """What the rows of one document need besides their answers."""

    id: str
    ranks: Mapping[str, int]
    fingerprints: Mapping[str, tuple[str, str]]


class Dispatcher:
    """It runs on the caller's thread, and so do the documents' iterator and `on_row`."""

    def __init__(
        self,
        survey: Survey,
        workers: Workers,
        journal: Journal,
        tally: Tally,
        on_row: Callable[[Row], object] | None,
    ) -> None:
        self._names = list(survey.questions)
        self._fingerprints = Fingerprints(workers.identity, survey)
        self._workers = workers
        self._journal = journal
        self._tally = tally
        self._on_row = on_row
        self._running: dict[Future[dict[str, Outcome]], _Ticket] = {}

    def run(self, items: Iterable[Item]) -> None:
        for number, item in enumerate(items):
            self._start(item, {name: number * len(self._names) + at for at, name in enumerate(self._names)})
            self._collect(self._workers.capacity)  # one more is queued, so that no worker waits for a file
        self._collect(0)

    def _start(self, item: Item, ranks: Mapping[str, int]) -> None:
        if isinstance(item, Unreadable):
            stamp = of_unreadable(item.origin)
            ticket = _Ticket(item.id, ranks, dict.fromkeys(ranks, (stamp, stamp)))
            return self._finish(ticket, dict.fromkeys(ranks, Outcome(error=item.error)))
        ticket = _Ticket(item.id, ranks, self._fingerprints.of(item.text))
        names = [
            name
            for name in ranks
            if not self._journal.keep(item.id, name, ticket.fingerprints[name], ranks[name])
        ]
        if names:
            self._running[self._workers.submit(item.text, names)] = ticket
        else:
            self._tally.add([], len(ranks))

    def _collect(self, leave: int) -> None:
        """Finish all that is done, and wait until at most `leave` documents are not."""
        while True:
            for future in [future for future in self._running if future.done()]:
                self._finish(self._running.pop(future), future.result())
            if len(self._running) <= leave:
                return
            wait(self._running, 1, FIRST_COMPLETED)
            self._tally.tick()

    def _finish(self, ticket: _Ticket, outcomes: Mapping[str, Outcome]) -> None:
        rows = [
            outcome.row(ticket.id, name, ticket.fingerprints[name][outcome.parts is not None])
            for name, outcome in outcomes.items()
        ]
        self._journal.append([(ticket.ranks[row["question"]], row) for row in rows])
        self._tally.add(rows, len(self._names) - len(rows))
        if self._on_row:
            for row in rows:
                self._on_row(row)
