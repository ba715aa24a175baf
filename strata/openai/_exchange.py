"""What the three generating endpoints have in common."""

import dataclasses
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

from strata import Model, Reasoning, Reply, Text
from strata.openai._errors import ApiError
from strata.openai._fields import Fields, Json
from strata.openai._parameters import sampling_options


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def timings(reply: Reply) -> Json:
    """As llama.cpp's server reports them."""
    usage = reply.usage
    times = reply.timings
    return {
        "cache_n": usage.cached_tokens,
        "prompt_n": usage.prompt_tokens - usage.cached_tokens,
        "prompt_ms": 1000 * times.prompt_seconds,
        "prompt_per_second": times.prompt_rate,
        "predicted_n": usage.completion_tokens,
        "predicted_ms": 1000 * times.decode_seconds,
        "predicted_per_second": times.decode_rate,
        "draft_n": usage.drafted_tokens,
        "draft_n_accepted": usage.accepted_tokens,
    }


class Exchange(ABC):
    """One request, read into `prompt` and `options`, and the shapes that its reply takes. It does no I/O."""

    id_prefix: ClassVar[str]
    farewell: ClassVar[bytes] = b""  # follows a stream's last event

    prompt: Any

    def __init__(self, model: Model, fields: Fields) -> None:
        self.model = model
        self.id = new_id(self.id_prefix)
        self.created = int(time.time())
        self.streaming = bool(fields.optional("stream", bool))
        self.stream_options = fields.child("stream_options")
        self.parallel_calls = fields.optional("parallel_tool_calls", bool) is not False
        self.options = sampling_options(fields)

    @abstractmethod
    def whole(self, reply: Reply) -> Json:
        """The body of a response that is not streamed."""

    @abstractmethod
    def begin(self) -> Iterator[Json]: ...

    @abstractmethod
    def write(self, piece: Reasoning | Text) -> Iterator[Json]: ...

    @abstractmethod
    def end(self, reply: Reply) -> Iterator[Json]:
        """The tool calls, and the events that close the stream."""

    @abstractmethod
    def fail(self, error: ApiError) -> Iterator[Json]: ...

    def settle(self, reply: Reply) -> Reply:
        """A call that was cut off or has no name becomes text, since no client could answer it."""
        text = reply.text
        calls = []
        for call in reply.tool_calls:
            if not call.name or (call.error and reply.finish_reason == "length"):
                text += call.raw
            else:
                calls.append(call)
        reason = "stop" if reply.finish_reason == "tool_calls" and not calls else reply.finish_reason
        calls = calls if self.parallel_calls else calls[:1]
        return dataclasses.replace(reply, text=text, tool_calls=calls, finish_reason=reason)
