"""OpenAI-shaped messages, checked and copied into plain JSON data."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from strata._text.tokenizer import check_text

Message = dict[str, Any]

# A closed set, because templates build markers from roles: `'<|' + role + '|>'`.
_ROLES = ("system", "developer", "user", "assistant", "tool")
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_DEEPEST = 64


def normalize_messages(messages: Sequence[Any]) -> list[Message]:
    """A copy that shares nothing with `messages`. Content is one string, and no field is None."""
    if isinstance(messages, str | bytes) or not isinstance(messages, Sequence):
        raise TypeError(f"messages should be a list of dicts, not {type(messages).__name__}")
    return [_normalize(message, f"messages[{index}]") for index, message in enumerate(messages)]


def template_messages(messages: Sequence[Any]) -> list[Message]:
    """Normalized, then changed where templates expect something other than what OpenAI's clients send."""
    adapted = normalize_messages(messages)
    for index, message in enumerate(adapted):
        if message["role"] == "developer":
            message["role"] = "system"
        if fields := [field for field in _REASONING_FIELDS if field in message]:
            message["reasoning_content"] = message[fields[0]]
            message.setdefault("thinking", message[fields[0]])
        for number, call in enumerate(message.get("tool_calls", ())):
            where = f"messages[{index}].tool_calls[{number}].function.arguments"
            call["function"]["arguments"] = _parse_arguments(call["function"].get("arguments"), where)
    return adapted


def plain(value: Any, where: str, depth: int = 0) -> Any:
    """A deep copy made of exact JSON types. `where` names the value in errors."""
    if depth > _DEEPEST:
        raise ValueError(f"{where} is nested more than {_DEEPEST} deep")
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        check_text(value, where)
        return str.__str__(value)  # `str` would give an enum member's name
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float):
        if not math.isfinite(value):
            raise ValueError(f"{where} is {value}, which JSON cannot hold")
        return float(value)
    if isinstance(value, list | tuple):
        return [plain(item, f"{where}[{index}]", depth + 1) for index, item in enumerate(value)]
    if isinstance(value, Mapping):
        for key in value:
            check_text(key, f"a key of {where}")
        return {str.__str__(key): plain(item, f"{where}.{key}", depth + 1) for key, item in value.items()}
    if hasattr(value, "model_dump"):  # pydantic, as in the OpenAI client's replies
        return plain(value.model_dump(), where, depth + 1)
    raise TypeError(f"{where} should be JSON data, not {type(value).__name__}")


def _normalize(original: Any, where: str) -> Message:
    fields = plain(original, where)
    if not isinstance(fields, dict):
        raise TypeError(f"{where} should be a dict, not {type(original).__name__}")
    message = {key: value for key, value in fields.items() if value is not None}
    if message.get("role") not in _ROLES:
        raise ValueError(f"{where}.role should be one of {', '.join(_ROLES)}, not {message.get('role')!r}")
    if "content" not in message and message["role"] not in ("assistant", "tool"):
        raise ValueError(f"{where} has no content")
    message["content"] = _join_parts(message.get("content", ""), f"{where}.content")
    if message.get("tool_calls") == []:  # templates test for the key
        del message["tool_calls"]
    _check_calls(message.get("tool_calls", []), f"{where}.tool_calls")
    return message


def _join_parts(content: Any, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise TypeError(f"{where} should be a str or a list of text parts, not {type(content).__name__}")
    for index, part in enumerate(content):
        match part:
            case {"type": "text", "text": str()}:
                pass
            case {"type": kind} if kind != "text":
                raise ValueError(f"{where}[{index}] has type {kind!r}, and strata reads only text")
            case _:
                raise TypeError(f"{where}[{index}] should be like {{'type': 'text', 'text': '...'}}")
    return "".join(part["text"] for part in content)


def _check_calls(calls: Any, where: str) -> None:
    if not isinstance(calls, list):
        raise TypeError(f"{where} should be a list, not {type(calls).__name__}")
    for index, call in enumerate(calls):
        match call:
            case {"function": {"name": str(), **rest}} if isinstance(
                rest.get("arguments"), str | dict | None
            ):
                pass
            case _:
                raise TypeError(
                    f"{where}[{index}] should be like {{'function': {{'name': '...', 'arguments': '{{}}'}}}}"
                )


def _parse_arguments(arguments: str | dict[str, Any] | None, where: str) -> Any:
    if not isinstance(arguments, str):
        return arguments or {}
    try:
        parsed = json.loads(arguments.strip() or "{}")
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{where} is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise ValueError(f"{where} should be a JSON object, not {type(parsed).__name__}")
    return plain(parsed, where)
