"""The loop of a job: documents go to the workers, and their rows to the journal."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait

from strata.batch._corpus import Item
from strata.batch._ledger import Ledger, Ticket
from strata.batch._progress import Tally
from strata.batch._questions import Survey
from strata.batch._rows import Outcome, Row
from strata.batch._showing import Content
from strata.batch._workers import Workers


class Dispatcher:
    """It runs on the caller's thread, and so do the documents' iterator and `on_row`."""

    def __init__(
        self,
        survey: Survey,
        workers: Workers,
        ledger: Ledger,
        tally: Tally,
        on_row: Callable[[Row], object] | None,
    ) -> None:
        self._question_count = len(survey.questions)
        self._workers = workers
        self._ledger = ledger
        self._tally = tally
        self._on_row = on_row
        self._running: dict[Future[dict[str, Outcome]], dict[str, Ticket]] = {}

    def run(self, items: Iterable[Item]) -> None:
        for item in items:
            self._start(item)
            self._collect(self._workers.capacity)  # one more is queued, so that no worker waits for a file
        self._collect(0)

    def _start(self, item: Item) -> None:
        tickets = self._ledger.admit(item)
        if item.record.error or not tickets:
            self._finish(tickets, dict.fromkeys(tickets, Outcome(error=item.record.error)))
        else:
            questions = {name: ticket.label["question_text"] for name, ticket in tickets.items()}
            content = Content(item.record.text, item.record.pictures)
            self._running[self._workers.submit(content, questions)] = tickets

    def _collect(self, leave: int) -> None:
        """Finish all that is done, and wait until at most `leave` documents are not."""
        while True:
            for future in [future for future in self._running if future.done()]:
                self._finish(self._running.pop(future), future.result())
            if len(self._running) <= leave:
                return
            wait(self._running, 1, FIRST_COMPLETED)
            self._tally.tick()

    def _finish(self, tickets: Mapping[str, Ticket], outcomes: Mapping[str, Outcome]) -> None:
        rows = self._ledger.record(tickets, outcomes)
        self._tally.add(rows, self._question_count - len(rows))
        if self._on_row:
            for row in rows:
                self._on_row(row)
