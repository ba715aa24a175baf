"""/v1/responses, without state: every request brings its whole conversation."""

from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple

from strata import Model, Reasoning, Reply, Text, ToolCall
from strata._chat.rounds import arguments_text
from strata.openai._errors import ApiError
from strata.openai._exchange import Exchange, new_id, timings
from strata.openai._fields import Fields, Json
from strata.openai._items import qualified, read_messages
from strata.openai._parameters import (
    NEUTRAL,
    answer_format,
    effort,
    token_limit,
    tool_definition,
    with_format_described,
)
from strata.openai._tokens import answer_logprobs, describe_logprobs

_ECHOED = {
    "instructions": None, "max_output_tokens": None, "metadata": None, "reasoning": None,
    "temperature": None, "text": None, "tool_choice": "auto", "tools": (), "top_p": None,
}  # fmt: skip


class _Prose(NamedTuple):
    """How one kind of text is written: its item, the item's one part, and further fields of its events."""

    id_prefix: str
    item: Json
    part: Json
    event: Json


_THOUGHT = _Prose("rs_", {"type": "reasoning", "summary": []}, {"type": "reasoning_text"}, {})
_ANSWER = _Prose(
    "msg_",
    {"type": "message", "role": "assistant"},
    {"type": "output_text", "annotations": []},
    {"logprobs": []},
)


def _tool_choice(choice: Any) -> Any:
    match choice:
        case {"namespace": str(namespace), "name": str(name)}:
            return choice | {"name": qualified(namespace, name)}
    return choice


class ModelResponse(Exchange):
    id_prefix = "resp_"

    def __init__(self, model: Model, fields: Fields) -> None:
        self._echo = {name: fields.given.get(name, default) for name, default in _ECHOED.items()}
        super().__init__(model, fields)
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
        text.refuse_rest(neutral=NEUTRAL)
        self.prompt = with_format_described(
            read_messages(fields.optional("instructions", str), items), format
        )

        self._namespaced: dict[str, Json] = {}
        reasoning = fields.child("reasoning")
        self.options |= {
            "max_tokens": token_limit(fields, "max_output_tokens"),
            "schema": format.schema,
            "tools": list(self._read_tools(fields)),
            "tool_choice": _tool_choice(fields.raw("tool_choice")),
            "think": effort(reasoning, "effort"),
            "template_options": fields.optional("chat_template_kwargs", dict),
        }
        # The whole thought is returned in place of a summary.
        reasoning.refuse_rest(
            harmless=["summary", "generate_summary"], neutral={"context": "auto", "mode": "standard"}
        )
        alternatives = fields.optional("top_logprobs", int) or 0
        included = fields.optional("include", list) or ()
        if alternatives or "message.output_text.logprobs" in included:
            self.options["logprobs"] = alternatives

        self._numbers = count()
        self._output: list[Json] = []  # the items that are done
        self._open: _Prose | None = None
        self._open_id = ""
        self._pieces: list[str] = []

    def _read_tools(self, parent: Fields, namespace: str | None = None) -> Iterator[Json]:
        about = parent.optional("description", str) if namespace else None
        for tool in parent.children("tools"):
            if tool.given.get("type") == "namespace" and not namespace:
                yield from self._read_tools(tool, tool.required("name", str))
                continue
            definition = tool_definition(tool)
            if about:  # said once, with the namespace's first tool
                own = definition.get("description", "")
                definition["description"] = f"{own}\n\nAbout the {namespace} tools: {about}".strip()
                about = None
            name = qualified(namespace, definition["name"])
            if namespace:
                self._namespaced[name] = {"namespace": namespace, "name": definition["name"]}
            yield definition | {"name": name}

    def whole(self, reply: Reply) -> Json:
        pieces: list[Reasoning | Text] = [Reasoning(reply.reasoning), Text(reply.text)]
        events = [event for piece in pieces if piece.text for event in self.write(piece)]
        events += self.end(reply)
        response: Json = events[-1]["response"]
        return response

    def begin(self) -> Iterator[Json]:
        yield self._event("created", response=self._response("in_progress"))
        yield self._event("in_progress", response=self._response("in_progress"))

    def write(self, piece: Reasoning | Text) -> Iterator[Json]:
        prose = _ANSWER if isinstance(piece, Text) else _THOUGHT
        if self._open is not prose:
            yield from self._close_prose("completed")
            self._open = prose
            self._open_id = new_id(prose.id_prefix)
            self._pieces = []
            yield self._add_item(prose.item | {"id": self._open_id, "content": []})
            yield self._part_event("content_part.added", part=prose.part | {"text": ""})
        self._pieces.append(piece.text)
        scores = (
            {"logprobs": describe_logprobs(self.model, piece.logprobs)} if isinstance(piece, Text) else {}
        )
        yield self._part_event(f"{prose.part['type']}.delta", delta=piece.text, **scores)

    def end(self, reply: Reply) -> Iterator[Json]:
        cut_off = reply.finish_reason == "length"
        status = "incomplete" if cut_off else "completed"
        scores = {"logprobs": answer_logprobs(self.model, reply)} if self._open is _ANSWER else {}
        yield from self._close_prose(status, **scores)
        for call in reply.tool_calls:
            yield from self._write_call(call)
        usage = reply.usage
        response = self._response(status) | {
            "incomplete_details": {"reason": "max_output_tokens"} if cut_off else None,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": reply.usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
            "timings": timings(reply),
        }
        yield self._event(status, response=response)

    def fail(self, error: ApiError) -> Iterator[Json]:
        # Codex reads the response's error, and the official client raises only for the event's own.
        cause = {"code": "server_error", "message": error.json["message"]}
        yield self._event("failed", response=self._response("failed") | {"error": cause}, error=error.json)

    def _close_prose(self, status: str, **scores: list[Json]) -> Iterator[Json]:
        prose = self._open
        self._open = None
        if prose:
            text = "".join(self._pieces)
            part = prose.part | {"text": text} | scores
            yield self._part_event(f"{part['type']}.done", text=text, **prose.event | scores)
            yield self._part_event("content_part.done", part=part)
            yield self._finish_item(prose.item | {"id": self._open_id, "content": [part]}, status)

    def _write_call(self, call: ToolCall) -> Iterator[Json]:
        item = {"type": "function_call", "id": new_id("fc_"), "call_id": call.id, "name": call.name}
        item |= self._namespaced.get(call.name, {})
        arguments = arguments_text(call)
        yield self._add_item(item | {"arguments": ""})
        yield self._item_event("function_call_arguments.delta", item_id=item["id"], delta=arguments)
        yield self._item_event("function_call_arguments.done", item_id=item["id"], arguments=arguments)
        yield self._finish_item(item | {"arguments": arguments}, "completed")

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
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.model.name,
            "status": status,
            "output": list(self._output),
            "parallel_tool_calls": self.parallel_calls,
            "store": False,
            "error": None,
            "incomplete_details": None,
            "usage": None,
            **self._echo,
        }
