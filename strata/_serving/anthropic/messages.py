"""/v1/messages and /v1/messages/count_tokens."""

import json
from collections.abc import Iterator, Sequence

from strata import Model, Progress, Reasoning, Reply, Text
from strata._serving.anthropic.common import error_body
from strata._serving.anthropic.request import HARMLESS, hides_thoughts, read_prompt, sampling_options
from strata._serving.anthropic.signatures import sign
from strata._serving.choice import Answer, Call, CallBegun, CallContinued, CallEnded, Piece
from strata._serving.errors import ApiError
from strata._serving.exchange import Exchange, new_id
from strata._serving.faults import INVALID_TOOL, disguised
from strata._serving.fields import Fields, Json
from strata._serving.query import Query


def count_tokens(model: Model, fields: Fields) -> Json:
    query = Query()
    read_prompt(fields, query)
    sampling_options(fields)  # so that a whole request can be counted as it stands
    fields.refuse_rest(HARMLESS | {"stream"})
    return {"input_tokens": len(query.render(model))}


class Message(Exchange):
    """Its clients repair unfinished input, so a call that was begun can be taken back only by an error.

    The client then asks again. It may have run the calls before that one already, and would run them twice.
    So only a reply's first call is sent while it is written.
    """

    streams_later_calls = False

    def __init__(self, model: Model, fields: Fields) -> None:
        super().__init__(model, fields)
        read_prompt(fields, self.query)
        self.query.options |= sampling_options(fields)
        # Claude Code drops from its history the thoughts of any other model than the one that it asks for.
        self._model_name = fields.optional("model", str) or model.name
        fields.refuse_rest(HARMLESS)
        self._hides_thoughts = hides_thoughts(fields)
        self._started = False
        self._index = 0
        self._open: str | None = None  # the type of the block at `_index`
        self._hidden: list[str] = []

    def whole(self, answers: Sequence[Answer]) -> Json:
        (answer,) = answers
        reply = answer.reply
        content: list[Json] = []
        if reply.reasoning:
            hidden = reply.reasoning if self._hides_thoughts else ""
            shown = "" if self._hides_thoughts else reply.reasoning
            content.append({"type": "thinking", "thinking": shown, "signature": sign(hidden)})
        if reply.text:
            content.append({"type": "text", "text": reply.text})
        content += map(_tool_use, answer.calls)
        return self._message(content, _usage(reply)) | self._ending(reply)

    def _message(self, content: list[Json], usage: Json) -> Json:
        return {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": self._model_name,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": usage,
        }

    def _ending(self, reply: Reply) -> Json:
        limit = self.query.options["max_tokens"]
        if reply.finish_reason == "tool_calls":
            reason = "tool_use"
        elif reply.finish_reason == "length":
            reason = (
                "max_tokens"
                if limit in (None, reply.usage.completion_tokens)
                else "model_context_window_exceeded"
            )
        elif reply.stop_string is not None:
            return {"stop_reason": "stop_sequence", "stop_sequence": reply.stop_string}
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": None}

    def keep_alive(self) -> Iterator[Json]:
        yield {"type": "ping"}

    def write(self, index: int, piece: Piece) -> Iterator[Json]:
        if not self._started:  # the first piece says how long the prompt is
            self._started = True
            usage = {"input_tokens": piece.total if isinstance(piece, Progress) else 0, "output_tokens": 0}
            yield {"type": "message_start", "message": self._message([], usage)}
        match piece:
            case Reasoning(text):
                yield from self._be_in({"type": "thinking", "thinking": "", "signature": ""})
                if self._hides_thoughts:
                    self._hidden.append(text)
                else:
                    yield self._delta("thinking_delta", thinking=text)
            case Text(text):
                yield from self._be_in({"type": "text", "text": ""})
                yield self._delta("text_delta", text=text)
            case Call():
                block = _tool_use(piece)
                yield from self._be_in(block | {"input": {}})
                yield self._delta(
                    "input_json_delta", partial_json=json.dumps(block["input"], ensure_ascii=False)
                )
                yield from self._close_block()
            case CallBegun(call_id, name):
                yield from self._be_in({"type": "tool_use", "id": call_id, "name": name, "input": {}})
            case CallContinued(arguments):
                yield self._delta("input_json_delta", partial_json=arguments)
            case CallEnded(call) if call.error:
                reason = f"the model's call to {call.name} is faulty, and must not be run: {call.error}"
                raise ApiError(reason, status=500, code="invalid_tool_call")
            case CallEnded(rest=rest):
                yield self._delta("input_json_delta", partial_json=rest)
                yield from self._close_block()
            case Answer(reply):
                yield from self._close_block()
                yield {"type": "message_delta", "delta": self._ending(reply), "usage": _usage(reply)}
                yield {"type": "message_stop"}

    def fail(self, error: ApiError) -> Iterator[Json]:
        yield error_body(error)

    def _be_in(self, block: Json) -> Iterator[Json]:
        if self._open != block["type"]:
            yield from self._close_block()
            self._open = block["type"]
            yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _close_block(self) -> Iterator[Json]:
        if self._open == "thinking":
            yield self._delta("signature_delta", signature=sign("".join(self._hidden)))
            self._hidden = []
        if self._open:
            yield {"type": "content_block_stop", "index": self._index}
            self._index += 1
            self._open = None

    def _delta(self, kind: str, **fields: str) -> Json:
        return {"type": "content_block_delta", "index": self._index, "delta": {"type": kind} | fields}


def _tool_use(call: Call) -> Json:
    if call.error:
        return {
            "type": "tool_use",
            "id": call.id,
            "name": INVALID_TOOL,
            "input": disguised(call.name, call.arguments),
        }
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": json.loads(call.arguments)}


def _usage(reply: Reply) -> Json:
    """Here `input_tokens` leaves out those that were cached."""
    usage = reply.usage
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
