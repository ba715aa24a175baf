"""The loop of `Session.run`, written once for sync and async callers."""

import dataclasses
import json
import time
from collections.abc import Callable, Generator, Mapping
from typing import Any, TypeAlias

from strata._chat import Tool, as_tools
from strata._conversation.history import History, Input, as_messages
from strata._conversation.stream import Stream
from strata._events import Message
from strata._runtime import deadline_for, logger
from strata._support.arguments import check_number


@dataclasses.dataclass
class Invocation:
    """A tool call to make. Its outcome is committed the moment it is known, so no retry repeats it."""

    history: History
    id: str
    function: Callable[[], Any]
    is_async: bool

    def record(self, content: str) -> None:
        self.history.messages = [
            *self.history.messages,
            {"role": "tool", "tool_call_id": self.id, "content": content},
        ]

    def succeed(self, result: Any) -> None:
        text = (
            result
            if isinstance(result, str)
            else json.dumps(result, ensure_ascii=False, default=_jsonable, skipkeys=True)
        )
        self.record(text.encode(errors="replace").decode())

    def fail(self, error: Exception) -> None:
        logger.info("a tool raised, and the model is told so", exc_info=error)
        self.succeed(f"Error: {type(error).__name__}: {error}")

    def run(self) -> None:
        try:
            self.succeed(self.function())
        except Exception as error:
            self.fail(error)

    async def run_async(self) -> None:
        try:
            self.succeed(await self.function())
        except Exception as error:
            self.fail(error)


def _jsonable(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    return (
        dataclasses.asdict(value)
        if dataclasses.is_dataclass(value) and not isinstance(value, type)
        else str(value)
    )


# The caller finishes each stream, or makes each invocation, before asking for the next. The last is a stream.
Steps: TypeAlias = Generator[Stream | Invocation, None, None]


def run_steps(history: History, given: Input, max_steps: int, options: Mapping[str, Any]) -> Steps:
    max_steps = check_number("max_steps", max_steps, int, 1, float("inf"))
    with history.exclusive():
        merged = history.merged(options)
        deadline = deadline_for(merged.get("timeout"))
        tools = {tool.name: tool for tool in as_tools(merged.get("tools") or ())}
        if idle := [name for name, tool in tools.items() if tool.function is None]:
            raise ValueError(f"run cannot call {', '.join(idle)}: give each tool as a function, not a schema")
        new = as_messages(given)
        if _resumes(history.messages, new):
            new = []
        for _ in range(max_steps):
            for call in [] if new else _unanswered(history.messages):
                yield _invocation(history, call, tools)
            # A forced call is forced once, across retries too, or the model could never answer.
            if not new and history.messages and history.messages[-1]["role"] == "tool":
                merged["tool_choice"] = "none" if merged.get("tool_choice") == "none" else None
            remaining = max(0, deadline - time.monotonic())
            stream = history.stream(new, {**merged, "timeout": remaining}, exclusive=False)
            yield stream
            if stream.reply.finish_reason != "tool_calls":
                return
            new = []


def _resumes(messages: list[Message], new: list[Message]) -> bool:
    """Whether `new` began a run that was interrupted among its tool rounds."""
    start = len(messages)
    while start and (messages[start - 1]["role"] == "tool" or "tool_calls" in messages[start - 1]):
        start -= 1
    return start < len(messages) and messages[max(0, start - len(new)) : start] == new


def _unanswered(messages: list[Message]) -> list[Message]:
    answered = []
    for message in reversed(messages):
        if message["role"] != "tool":
            return [call for call in message.get("tool_calls", ()) if call.get("id") not in answered]
        answered.append(message.get("tool_call_id"))
    return []


def _invocation(history: History, call: Message, tools: Mapping[str, Tool]) -> Invocation:
    name, arguments = call["function"]["name"], call["function"].get("arguments") or {}
    error = history.call_errors.get(call.get("id", ""))

    def invoke() -> Any:
        if error or name not in tools:
            raise ValueError(error or f"there is no tool named {name!r}")
        return tools[name].bind(json.loads(arguments) if isinstance(arguments, str) else arguments)()

    return Invocation(history, call.get("id", ""), invoke, name in tools and tools[name].is_async)
