"""From a call as the model wrote it to a `ToolCall` whose values follow the tool's schema."""

import secrets
from collections.abc import Mapping
from itertools import islice
from typing import Any

from strata._chat.schema_tree import MOST_BRANCHES, JsonSchema, branches
from strata._chat.syntaxes import Call
from strata._chat.syntaxes.json_calls import DECODER
from strata._chat.tools import Tool
from strata._events import ToolCall
from strata._text.messages import plain

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as some templates print them


def understand(call: Call, tools: Mapping[str, Tool], quotes_strings: bool) -> ToolCall:
    arguments = call.arguments
    error: str | None = f"there is no tool named {call.name!r}: the tools are {', '.join(tools)}"
    if call.name in tools:
        arguments, error = _typed_arguments(arguments, tools[call.name], quotes_strings)
    return ToolCall(f"call_{secrets.token_hex(12)}", call.name, arguments, call.raw, call.error or error)


def _typed_arguments(
    written: dict[str, Any], tool: Tool, quotes_strings: bool
) -> tuple[dict[str, Any], str | None]:
    """The first reading that fits the tool's schema, or else the first reading and its fault."""
    if quotes_strings and not tool.validator.mismatch(written):
        return written, None
    readings = {key: _readings(value, quotes_strings) for key, value in written.items()}
    failures = []
    for form in islice(branches(tool.schema, tool.schema), MOST_BRANCHES):
        arguments = {
            key: tool.validator.best_of(values, _part_for(key, form)) if len(values) > 1 else values[0]
            for key, values in readings.items()
        }
        error = tool.validator.mismatch(arguments)
        if error is None:
            return arguments, None
        failures.append((arguments, error))
    return failures[0] if failures else (written, tool.validator.mismatch(written))


def _part_for(key: str, form: JsonSchema) -> JsonSchema:
    """What a key's value must fit. Which of `patternProperties` applies is left to the check of the whole."""
    if key in form.get("properties", {}):
        return {"allOf": [form["properties"][key]]}
    patterned = list(form.get("patternProperties", {}).values())
    others = form.get("additionalProperties", not patterned)
    return {"anyOf": [*patterned, others]} if patterned else {"allOf": [others]}


def _readings(value: Any, quotes_strings: bool) -> list[Any]:
    """What a value may have been meant as, the likeliest first."""
    if type(value) is int:
        return [value, str(value)]
    if not isinstance(value, str):
        return [value]
    try:
        decoded = plain(DECODER.decode(_PYTHON_WORDS.get(value.strip(), value)), "the value")
    except (ValueError, RecursionError):
        return [value]
    return [value, decoded] if quotes_strings or isinstance(decoded, str) else [decoded, value]
