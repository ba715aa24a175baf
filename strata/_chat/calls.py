"""From a call as the model wrote it to a `ToolCall` whose values follow the tool's schema."""

import secrets
from collections.abc import Mapping
from typing import Any

from strata._chat.schema_tree import JsonSchema
from strata._chat.syntaxes import Call
from strata._chat.syntaxes.json_calls import DECODER
from strata._chat.tools import CheckedTool
from strata._events import ToolCall
from strata._text.messages import plain

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as some templates print them


def understand(call: Call, tools: Mapping[str, CheckedTool], quotes_strings: bool) -> ToolCall:
    arguments = call.arguments
    error: str | None = f"there is no tool named {call.name!r}: the tools are {', '.join(tools)}"
    if call.name in tools:
        arguments, error = _typed_arguments(arguments, tools[call.name], quotes_strings)
    return ToolCall(new_call_id(), call.name, arguments, call.raw, call.error or error)


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


def typed_value(key: str, written: Any, tool: CheckedTool, quotes_strings: bool) -> Any:
    """One argument of a tool that has one form."""
    return _best(_readings(written, quotes_strings), key, tool.forms[0], tool)


def _best(readings: list[Any], key: str, form: JsonSchema, tool: CheckedTool) -> Any:
    return tool.validator.best_of(readings, part_for(key, form)) if len(readings) > 1 else readings[0]


def _typed_arguments(
    written: dict[str, Any], tool: CheckedTool, quotes_strings: bool
) -> tuple[dict[str, Any], str | None]:
    """The first reading that fits the tool's schema, or else the first reading and its fault."""
    if quotes_strings and not tool.validator.mismatch(written):
        return written, None
    readings = {key: _readings(value, quotes_strings) for key, value in written.items()}
    failures = []
    for form in tool.forms:
        arguments = {key: _best(values, key, form, tool) for key, values in readings.items()}
        error = tool.validator.mismatch(arguments)
        if error is None:
            return arguments, None
        failures.append((arguments, error))
    return failures[0] if failures else (written, tool.validator.mismatch(written))


def part_for(key: str, form: JsonSchema) -> JsonSchema:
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
