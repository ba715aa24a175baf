"""/v1/chat/completions and /v1/completions."""

from abc import abstractmethod
from collections.abc import Iterator
from itertools import accumulate
from typing import ClassVar

from strata import Model, Reasoning, Reply, Text, ToolCall
from strata._chat.rounds import arguments_text
from strata.openai._errors import ApiError
from strata.openai._exchange import Exchange, timings
from strata.openai._fields import Fields, Json
from strata.openai._parameters import (
    answer_format,
    effort,
    token_limit,
    tool_definition,
    with_format_described,
)
from strata.openai._tokens import answer_logprobs, describe_logprobs


class _Completion(Exchange):
    farewell = b"data: [DONE]\n\n"
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: Model, fields: Fields) -> None:
        super().__init__(model, fields)
        self._streams_usage = self.stream_options.optional("include_usage", bool)
        self._scored = 0  # tokens whose log-probabilities have been streamed
        self.options["max_tokens"] = token_limit(fields, "max_tokens")
        self._format = answer_format(fields.child("response_format"), within="json_schema")
        self.options["schema"] = self._format.schema

    @abstractmethod
    def _logprobs(self, entries: list[Json]) -> Json: ...

    def _scores(self, piece: Reasoning | Text) -> Json | None:
        if not (isinstance(piece, Text) and piece.logprobs):
            return None
        self._scored += len(piece.logprobs)
        return self._logprobs(describe_logprobs(self.model, piece.logprobs))

    def _envelope(self, kind: str, *choices: Json) -> Json:
        return {
            "id": self.id,
            "object": kind,
            "created": self.created,
            "model": self.model.name,
            "choices": [{"index": 0, "logprobs": None, "finish_reason": None} | choice for choice in choices],
        }

    def _chunk(self, **choice: object) -> Json:
        return self._envelope(self.chunk_object, choice)

    def _outcome(self, reply: Reply) -> Json:
        rest = answer_logprobs(self.model, reply)[self._scored :]
        logprobs = None if reply.logprobs is None else self._logprobs(rest)
        return {"finish_reason": reply.finish_reason, "logprobs": logprobs}

    def _totals(self, reply: Reply) -> Json:
        usage = {
            "prompt_tokens": reply.usage.prompt_tokens,
            "completion_tokens": reply.usage.completion_tokens,
            "total_tokens": reply.usage.prompt_tokens + reply.usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": reply.usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": reply.usage.reasoning_tokens},
        }
        return {"usage": usage, "timings": timings(reply)}

    def _whole(self, reply: Reply, **choice: object) -> Json:
        return self._envelope(self.whole_object, choice | self._outcome(reply)) | self._totals(reply)

    def _last_chunks(self, reply: Reply, **choice: object) -> Iterator[Json]:
        yield self._chunk(**choice, **self._outcome(reply)) | {"timings": timings(reply)}
        if self._streams_usage:
            yield self._envelope(self.chunk_object) | self._totals(reply)

    def fail(self, error: ApiError) -> Iterator[Json]:
        yield {"error": error.json}


class ChatCompletion(_Completion):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, model: Model, fields: Fields) -> None:
        super().__init__(model, fields)
        self.prompt = fields.required("messages", list)
        if not self.prompt or not isinstance(self.prompt[0], dict):
            raise fields.wrong("messages", "should hold one or more objects")
        self.prompt = with_format_described(self.prompt, self._format)
        if "max_completion_tokens" in fields.given:
            self.options["max_tokens"] = token_limit(fields, "max_completion_tokens")
        if fields.optional("logprobs", bool):
            self.options["logprobs"] = fields.optional("top_logprobs", int) or 0
        elif fields.raw("top_logprobs"):
            raise fields.wrong("top_logprobs", "needs logprobs to be true")
        self.options |= {
            "tools": [tool_definition(tool, within="function") for tool in fields.children("tools")],
            "tool_choice": fields.raw("tool_choice"),
            "think": effort(fields, "reasoning_effort"),
            "template_options": fields.optional("chat_template_kwargs", dict),
        }

    def whole(self, reply: Reply) -> Json:
        message: Json = {"role": "assistant", "content": reply.text}
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.tool_calls:
            message |= {"content": reply.text or None, "tool_calls": list(map(_call, reply.tool_calls))}
        return self._whole(reply, message=message)

    def begin(self) -> Iterator[Json]:
        yield self._chunk(delta={"role": "assistant", "content": ""})

    def write(self, piece: Reasoning | Text) -> Iterator[Json]:
        delta = {"content" if isinstance(piece, Text) else "reasoning_content": piece.text}
        yield self._chunk(delta=delta, logprobs=self._scores(piece))

    def end(self, reply: Reply) -> Iterator[Json]:
        for index, call in enumerate(reply.tool_calls):
            yield self._chunk(delta={"tool_calls": [{"index": index} | _call(call)]})
        yield from self._last_chunks(reply, delta={})

    def _logprobs(self, entries: list[Json]) -> Json:
        return {"content": entries, "refusal": None}


def _call(call: ToolCall) -> Json:
    return {
        "id": call.id,
        "type": "function",
        "function": {"name": call.name, "arguments": arguments_text(call)},
    }


class TextCompletion(_Completion):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, model: Model, fields: Fields) -> None:
        super().__init__(model, fields)
        prompt = fields.raw("prompt")
        if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
            prompt = prompt[0]
        if not (
            isinstance(prompt, str) or (isinstance(prompt, list) and all(type(i) is int for i in prompt))
        ):
            raise fields.wrong("prompt", "should be one string or one array of token ids")
        if self._format.description:
            raise fields.wrong("response_format.json_schema.description", "has no place in a raw prompt")
        self.prompt = prompt
        self.options["logprobs"] = fields.raw("logprobs")
        self._offset = 0

    def whole(self, reply: Reply) -> Json:
        return self._whole(reply, text=reply.text)

    def begin(self) -> Iterator[Json]:
        return iter(())

    def write(self, piece: Reasoning | Text) -> Iterator[Json]:
        yield self._chunk(text=piece.text, logprobs=self._scores(piece))

    def end(self, reply: Reply) -> Iterator[Json]:
        return self._last_chunks(reply, text="")

    def _logprobs(self, entries: list[Json]) -> Json:
        # A character counts where it starts: at any byte that does not continue one.
        lengths = [sum(byte & 0xC0 != 0x80 for byte in entry["bytes"]) for entry in entries]
        *offsets, self._offset = accumulate(lengths, initial=self._offset)
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [{top["token"]: top["logprob"] for top in e["top_logprobs"]} for e in entries],
            "text_offset": offsets,
        }
