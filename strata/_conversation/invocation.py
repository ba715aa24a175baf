"""One tool call of a run: whether it may be made, making it, and what the model is told."""

import dataclasses
import inspect
import json
import math
import time
from collections.abc import Callable
from typing import Any, TypeAlias

from strata._chat import CheckedTool
from strata._chat.rounds import fault_of
from strata._conversation.execution import Execution
from strata._events import Message, ToolCall, ToolResult
from strata._runtime import deadline_for, logger
from strata._support.wakeup import Wakeup

# From a call and what its tool raised, to what the model is told.
ToolErrorHandler: TypeAlias = Callable[[ToolCall, Exception], str]

_MAY_HAVE_ACTED = "It may or may not have had its effect."


def describe_error(call: ToolCall, error: Exception) -> str:
    return f"Error: {type(error).__name__}: {error}"


class Invocation:
    """It has a `result` from the start if the call is faulty."""

    def __init__(
        self,
        entry: Message,
        call: ToolCall,
        tool: CheckedTool | None,
        on_error: ToolErrorHandler,
        changed: Wakeup,
    ) -> None:
        self.entry = entry  # of a message's `tool_calls`
        self.call = call
        self.result: ToolResult | None = None
        self.deadline = math.inf
        self._timeout: float | None = None
        self._on_error = on_error
        self._was_seen = False
        try:
            function = _bind(entry, tool)
        except ValueError as error:
            self.refuse(str(error))
        except Exception as error:  # from a type's own validator
            self._fail(error)
        else:
            self.execution = Execution(function, tool is not None and tool.is_async, changed)

    def refuse(self, reason: str) -> None:
        logger.info("a call to %r is not made: %s", self.call.name, reason)
        self._conclude(f"Error: the call was not made: {reason}")

    def start(self, timeout: float | None, *, on_loop: bool, inline: bool) -> None:
        self._timeout = timeout
        self.deadline = deadline_for(timeout)
        self.execution.start(on_loop=on_loop, inline=inline)

    def advance(self) -> None:
        """Sets `result` once there is one."""
        if self.execution.advance():
            self._take_outcome()
        elif time.perf_counter() >= self.deadline:
            self.execution.cancel()
            logger.warning("the tool %s did not finish within its timeout", self.call.name)
            self._conclude(f"Error: the tool gave no result in {self._timeout:g} seconds. {_MAY_HAVE_ACTED}")

    def abandon(self) -> None:
        """The run is over. Unless the tool was stopped, its call gets a result, so no retry repeats it."""
        execution = self.execution
        execution.cancel()
        if self._was_seen or execution.was_cancelled:
            return
        if not execution.has_ended or isinstance(execution.error, Exception):
            self._conclude(f"Error: the call was interrupted. {_MAY_HAVE_ACTED}")
        elif execution.error is None and (execution.is_async or not inspect.isawaitable(execution.value)):
            self._take_outcome()

    def _take_outcome(self) -> None:
        self._was_seen = True
        error = self.execution.error
        if error is None:
            try:
                self._conclude(_as_text(self.execution.value), is_error=False)
            except Exception as unfit:
                self._fail(unfit)
        elif isinstance(error, Exception):
            self._fail(error)
        else:
            raise error

    def _fail(self, error: Exception) -> None:
        logger.warning("the tool %s raised an exception", self.call.name, exc_info=error)
        self._conclude(_as_text(self._on_error(self.call, error)))

    def _conclude(self, content: str, is_error: bool = True) -> None:
        self.result = ToolResult(self.call, content.encode(errors="replace").decode(), is_error)


def _bind(entry: Message, tool: CheckedTool | None) -> Callable[[], Any]:
    """A `ValueError` is the model's mistake, which it is told about."""
    if fault := fault_of(entry):
        raise ValueError(fault)
    if tool is None:
        raise ValueError(f"there is no tool named {entry['function']['name']!r}")
    return tool.bind(_read_arguments(entry["function"].get("arguments"), tool))


def _read_arguments(given: Any, tool: CheckedTool) -> dict[str, Any]:
    """Histories come from anywhere. Arguments that were lost on the way must not turn into the defaults."""
    if given is None or given == "":
        if tool.schema.get("properties"):
            raise ValueError("its arguments are missing")
        return {}
    try:
        arguments = json.loads(given if isinstance(given, str) else json.dumps(given))  # the tool's own copy
    except (ValueError, RecursionError) as error:
        raise ValueError(f"its arguments are not JSON: {error}") from error
    if not isinstance(arguments, dict):
        raise ValueError("its arguments are not a JSON object")
    return arguments


def _as_text(result: Any) -> str:
    if isinstance(result, str):
        return result
    return json.dumps(result, ensure_ascii=False, default=_jsonable, skipkeys=True)


def _jsonable(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    return str(value)
