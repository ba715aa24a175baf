"""One tool call of `Session.run`: whether it may be made, making it, and what the model is told."""

import dataclasses
import inspect
import json
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

from strata._chat import Tool
from strata._chat.rounds import fault_of, result_message
from strata._conversation.history import History
from strata._events import Message, ToolCall
from strata._runtime import logger

# From a call and what its tool raised, to what the model is told.
ToolErrorHandler: TypeAlias = Callable[[ToolCall, Exception], str]


def describe_error(call: ToolCall, error: Exception) -> str:
    return f"Error: {type(error).__name__}: {error}"


class _InvalidCallError(Exception):
    """The model's mistake, which it is told about, as opposed to the tool's."""


@dataclasses.dataclass
class Invocation:
    """Its outcome joins the history the moment it is known, so that no retry repeats the call."""

    history: History
    entry: Message  # of a message's `tool_calls`
    tool: Tool | None
    on_error: ToolErrorHandler
    _arguments: dict[str, Any] = dataclasses.field(default_factory=dict)
    _awaitable: Awaitable[Any] | None = None  # from a function that only wraps an async one

    @property
    def is_async(self) -> bool:
        """It may become true in `run`, and then `run_async` finishes the call."""
        return self._awaitable is not None or (self.tool is not None and self.tool.is_async)

    @property
    def _name(self) -> str:
        return str(self.entry["function"]["name"])

    def run(self) -> None:
        with self._reporting():
            result = self._bind()()
            if inspect.isawaitable(result):
                self._awaitable = result
            else:
                self._record(result)

    async def run_async(self) -> None:
        with self._reporting():
            awaitable = self._bind()() if self._awaitable is None else self._awaitable
            self._record(await awaitable)

    def _bind(self) -> Callable[[], Any]:
        if fault := fault_of(self.entry):
            raise _InvalidCallError(fault)
        if self.tool is None:
            raise _InvalidCallError(f"there is no tool named {self._name!r}")
        self._arguments = _read_arguments(self.entry["function"].get("arguments"), self.tool)
        try:
            return self.tool.bind(self._arguments)
        except ValueError as error:
            raise _InvalidCallError(error) from error

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except _InvalidCallError as error:
            logger.info("a call to %r is not made: %s", self._name, error)
            self._record(f"Error: the call was not made: {error}")
        except Exception as error:
            logger.warning("the tool %s raised an exception", self._name, exc_info=error)
            raw = json.dumps(self._arguments, ensure_ascii=False)
            call = ToolCall(self.entry.get("id", ""), self._name, self._arguments, raw)
            self._record(self.on_error(call, error))

    def _record(self, result: Any) -> None:
        if not isinstance(result, str):
            result = json.dumps(result, ensure_ascii=False, default=_jsonable, skipkeys=True)
        content = result.encode(errors="replace").decode()
        self.history.messages = [*self.history.messages, result_message(self.entry, content)]


def _read_arguments(given: Any, tool: Tool) -> dict[str, Any]:
    """Histories come from anywhere. Arguments that were lost on the way must not turn into the defaults."""
    if given is None or given == "":
        if tool.schema.get("properties"):
            raise _InvalidCallError("its arguments are missing")
        return {}
    try:
        arguments = json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError) as error:
        raise _InvalidCallError(f"its arguments are not JSON: {error}") from error
    if not isinstance(arguments, dict):
        raise _InvalidCallError("its arguments are not a JSON object")
    return arguments


def _jsonable(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    return str(value)
