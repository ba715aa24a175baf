"""The loop of `Session.run`, written once for sync and async callers."""

import math
import time
from collections.abc import Generator, Mapping
from typing import Any, TypeAlias

from strata._chat import as_tools
from strata._chat.rounds import pending_calls
from strata._conversation.history import History, Input, as_messages
from strata._conversation.invocation import Invocation, ToolErrorHandler, describe_error
from strata._conversation.stream import Stream
from strata._events import Message
from strata._runtime import deadline_for
from strata._support.arguments import check_number

# The caller finishes each stream, or makes each invocation, before asking for the next. The last is a stream.
Steps: TypeAlias = Generator[Stream | Invocation, None, None]


def run_steps(
    history: History,
    given: Input,
    max_steps: int,
    on_tool_error: ToolErrorHandler | None,
    options: Mapping[str, Any],
) -> Steps:
    max_steps = check_number("max_steps", max_steps, int, 1, math.inf)
    if on_tool_error is not None and not callable(on_tool_error):
        raise TypeError(f"on_tool_error must be a function, not {on_tool_error!r}")
    with history.exclusive():
        merged = history.merged(options)
        deadline = deadline_for(merged.get("timeout"))
        tools = {tool.name: tool for tool in as_tools(merged.get("tools") or ())}
        if idle := [name for name, tool in tools.items() if tool.function is None]:
            raise ValueError(f"run cannot call {', '.join(idle)}: give each tool as a function, not a schema")
        new = _not_yet_added(history.messages, as_messages(given))
        for _ in range(max_steps):
            if calls := pending_calls(history.messages + new):
                history.messages = history.messages + new
                new = []
            for call in calls:
                tool = tools.get(call["function"]["name"])
                yield Invocation(history, call, tool, on_tool_error or describe_error)
            # A forced call is forced once, across retries too, or the model could never answer.
            follows_results = [message["role"] for message in (new or history.messages)[-1:]] == ["tool"]
            if follows_results and merged.get("tool_choice") != "none":
                merged["tool_choice"] = None
            remaining = max(0, deadline - time.monotonic())
            stream = history.stream(new, {**merged, "timeout": remaining}, exclusive=False)
            yield stream
            if stream.reply.finish_reason != "tool_calls":
                return
            new = []


def _not_yet_added(messages: list[Message], new: list[Message]) -> list[Message]:
    """A run that was interrupted among its tool rounds is repeated with the messages that began it."""
    start = len(messages)
    while start and _is_of_a_round(messages[start - 1]):
        start -= 1
    if start == len(messages):
        return new
    if any(message["role"] != "tool" for message in new):
        opening = len(new)
        while opening and _is_of_a_round(new[opening - 1]):
            opening -= 1
        first = max(0, start - opening)
        return [] if messages[first : first + len(new)] == new else new
    awaited = [call.get("id") for call in pending_calls(messages)]
    return [
        result for result in new if result.get("tool_call_id") in awaited or result not in messages[start:]
    ]


def _is_of_a_round(message: Message) -> bool:
    return message["role"] == "tool" or "tool_calls" in message
