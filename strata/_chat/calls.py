"""From a call as the model wrote it to a `ToolCall` whose values follow the tool's schema."""

import json
import secrets
from collections.abc import Mapping
from typing import Any

from strata._chat.syntaxes import Call
from strata._chat.tools import Tool
from strata._chat.validation import JsonSchema, branches, mismatch
from strata._events import ToolCall
from strata._text.messages import plain

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as some templates print them


def understand(call: Call, tools: Mapping[str, Tool], quotes_strings: bool) -> ToolCall:
    arguments, error = call.arguments, call.error
    if call.name in tools:
        root = tools[call.name].schema
        form = next(branches(root, root), {})
        properties, others = form.get("properties", {}), form.get("additionalProperties")
        arguments = {
            key: _typed(value, properties.get(key, others), root, quotes_strings)
            for key, value in arguments.items()
        }
        error = error or mismatch(arguments, root, root)
    else:
        error = error or f"there is no tool named {call.name!r}: the tools are {', '.join(tools)}"
    return ToolCall(f"call_{secrets.token_hex(12)}", call.name, arguments, call.raw, error)


def _typed(value: Any, schema: Any, root: JsonSchema, quotes_strings: bool) -> Any:
    """The likeliest reading of a value that fits its schema, or else the value as it was written."""
    readings = [value]
    if type(value) is int:
        readings.append(str(value))
    elif isinstance(value, str):
        try:
            decoded = plain(json.loads(_PYTHON_WORDS.get(value.strip(), value)), "the value")
        except (ValueError, RecursionError):
            return value
        readings.insert(1 if quotes_strings or isinstance(decoded, str) else 0, decoded)
    return next((reading for reading in readings if not mismatch(reading, schema, root)), value)
