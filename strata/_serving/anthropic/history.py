"""`system` and `messages`, as chat messages."""

import json

from strata._serving.anthropic.signatures import hidden_thought
from strata._serving.anthropic.tools import ToolReader
from strata._serving.content import Piece, joined, picture
from strata._serving.fields import Fields, Json
from strata._text import EFFORTS

# Claude Code's first system block. It is for Anthropic's accounts, and changes, which would defeat the cache.
_BILLING = "x-anthropic-billing-header:"
_PICTURE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")


class History:
    """`effort` is that of the last system message that sets one."""

    def __init__(self, fields: Fields, tools: ToolReader) -> None:
        self.messages: list[Json] = []
        self.effort: str | None = None
        self._tools = tools
        self._instruct([_without_billing(_text(block)) for block in _blocks(fields, "system")])
        given = fields.children("messages")
        if not given:
            raise fields.wrong("messages", "should hold one or more objects")
        users = [index for index, message in enumerate(given) if message.given.get("role") == "user"]
        for index, message in enumerate(given):
            match message.required("role", str):
                case "user":
                    self._read_user(message)
                case "assistant":
                    self._read_assistant(message)
                case "system":
                    self._read_system(message, is_past=bool(users) and index < users[-1])
                case _:
                    raise message.wrong("role", "should be user, assistant or system")
            message.refuse_rest(harmless=["cache_control"])
        for turn in self.messages:
            for key in turn.keys() & {"content", "reasoning_content"}:
                turn[key] = joined(turn[key], "" if turn["role"] == "assistant" else "\n\n")
        if self.messages[-1:] == [{"role": "assistant", "content": ""}]:  # an empty prefill
            self.messages.pop()

    def _turn(self, role: str) -> Json:
        """Messages of one role that follow each other are one turn. Its texts are lists until all is read."""
        if not self.messages or self.messages[-1]["role"] != role:
            self.messages.append({"role": role, "content": []})
        return self.messages[-1]

    def _instruct(self, texts: list[str]) -> None:
        if any(texts):
            self._turn("system")["content"] += texts

    def _read_user(self, message: Fields) -> None:
        if "content" not in message.given:
            raise message.wrong("content", "is required")
        blocks = _blocks(message, "content")
        results = [block for block in blocks if block.given.get("type") == "tool_result"]
        self.messages += map(_tool_result, results)
        pieces = [_piece(block) for block in blocks if block.given.get("type") != "tool_result"]
        if pieces or not results:
            self._turn("user")["content"] += pieces

    def _read_assistant(self, message: Fields) -> None:
        turn = self._turn("assistant")
        for block in _blocks(message, "content"):
            match block.given.get("type"):
                case "thinking":
                    if thought := _thought(block):
                        turn.setdefault("reasoning_content", []).append(thought)
                case "redacted_thinking":  # only Anthropic can read it
                    pass
                case "tool_use":
                    arguments = json.dumps(block.required("input", dict), ensure_ascii=False)
                    function = {"name": block.required("name", str), "arguments": arguments}
                    call = {"id": block.required("id", str), "type": "function", "function": function}
                    turn.setdefault("tool_calls", []).append(call)
                case _:
                    turn["content"].append(_text(block))

    def _read_system(self, message: Fields, is_past: bool) -> None:
        config = message.child("output_config")
        self.effort = config.one_of("effort", EFFORTS) or self.effort
        config.refuse_rest()
        is_brief = message.one_of("clear_at", ("next_user_message", "never")) == "next_user_message"
        texts = []
        for block in _blocks(message, "content"):
            match block.given.get("type"):
                case "tool_addition":
                    self._tools.offer(block.child("tool"))
                case "tool_removal":
                    self._tools.withdraw(block.child("tool"))
                case _:
                    texts.append(_text(block))
        if not (is_brief and is_past):
            self._instruct(texts)


def _blocks(fields: Fields, name: str) -> list[Fields]:
    if isinstance(fields.given.get(name), str):
        return [Fields({"type": "text", "text": fields.raw(name)})]
    return fields.children(name)


def _text(block: Fields, allowed: str = "text here") -> str:
    match block.optional("type", str):
        case "text":
            return block.required("text", str)
        case "tool_reference":  # the model has been shown every tool from the start
            return f"The tool {block.required('tool_name', str)} is available."
        case kind:
            raise block.wrong("type", f"is {kind!r}, and strata reads only {allowed}")


def _piece(block: Fields) -> Piece:
    if block.given.get("type") != "image":
        return _text(block, "text and pictures")
    source = block.child("source")
    if source.required("type", str) != "base64":
        raise source.wrong("type", "should be base64: strata never fetches a picture")
    kind = source.one_of("media_type", _PICTURE_TYPES) or _PICTURE_TYPES[0]
    return picture(source, "data", f"data:{kind};base64,{source.required('data', str)}")


def _without_billing(text: str) -> str:
    return text.partition("\n")[2] if text.startswith(_BILLING) else text


def _thought(block: Fields) -> str:
    try:
        return block.optional("thinking", str) or hidden_thought(block.optional("signature", str) or "")
    except ValueError:
        raise block.wrong("signature", "is damaged") from None


def _tool_result(block: Fields) -> Json:
    pieces = list(map(_piece, _blocks(block, "content")))
    if not pieces or not isinstance(pieces[0], str):
        pieces.insert(0, "")
    failed = block.one_of("status", ("completed", "failed")) == "failed"
    # Templates have no field for it.
    if (block.optional("is_error", bool) or failed) and not str(pieces[0]).startswith("Error"):
        pieces[0] = f"Error: {pieces[0]}"
    return {"role": "tool", "tool_call_id": block.required("tool_use_id", str), "content": pieces}
