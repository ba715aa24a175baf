"""Tool calls and their results in a list of messages.

A round is one message's calls, and the results after it. The messages are normalized, and are never changed.
"""

import json
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from strata._events import Message, ToolCall

NO_RESULT = "Error: no result was given for this call."
# No JSON parser accepts the prefix. An array follows it, so one that skips ahead finds no object either.
_INVALID = "Invalid call: "


def call_entry(call: ToolCall) -> Message:
    """An entry of a message's `tool_calls`."""
    function = {"name": call.name, "arguments": arguments_text(call)}
    entry: Message = {"id": call.id, "type": "function", "function": function}
    if call.error:
        entry["error"] = call.error
    return entry


def call_of(entry: Message) -> ToolCall:
    """The reverse of `call_entry`, as far as an entry from anywhere allows."""
    given = entry["function"].get("arguments")
    raw = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
    arguments = None
    with suppress(ValueError, RecursionError):
        arguments = json.loads(raw)
    arguments = arguments if isinstance(arguments, dict) else {}
    return ToolCall(str(entry.get("id", "")), entry["function"]["name"], arguments, raw, fault_of(entry))


def arguments_text(call: ToolCall) -> str:
    """JSON only if the call is sound. The fault goes in this field since every client keeps and parses it."""
    if call.error:
        return _INVALID + json.dumps([call.error, call.raw, call.arguments], ensure_ascii=False)
    return json.dumps(call.arguments, ensure_ascii=False)


def fault_of(entry: Message) -> str | None:
    """Why a call in a message must not be run, if it says so."""
    if error := entry.get("error"):
        return str(error)
    invalid = _read_invalid(entry)
    return invalid.error if invalid else None


class _Invalid(NamedTuple):
    error: str
    arguments: dict[str, Any]


def _read_invalid(entry: Message) -> _Invalid | None:
    text = entry["function"].get("arguments")
    if not (isinstance(text, str) and text.startswith(_INVALID)):
        return None
    try:
        fields = json.loads(text.removeprefix(_INVALID))
    except (ValueError, RecursionError):
        return None
    match fields:
        case [str(error), str(), dict(arguments)]:
            return _Invalid(error, arguments)
    return None


def with_faults_unwrapped(message: Message) -> Message:
    """For a template: the model should see the arguments that it wrote, not strata's wrapping of them."""
    if "tool_calls" not in message:
        return message
    entries = []
    for entry in message["tool_calls"]:
        if invalid := _read_invalid(entry):
            arguments = json.dumps(invalid.arguments)
            entry = entry | {"function": entry["function"] | {"arguments": arguments}}
        entries.append(entry)
    return message | {"tool_calls": entries}


def result_message(entry: Message, content: str) -> Message:
    return {"role": "tool", "tool_call_id": entry.get("id", ""), "content": content}


class Round(NamedTuple):
    """Any message, the tool messages that follow it, and for each of its calls the one that answers it."""

    position: int
    message: Message
    results: list[Message]
    answers: list[Message | None]

    @property
    def unanswered(self) -> list[Message]:
        calls = self.message.get("tool_calls", ())
        return [call for call, answer in zip(calls, self.answers, strict=True) if answer is None]


def rounds(messages: Sequence[Message]) -> Iterator[Round]:
    starts = [index for index, message in enumerate(messages) if index == 0 or message["role"] != "tool"]
    for start, end in zip(starts, [*starts[1:], len(messages)], strict=False):
        results = list(messages[start + 1 : end])
        answers = _pair(messages[start].get("tool_calls", ()), results)
        yield Round(start, messages[start], results, answers)


def _pair(calls: Sequence[Message], results: Sequence[Message]) -> list[Message | None]:
    """By id. Ids may be missing or repeated, and then order decides, as it does for the model."""
    places: defaultdict[str, deque[int]] = defaultdict(deque)
    for index, call in enumerate(calls):
        if call.get("id"):
            places[str(call["id"])].append(index)
    answers: list[Message | None] = [None] * len(calls)
    unnamed = []
    for result in results:
        named = places.get(str(result.get("tool_call_id")))
        if named is None:
            unnamed.append(result)
        elif named:
            answers[named.popleft()] = result
    free = [index for index, answer in enumerate(answers) if answer is None]
    for index, result in zip(free, unnamed, strict=False):
        answers[index] = result
    return answers


def pending_calls(messages: Sequence[Message]) -> list[Message]:
    """The calls of the last round that have no result."""
    last = deque(rounds(messages), maxlen=1)
    return last[0].unanswered if last else []


def with_every_call_answered(messages: Sequence[Message]) -> list[Message]:
    """Each call gets a result, if only `NO_RESULT`, in the calls' order: most templates show no ids."""
    last_answered = {
        str(message["tool_call_id"]): index
        for index, message in enumerate(messages)
        if message.get("tool_call_id")
    }
    complete = []
    for each in rounds(messages):
        ordered = []
        added = []
        for call, answer in zip(each.message.get("tool_calls", ()), each.answers, strict=True):
            comes_later = last_answered.get(str(call.get("id")), 0) > each.position + len(each.results)
            if answer is not None:
                ordered.append(answer)
            elif not comes_later:
                added.append(result_message(call, NO_RESULT))
                ordered.append(added[-1])
        has_strays = len(ordered) - len(added) < len(each.results)  # whose place cannot be known
        complete.append(each.message)
        complete += [*each.results, *added] if has_strays else ordered
    return complete


def last_results(messages: Sequence[Message]) -> Sequence[Message]:
    """The results at the end, which no reply has read yet."""
    start = len(messages)
    while start and messages[start - 1]["role"] == "tool":
        start -= 1
    return messages[start:]


def with_last_round_reopened(messages: Sequence[Message]) -> list[Message]:
    """Takes back the `NO_RESULT`s that the last round was given."""
    results = last_results(messages)
    start = len(messages) - len(results)
    return [*messages[:start], *(result for result in results if result["content"] != NO_RESULT)]
