"""Workers on Ray. Documents go out as text and answers come back, so only the driver touches files."""

import dataclasses
import queue
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError
from ray.util import register_serializer

from strata._errors import BackendError, ClosedError, ModelFileError
from strata._model import Model
from strata._runtime import logger
from strata.batch._answering import Answerer
from strata.batch._cluster import Cluster
from strata.batch._fingerprints import Identity
from strata.batch._questions import Survey
from strata.batch._rows import Outcome
from strata.batch._showing import Content, answer

_ATTEMPTS = 3  # a document that keeps killing its worker must not stop the job
_POLL_SECONDS = 0.2  # short enough that the job and its progress bar seem to respond at once


class Worker:
    """The actor. It opens its Model at the first call, and so again after Ray has restarted it."""

    def __init__(self, source: str, arguments: dict[str, Any], survey: Survey) -> None:
        self._source = source
        self._arguments = arguments
        self._survey = survey
        self._lock = threading.Lock()
        self._opened: tuple[Identity, Model, Answerer] | None = None

    def _open(self) -> tuple[Identity, Model, Answerer]:
        with self._lock:
            if self._opened is None:
                model = Model(self._source, **self._arguments)
                self._opened = Identity.of(model), model, Answerer(model, self._survey)
            return self._opened

    def identify(self) -> Identity:
        return self._open()[0]

    def answer(self, content: Content, questions: Mapping[str, str]) -> dict[str, Outcome]:
        return answer(*self._open()[1:], content, questions)


@dataclass(slots=True)
class _Task:
    content: Content
    questions: Mapping[str, str]
    result: Future[dict[str, Outcome]] = field(default_factory=Future)
    attempts: int = 0


class RayWorkers:
    """Each actor has `concurrency` threads here, which take documents from one queue while it is alive."""

    def __init__(self, cluster: Cluster, survey: Survey, concurrency: int) -> None:
        self._patience = cluster._patience
        self._tasks: queue.SimpleQueue[_Task] = queue.SimpleQueue()
        self._closed = threading.Event()
        self._lock = threading.Lock()
        self._first: Future[Identity] = Future()
        self._unfinished: set[Future[Any]] = {self._first}
        self._failure: BaseException | None = None
        self._last_alive = time.perf_counter()
        with ExitStack() as stack:
            if not ray.is_initialized():
                ray.init(cluster._address, log_to_driver=False)
                stack.callback(ray.shutdown)
            _keep_dataclasses_whole()
            actors = _start_actors(cluster, survey, concurrency, stack)
            for actor in actors * concurrency:
                thread = threading.Thread(target=self._serve, args=(actor,), name="strata-ray", daemon=True)
                thread.start()
                stack.callback(thread.join)
            stack.callback(self._closed.set)
            self.identity = self._first.result()
            self.capacity = len(actors) * concurrency
            self._cleanup = stack.pop_all()

    def close(self) -> None:
        self._cleanup.close()

    def submit(self, content: Content, questions: Mapping[str, str]) -> Future[dict[str, Outcome]]:
        task = _Task(content, questions)
        with self._lock:
            if self._failure:
                raise self._failure
            self._unfinished.add(task.result)
        self._tasks.put(task)
        return task.result

    def _settle(self, future: Future[Any], value: object) -> None:
        with self._lock:
            if future in self._unfinished:
                self._unfinished.remove(future)
                future.set_result(value)

    def _fail(self, error: BaseException) -> None:
        with self._lock:
            self._failure = self._failure or error
            while self._unfinished:
                self._unfinished.pop().set_exception(self._failure)

    def _serve(self, actor: Any) -> None:
        try:
            while not self._closed.is_set():
                try:
                    self._greet(actor)
                    self._feed(actor)
                except RayTaskError as error:
                    raise error.cause from None
                except RayError:  # the worker is gone, and Ray is bringing it back
                    self._closed.wait(_POLL_SECONDS)
                    self._check_patience()
        except BaseException as error:
            self._fail(error)

    def _check_patience(self) -> None:
        if time.perf_counter() - self._last_alive > self._patience + 2 * _POLL_SECONDS:
            raise BackendError(
                f"no Ray worker has been ready for {self._patience:g} seconds: "
                "see whether the cluster has the resources that they ask for"
            )

    def _wait(self, reference: Any, *, alive: bool) -> Any:
        while not self._closed.is_set():
            if alive:
                self._last_alive = time.perf_counter()
            else:
                self._check_patience()
            try:
                return ray.get(reference, timeout=_POLL_SECONDS)
            except GetTimeoutError:
                continue
        raise ClosedError("the job was stopped")

    def _greet(self, actor: Any) -> None:
        identity = self._wait(actor.identify.remote(), alive=False)
        self._settle(self._first, identity)
        if identity.digest != self._first.result().digest:
            raise ModelFileError("the Ray workers have opened different models under one name")

    def _feed(self, actor: Any) -> None:
        while not self._closed.is_set():
            self._last_alive = time.perf_counter()
            try:
                task = self._tasks.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                continue
            if task.attempts:
                self._confirm_alive(actor, task)
            try:
                self._settle(
                    task.result, self._wait(actor.answer.remote(task.content, task.questions), alive=True)
                )
            except RayError as error:
                if not isinstance(error, RayTaskError):
                    self._retry(task, error)
                raise

    def _confirm_alive(self, actor: Any, task: _Task) -> None:
        """A dead worker's idle threads do not know it yet, and each would cost the document an attempt."""
        try:
            self._greet(actor)
        except RayError:
            self._tasks.put(task)
            raise

    def _retry(self, task: _Task, error: Exception) -> None:
        task.attempts += 1
        logger.warning("a Ray worker was lost with a document in hand: %s", type(error).__name__)
        if task.attempts < _ATTEMPTS:
            self._tasks.put(task)
        else:
            outcome = Outcome(error=f"{_ATTEMPTS} workers were lost while they had this document")
            self._settle(task.result, dict.fromkeys(task.questions, outcome))


def _keep_dataclasses_whole() -> None:
    """A schema that a script defines is sent by value, and a copy of `MISSING` would pass for a default."""
    register_serializer(type(dataclasses.MISSING), serializer=str, deserializer=lambda _: dataclasses.MISSING)


def _start_actors(cluster: Cluster, survey: Survey, concurrency: int, stack: ExitStack) -> list[Any]:
    nodes: Any = ray.nodes()  # type: ignore[no-untyped-call]
    cpus = [count for node in nodes if node["Alive"] and (count := node["Resources"].get("CPU"))] or [1]
    workers = cluster._workers or len(cpus)
    share = cluster._actor_options.get("num_cpus") or min(cpus) // -(-workers // len(cpus))
    threads = cluster._model_arguments.get("threads") or max(1, int(share))
    options = {"num_cpus": threads, "scheduling_strategy": "SPREAD", "max_restarts": -1}
    kind: Any = ray.remote(Worker)
    kind = kind.options(**options | cluster._actor_options | {"max_concurrency": concurrency})
    actors = []
    for _ in range(workers):
        actors.append(kind.remote(cluster._source, cluster._model_arguments | {"threads": threads}, survey))
        stack.callback(ray.kill, actors[-1])
    return actors
