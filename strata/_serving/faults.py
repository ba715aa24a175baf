"""How a faulty call travels to a client and back, so that the client cannot run it.

Where arguments are text, they are not JSON. Where any value would pass for arguments, the call is to a tool
that does not exist. Where some have been streamed already, what follows breaks them.
"""

import json
from typing import Any

from strata._chat.rounds import fault_of
from strata._serving.fields import Json

INVALID_TOOL = "invalid_tool_call"
# Ends the streamed part of a faulty call. All that follows it is on one line.
BREAK = "]\n"


def disguised(name: str, arguments: str) -> Json:
    """The arguments for `INVALID_TOOL`."""
    return {"name": name, "arguments": arguments}


def with_faults_restored(messages: list[Any]) -> list[Any]:
    """Each faulty call as `Model` spells it. `Model` checks the messages, so they may be anything here."""
    reasons: dict[str, str] = {}
    restored = []
    for message in messages:
        match message:
            case {"role": "assistant", "tool_calls": list(calls)}:
                reasons = {}
                message = message | {"tool_calls": [_restore(call, reasons) for call in calls]}
            case {"role": "tool", "tool_call_id": str(call_id)} if call_id in reasons:
                # The client could only say that it has no such tool.
                message = message | {"content": f"Error: {reasons[call_id]}"}
        restored.append(message)
    return restored


def _restore(call: Any, reasons: dict[str, str]) -> Any:
    match call:
        case {"function": {"name": str(name), "arguments": str(arguments)}}:
            is_disguised = name == INVALID_TOOL
        case _:
            return call
    function = _undisguised(arguments) if is_disguised else {"arguments": arguments.rpartition(BREAK)[2]}
    restored = call | {"function": call["function"] | function}
    reason = fault_of({"function": restored["function"]})
    if reason is None:
        return call
    if is_disguised:
        reasons[str(call.get("id"))] = reason
    return restored


def _undisguised(text: str) -> Json:
    try:
        fields = json.loads(text)
    except ValueError:
        return {}
    match fields:
        case {"name": str(name), "arguments": str(arguments)}:
            return {"name": name, "arguments": arguments}
    return {}
