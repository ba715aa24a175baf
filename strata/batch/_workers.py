"""Where a job's documents are answered: the interface, and the Model in this process."""

from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

from strata._model import Model
from strata.batch._answering import Answerer
from strata.batch._fingerprints import Identity
from strata.batch._questions import Survey
from strata.batch._rows import Outcome
from strata.batch._showing import Content, answer


class Workers(Protocol):
    identity: Identity
    capacity: int  # documents at once

    def submit(self, content: Content, questions: Mapping[str, str]) -> Future[dict[str, Outcome]]: ...

    def close(self) -> None:
        """Abandons whatever is unfinished."""


class LocalWorkers:
    def __init__(self, model: Model, survey: Survey, concurrency: int) -> None:
        self.identity = Identity.of(model)
        self.capacity = concurrency
        self._model = model
        self._answerer = Answerer(model, survey)
        self._pool = ThreadPoolExecutor(concurrency, "strata-document")

    def submit(self, content: Content, questions: Mapping[str, str]) -> Future[dict[str, Outcome]]:
        return self._pool.submit(answer, self._model, self._answerer, content, questions)

    def close(self) -> None:
        self._answerer.stop()
        self._pool.shutdown(cancel_futures=True)
        self._answerer.close()
