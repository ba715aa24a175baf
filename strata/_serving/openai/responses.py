"""/v1/responses, without state: every request brings its whole conversation."""

import json
import time
from collections.abc import Iterator, Sequence
from itertools import count
from typing import NamedTuple

from strata import Model, Reasoning, Reply, Text
from strata._serving.choice import Answer, Call, CallBegun, CallContinued, CallEnded, Piece
from strata._serving.errors import ApiError
from strata._serving.exchange import Exchange, new_id
from strata._serving.faults import INVALID_TOOL, disguised, with_faults_restored
from strata._serving.fields import Fields, Json
from strata._serving.openai.common import error_body, timings
from strata._serving.openai.items import forget_earlier_thoughts, read_messages
from strata._serving.openai.logprobs import answer_logprobs, describe_logprobs
from strata._serving.openai.parameters import (
    answer_format,
    finish_reading,
    sampling_options,
    token_limit,
    wants_usage,
    with_format_described,
)
from strata._serving.openai.thinking import read_thinking
from strata._serving.openai.tools import ToolReader

_ECHOED = {
    "instructions": None, "max_output_tokens": None, "metadata": None, "reasoning": None,
    "temperature": None, "text": None, "tool_choice": "auto", "tools": (), "top_p": None,
}  # fmt: skip


class _Prose(NamedTuple):
    """How one kind of text is written: its item, and the item's one part."""

    id_prefix: str
    item: Json
    part: Json


_THOUGHT = _Prose("rs_", {"type": "reasoning", "summary": []}, {"type": "reasoning_text"})
_ANSWER = _Prose("msg_", {"type": "message", "role": "assistant"}, {"type": "output_text", "annotations": []})


