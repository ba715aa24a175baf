"""The input items of /v1/responses, as chat messages."""

from strata._serving.content import Piece, joined, picture
from strata._serving.fields import Fields, Json
from strata._serving.openai.tools import ToolReader, qualified
from strata._serving.toolbox import text_as_arguments

_TEXT_PARTS = ("input_text", "output_text", "reasoning_text", "summary_text", "text")


def read_messages(instructions: str | None, items: list[Fields], tools: ToolReader) -> list[Json]:
    messages: list[Json] = [{"role": "system", "content": [instructions]}] if instructions else []
    for item in items:
        match item.optional("type", str) or "message":
            case "message":
                _add_message(messages, item.required("role", str), _content(item, "content"))
            case "reasoning":
                if thought := _text(item, "content") or _text(item, "summary"):
                    _append(_assistant_turn(messages), "reasoning_content", [thought])
            case "additional_tools":  # templates have one place for tools
                tools.read_flat(item)
            case "function_call":
                _add_call(messages, item, item.raw("arguments"))
            case "custom_tool_call":
                _add_call(messages, item, text_as_arguments(item.required("input", str)))
            case "function_call_output" | "custom_tool_call_output":
                call_id = item.required("call_id", str)
                messages.append(
                    {"role": "tool", "tool_call_id": call_id, "content": _content(item, "output")}
                )
            case kind:
                raise item.wrong("type", f"is {kind!r}, which is not supported")
    for message in messages:
        for key in message.keys() & {"content", "reasoning_content"}:
            message[key] = joined(message[key], "\n\n")
    return messages


def forget_earlier_thoughts(messages: list[Json]) -> None:
    """Those before the user last spoke."""
    last = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=0)
    for message in messages[:last]:
        message.pop("reasoning_content", None)


def _add_call(messages: list[Json], item: Fields, arguments: object) -> None:
    name = qualified(item.optional("namespace", str), item.required("name", str))
    function = {"name": name, "arguments": arguments}
    call = {"id": item.required("call_id", str), "type": "function", "function": function}
    _assistant_turn(messages).setdefault("tool_calls", []).append(call)


def _add_message(messages: list[Json], role: str, pieces: list[Piece]) -> None:
    if role == "assistant":
        _append(_assistant_turn(messages), "content", pieces)
    elif role not in ("system", "developer"):
        messages.append({"role": role, "content": pieces})
    elif len(messages) == 1 and messages[0]["role"] == "system":
        _append(messages[0], "content", pieces)
    else:  # many templates take one system message, and only at the start
        messages.append({"role": "user" if messages else "system", "content": pieces})


def _assistant_turn(messages: list[Json]) -> Json:
    """A turn's reasoning, text and calls are separate items, and one message."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant"})
    return messages[-1]


def _append(message: Json, key: str, pieces: list[Piece]) -> None:
    """Texts are lists until all is read."""
    message.setdefault(key, []).extend(pieces)


def _content(item: Fields, name: str) -> list[Piece]:
    if isinstance(item.given.get(name), str):
        return [item.required(name, str)]
    pieces: list[Piece] = [""]
    for part in item.children(name):
        if part.given.get("type") == "input_image":
            pieces += [picture(part, "image_url", part.required("image_url", str)), ""]
        else:
            pieces[-1] = f"{pieces[-1]}{_text_of(part)}"
    return pieces


def _text_of(part: Fields) -> str:
    if (kind := part.optional("type", str)) not in _TEXT_PARTS:
        raise part.wrong("type", f"is {kind!r}, and strata reads only text and pictures")
    return part.required("text", str)


def _text(item: Fields, name: str) -> str:
    if isinstance(item.given.get(name), str):
        return item.required(name, str)
    return "".join(map(_text_of, item.children(name)))
