"""Run large mixture-of-experts language models inside your own process."""

import importlib as _importlib
import logging as _logging
from types import ModuleType as _ModuleType

from strata import backends, quant
from strata._conversation.session import AsyncSession, Session
from strata._conversation.stream import Stream
from strata._errors import (
    BackendError,
    BusyError,
    ClosedError,
    ContextOverflowError,
    ModelFileError,
    OutOfMemoryError,
    SchemaError,
    SessionFileError,
    StrataError,
    TemplateError,
)
from strata._events import Done, Event, Logprob, Progress, Reasoning, Reply, Text, Timings, ToolCall, Usage
from strata._model import Model
from strata._scheduling import Stats

__all__ = [
    "AsyncSession",
    "BackendError",
    "BusyError",
    "ClosedError",
    "ContextOverflowError",
    "Done",
    "Event",
    "Logprob",
    "Model",
    "ModelFileError",
    "OutOfMemoryError",
    "Progress",
    "Reasoning",
    "Reply",
    "SchemaError",
    "Session",
    "SessionFileError",
    "Stats",
    "StrataError",
    "Stream",
    "TemplateError",
    "Text",
    "Timings",
    "ToolCall",
    "Usage",
    "backends",
    "quant",
]

_logging.getLogger("strata").addHandler(_logging.NullHandler())


def __getattr__(name: str) -> _ModuleType:
    """These have dependencies of their own, and are imported on first use."""
    if name in ("openai", "testing"):
        return _importlib.import_module(f"strata.{name}")
    raise AttributeError(f"module 'strata' has no attribute {name!r}")
