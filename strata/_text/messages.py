"""OpenAI-shaped messages, checked and copied into plain JSON data."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from strata._text.pictures import is_picture, picture_part, read_picture
from strata._text.tokenizer import check_text

Message = dict[str, Any]
# Renders a small chat with these template options. None means that the template refused it.
Probe = Callable[[list[Message], Mapping[str, Any]], str | None]

# A closed set, because templates build markers from roles: `'<|' + role + '|>'`.
_ROLES = ("system", "developer", "user", "assistant", "tool")
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
# No template reads these, so the model would answer something other than what was asked.
_UNREAD_FIELDS = {
    "function_call": "give the call in tool_calls",
    "audio": "strata reads no sound",
    "prefix": "to have a reply continued, pass continue_final_message=True",
    "partial": "to have a reply continued, pass continue_final_message=True",
}
_DEEPEST = 64  # levels of nesting: far more than real data has, and within what the template engine parses
_ARGUMENTS_DEPTH = 4  # of a call's arguments in its message: tool_calls, the call, function, arguments
_WIDEST_INTEGER = 127  # bits, as the template engine has them


def normalize_messages(messages: Sequence[Any]) -> list[Message]:
    """A copy that shares nothing with `messages`, in which no field is None.

    Content is one string; or if it has pictures, a list of text parts and of image_url parts with data URLs.
    """
    if isinstance(messages, str | bytes) or not isinstance(messages, Sequence):
        raise TypeError(f"messages should be a list of dicts, not {type(messages).__name__}")
    # The caller can correct what is new. A fault in the history would fail every later turn, so it is mended.
    replies = [index for index, message in enumerate(messages) if _role(message) in ("assistant", "tool")]
    last_reply = max(replies, default=-1)
    return [
        _normalize(message, f"messages[{index}]", mend=index <= last_reply)
        for index, message in enumerate(messages)
    ]


def template_messages(messages: Sequence[Any]) -> list[Message]:
    """Normalized, then changed where templates expect something other than what OpenAI's clients send."""
    adapted = normalize_messages(messages)
    for message in adapted:
        if message["role"] == "developer":
            message["role"] = "system"
        if fields := [field for field in _REASONING_FIELDS if field in message]:
            message["reasoning_content"] = message[fields[0]]
            message.setdefault("thinking", message[fields[0]])
        for call in message.get("tool_calls", ()):
            for fields_of_call in (call, call["function"]):  # what strata notes of a faulty call
                fields_of_call.pop("error", None)
                fields_of_call.pop("raw", None)
            call["function"]["arguments"] = _parse_arguments(call["function"].get("arguments"))
    return adapted


def plain(value: Any, where: str, depth: int = 0, *, mend: bool = False) -> Any:
    """A deep copy made of exact JSON types. `where` names the value in errors.

    A lone surrogate is an error, or with `mend` becomes U+FFFD.
    """
    if depth > _DEEPEST:
        raise ValueError(f"{where} is nested more than {_DEEPEST} deep")
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return _text(value, where, mend)
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float):
        if not math.isfinite(value):
            raise ValueError(f"{where} is {value}, which JSON cannot hold")
        return float(value)
    if isinstance(value, list | tuple):
        return [plain(item, f"{where}[{index}]", depth + 1, mend=mend) for index, item in enumerate(value)]
    if isinstance(value, Mapping):
        return {
            _text(key, f"a key of {where}", mend): plain(item, f"{where}.{key}", depth + 1, mend=mend)
            for key, item in value.items()
        }
    if hasattr(value, "model_dump"):  # pydantic, as in the OpenAI client's replies
        return plain(value.model_dump(), where, depth + 1, mend=mend)
    raise TypeError(f"{where} should be JSON data, not {type(value).__name__}")


def _text(text: str, where: str, mend: bool) -> str:
    if mend and isinstance(text, str):
        return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    check_text(text, where)
    return str.__str__(text)  # `str` would give an enum member's name


def _role(message: Any) -> Any:
    return message.get("role") if isinstance(message, Mapping) else getattr(message, "role", None)


def _normalize(original: Any, where: str, mend: bool) -> Message:
    fields = plain(_with_pictures_read(original, where), where, mend=mend)
    if not isinstance(fields, dict):
        raise TypeError(f"{where} should be a dict, not {type(original).__name__}")
    message = {key: value for key, value in fields.items() if value is not None}
    if message.get("role") not in _ROLES:
        raise ValueError(f"{where}.role should be one of {', '.join(_ROLES)}, not {message.get('role')!r}")
    if "content" not in message and message["role"] not in ("assistant", "tool"):
        raise ValueError(f"{where} has no content")
    if message["role"] == "assistant" and (unread := [key for key in _UNREAD_FIELDS if message.get(key)]):
        raise ValueError(f"{where}.{unread[0]} is not supported: {_UNREAD_FIELDS[unread[0]]}")
    message["content"] = _join_parts(message.get("content", ""), f"{where}.content")
    if isinstance(message["content"], list) and message["role"] not in ("user", "tool"):
        raise ValueError(f"{where} has a picture, which only a user's message or a tool's result can hold")
    if message.get("tool_calls") == []:  # templates test for the key
        del message["tool_calls"]
    _check_calls(message.get("tool_calls", []), f"{where}.tool_calls")
    return message


def _with_pictures_read(message: Any, where: str) -> Any:
    content = message.get("content") if isinstance(message, Mapping) else None
    if not isinstance(content, list | tuple) or not any(map(is_picture, content)):
        return message
    parts = [
        picture_part(read_picture(part, f"{where}.content[{index}]")) if is_picture(part) else part
        for index, part in enumerate(content)
    ]
    return {**message, "content": parts}


def _join_parts(content: Any, where: str) -> str | list[dict[str, Any]]:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise TypeError(f"{where} should be a str or a list of parts, not {type(content).__name__}")
    for index, part in enumerate(content):
        match part:
            case {"type": "text", "text": str()}:
                pass
            case {"type": "image_url"}:  # checked again, since a pydantic object's part shows only now
                content[index] = picture_part(read_picture(part, f"{where}[{index}]"))
            case {"type": kind} if kind != "text":
                raise ValueError(
                    f"{where}[{index}] has type {kind!r}, and strata reads only text and pictures"
                )
            case _:
                raise TypeError(f"{where}[{index}] should be like {{'type': 'text', 'text': '...'}}")
    if any(map(is_picture, content)):
        return [part if is_picture(part) else {"type": "text", "text": part["text"]} for part in content]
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


def _parse_arguments(arguments: str | dict[str, Any] | None) -> dict[str, Any]:
    """Templates need an object. Text that is none is shown as it stands, so the model sees its mistake."""
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    try:
        parsed = json.loads(text.strip() or "null", strict=False, parse_int=_integer)
        parsed = plain(parsed, "the arguments", _ARGUMENTS_DEPTH, mend=True)
    except (ValueError, RecursionError):
        parsed = text
    if parsed is None:
        return {}
    return parsed if isinstance(parsed, dict) else {"invalid_arguments": text}


def _integer(digits: str) -> int | str:
    number = int(digits)
    return number if number.bit_length() <= _WIDEST_INTEGER else digits
