"""Run large mixture-of-experts language models inside your own process."""

import importlib as _importlib
import logging as _logging
import typing as _typing
from types import ModuleType as _ModuleType

from strata import backends, speculative
from strata._binding.native import get_include
from strata._chat import Tool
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
from strata._events import (
    Done,
    Event,
    Logprob,
    Progress,
    Reasoning,
    Reply,
    Text,
    Timings,
    ToolCall,
    ToolCallDelta,
    ToolResult,
    Usage,
)
from strata._loading.loader import plan
from strata._loading.planning import Plan
from strata._model import Model
from strata._scheduling import Stats
from strata.speculative import Drafter, DraftStats, SpeculativeDecoder

if _typing.TYPE_CHECKING:
    from strata import quant

__all__ = [
    "AsyncSession",
    "BackendError",
    "BusyError",
    "ClosedError",
    "ContextOverflowError",
    "Done",
    "DraftStats",
    "Drafter",
    "Event",
    "Logprob",
    "Model",
    "ModelFileError",
    "OutOfMemoryError",
    "Plan",
    "Progress",
    "Reasoning",
    "Reply",
    "SchemaError",
    "Session",
    "SessionFileError",
    "SpeculativeDecoder",
    "Stats",
    "StrataError",
    "Stream",
    "TemplateError",
    "Text",
    "Timings",
    "Tool",
    "ToolCall",
    "ToolCallDelta",
    "ToolResult",
    "Usage",
    "backends",
    "get_include",
    "plan",
    "quant",
    "speculative",
]

_logging.getLogger("strata").addHandler(_logging.NullHandler())


def __getattr__(name: str) -> _ModuleType:
    """These have dependencies of their own, and are imported on first use."""
    if name in ("anthropic", "batch", "mcp", "openai", "quant", "testing"):
        return _importlib.import_module(f"strata.{name}")
    raise AttributeError(f"module 'strata' has no attribute {name!r}")