class ModelResponse(Exchange):
    def __init__(self, model: Model, fields: Fields) -> None:
        super().__init__(model, fields)
        self._echo = {name: fields.given.get(name, default) for name, default in _ECHOED.items()}
        self._tools = ToolReader(self.query.tools)
        self._read(fields)
        self._id = new_id("resp_")
        self._created = int(time.time())
        self._numbers = count()
        self._output: list[Json] = []  # the items that are done
        self._open: _Prose | None = None
        self._open_id = ""
        self._pieces: list[str] = []
        self._scores: list[Json] = []

    def _read(self, fields: Fields) -> None:
        for name in ("previous_response_id", "conversation"):
            if fields.raw(name) is not None:
                reason = "is not supported: nothing is stored, so send the whole conversation as input"
                raise fields.wrong(name, reason, "unsupported_parameter")
        if isinstance(fields.given.get("input"), str):
            items = [Fields({"role": "user", "content": fields.raw("input")})]
        elif not (items := fields.children("input")):
            raise fields.wrong("input", "is required")
        text = fields.child("text")
        format = answer_format(text.child("format"))
        text.refuse_rest(harmless=["verbosity"])
        self._tools.read_flat(fields)
        messages = read_messages(fields.optional("instructions", str), items, self._tools)
        reasoning = fields.child("reasoning")
        if reasoning.one_of("context", ("auto", "all_turns", "current_turn")) == "current_turn":
            forget_earlier_thoughts(messages)

        query = self.query
        query.prompts = [with_format_described(with_faults_restored(messages), format)]
        query.parallel_calls = fields.optional("parallel_tool_calls", bool) is not False
        query.options = sampling_options(fields) | {
            "max_tokens": token_limit(fields, "max_output_tokens"),
            "schema": format.schema,
            "tool_choice": self._tools.read_choice(fields),
            "think": read_thinking(fields, reasoning),
            "template_options": fields.optional("chat_template_kwargs", dict),
        }
        alternatives = fields.optional("top_logprobs", int) or 0
        included = fields.optional("include", list) or ()
        if alternatives or "message.output_text.logprobs" in included:
            query.options["logprobs"] = alternatives
        wants_usage(fields)  # it is always sent
        finish_reading(self.model, fields, query.options)

    def whole(self, answers: Sequence[Answer]) -> Json:
        (answer,) = answers
        reply = answer.reply
        prose: list[Reasoning | Text] = [Reasoning(reply.reasoning), Text(reply.text)]
        events = [event for piece in prose if piece.text for event in self.write(0, piece)]
        self._scores = answer_logprobs(self.model, reply)
        events += [event for call in answer.calls for event in self.write(0, call)]
        events += self.write(0, answer)
        response: Json = events[-1]["response"]
        return response

    def begin(self) -> Iterator[Json]:
        yield self._event("created", response=self._response("in_progress"))
        yield self._event("in_progress", response=self._response("in_progress"))

    def keep_alive(self) -> Iterator[Json]:
        """Codex times out if no event comes, whatever comments do."""
        yield self._event("in_progress", response=self._response("in_progress"))

    def write(self, index: int, piece: Piece) -> Iterator[Json]:
        match piece:
            case Reasoning() | Text():
                yield from self._write_prose(piece)
            case Call():
                yield from self._write_call(piece)
            case CallBegun(call_id, name):
                yield from self._open_item("fc_", "function_call", call_id, name, arguments="")
            case CallContinued(arguments):
                yield self._item_event(
                    "function_call_arguments.delta", item_id=self._open_id, delta=arguments
                )
            case CallEnded(call, rest):
                yield self._item_event("function_call_arguments.delta", item_id=self._open_id, delta=rest)
                yield self._item_event(
                    "function_call_arguments.done", item_id=self._open_id, arguments=call.arguments
                )
                item = self._call_item("function_call", call.id, call.name)
                yield self._finish_item(item | {"arguments": call.arguments}, "completed")
            case Answer(reply):
                yield from self._finish(reply)

    def _write_prose(self, piece: Reasoning | Text) -> Iterator[Json]:
        prose = _ANSWER if isinstance(piece, Text) else _THOUGHT
        if self._open is not prose:
            yield from self._close_prose("completed")
            self._open = prose
            self._open_id = new_id(prose.id_prefix)
            self._pieces = []
            self._scores = []
            yield self._add_item(prose.item | {"id": self._open_id, "content": []})
            yield self._part_event("content_part.added", part=prose.part | {"text": ""})
        self._pieces.append(piece.text)
        if isinstance(piece, Text):
            scores = describe_logprobs(self.model, piece.logprobs)
            self._scores += scores
            yield self._part_event("output_text.delta", delta=piece.text, logprobs=scores)
        else:
            yield self._part_event("reasoning_text.delta", delta=piece.text)

    def _finish(self, reply: Reply) -> Iterator[Json]:
        cut_off = reply.finish_reason == "length"
        status = "incomplete" if cut_off else "completed"
        yield from self._close_prose(status)
        usage = reply.usage
        response = self._response(status) | {
            "incomplete_details": {"reason": "max_output_tokens"} if cut_off else None,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
            "timings": timings(reply),
        }
        yield self._event(status, response=response)

    def fail(self, error: ApiError) -> Iterator[Json]:
        # Codex reads the response's error, and the official client raises only for the event's own.
        cause = {"code": "server_error", "message": str(error)}
        yield self._event("failed", response=self._response("failed") | {"error": cause}, **error_body(error))

    def _close_prose(self, status: str) -> Iterator[Json]:
        prose = self._open
        self._open = None
        if prose:
            text = "".join(self._pieces)
            scores = {"logprobs": self._scores} if prose is _ANSWER else {}
            part = prose.part | {"text": text} | scores
            yield self._part_event(f"{part['type']}.done", text=text, **scores)
            yield self._part_event("content_part.done", part=part)
            yield self._finish_item(prose.item | {"id": self._open_id, "content": [part]}, status)

    def _write_call(self, call: Call) -> Iterator[Json]:
        if call.text is not None:
            yield from self._open_item("ctc_", "custom_tool_call", call.id, call.name, input="")
            yield self._item_event("custom_tool_call_input.delta", item_id=self._open_id, delta=call.text)
            yield self._item_event("custom_tool_call_input.done", item_id=self._open_id, input=call.text)
            item = self._call_item("custom_tool_call", call.id, call.name)
            yield self._finish_item(item | {"input": call.text}, "completed")
            return
        if self.query.tools.is_custom(call.name):
            call = Call(call.id, INVALID_TOOL, json.dumps(disguised(call.name, call.arguments)))
        for piece in (CallBegun(call.id, call.name), CallEnded(call, call.arguments)):
            yield from self.write(0, piece)

    def _open_item(self, id_prefix: str, kind: str, call_id: str, name: str, **empty: str) -> Iterator[Json]:
        yield from self._close_prose("completed")
        self._open_id = new_id(id_prefix)
        yield self._add_item(self._call_item(kind, call_id, name) | empty)

    def _call_item(self, kind: str, call_id: str, name: str) -> Json:
        return {"type": kind, "id": self._open_id, "call_id": call_id} | self._tools.address(name)

    def _add_item(self, item: Json) -> Json:
        return self._item_event("output_item.added", item=item | {"status": "in_progress"})

    def _finish_item(self, item: Json, status: str) -> Json:
        event = self._item_event("output_item.done", item=item | {"status": status})
        self._output.append(event["item"])
        return event

    def _part_event(self, kind: str, **fields: object) -> Json:
        return self._item_event(kind, item_id=self._open_id, content_index=0, **fields)

    def _item_event(self, kind: str, **fields: object) -> Json:
        return self._event(kind, output_index=len(self._output), **fields)

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _response(self, status: str) -> Json:
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "model": self.model.name,
            "status": status,
            "output": list(self._output),
            "parallel_tool_calls": self.query.parallel_calls,
            "store": False,
            "error": None,
            "incomplete_details": None,
            "usage": None,
            **self._echo,
        }
