"""`Cluster`: what takes a Model's place when a job runs on Ray."""

import inspect
import os
from collections.abc import Mapping
from typing import Any

from strata._model import Model
from strata._support.arguments import check_number

_MOST_WORKERS = 4096  # beyond any cluster, so a larger number is a mistake


class Cluster:
    """A model to open once in each of `workers` Ray actors. It holds nothing until a job runs.

    Args:
        source: as for `Model`. A path must be valid on every node.
        workers: None: one for each node.
        address: of a running cluster. It is not used if this process has called `ray.init`.
        actor_options: Ray's, such as `{"num_gpus": 1}`.
        patience: the seconds for which a job goes on waiting while it has no worker.
        model_arguments: `Model`'s. By default the workers of a node share its CPUs equally as `threads`.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        *,
        workers: int | None = None,
        address: str = "auto",
        actor_options: Mapping[str, Any] | None = None,
        patience: float = 3600,
        **model_arguments: Any,
    ) -> None:
        inspect.signature(Model).bind(source, **model_arguments)
        self._source = os.path.abspath(source) if os.path.exists(source) else os.fspath(source)
        self._workers: int | None = (
            None if workers is None else check_number("workers", workers, int, 1, _MOST_WORKERS)
        )
        self._address = address
        self._actor_options = dict(actor_options or {})
        self._patience: float = check_number("patience", patience, float, 0, float("inf"))
        self._model_arguments = model_arguments
