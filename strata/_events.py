"""What a call returns, and what a stream yields on the way."""

from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

Message: TypeAlias = dict[str, Any]
FinishReason: TypeAlias = Literal["stop", "length", "tool_calls", "cancelled"]


@dataclass(frozen=True, slots=True)
class Progress:
    """`done` of `total`: bytes in "download" and "convert", tokens in "prompt" and "reply", or "tools"."""

    stage: str
    done: int
    total: int


@dataclass(frozen=True, slots=True)
class Reasoning:
    """The next piece of the model's thinking."""

    text: str


@dataclass(frozen=True, slots=True)
class Text:
    """The next piece of the answer, and if they were asked for, the `logprobs` since the last piece."""

    text: str
    logprobs: tuple["Logprob", ...] = field(default=(), repr=False)


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A call as the model wrote it (`raw`) and as it was understood. `error` says why it cannot be run."""

    id: str
    name: str
    arguments: dict[str, Any]
    raw: str
    error: str | None = None


@dataclass(frozen=True, slots=True)
class ToolCallDelta:
    """The next piece of a call's arguments, as JSON text. The pieces close the object only if it is sound."""

    id: str
    name: str
    arguments: str


@dataclass(frozen=True, slots=True)
class ToolResult:
    """What the model is told about a call. With `is_error`, that is not what the tool returned."""

    call: ToolCall
    content: str
    is_error: bool = False


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's log-probability before penalties and temperature, and the likeliest tokens' by their ids."""

    token: int
    logprob: float
    top: dict[int, float]


@dataclass(frozen=True, slots=True)
class Usage:
    """Counts of tokens. `prompt_tokens` includes `cached_tokens`, which did not have to be read again.

    `reasoning_tokens` are the first of `completion_tokens`, up to and with the marker that ends the thought.
    """

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    reasoning_tokens: int = 0


@dataclass(frozen=True, slots=True)
class Timings:
    """Seconds spent queued, up to the first token, and after it; and tokens per second in the last two."""

    queue_seconds: float
    prompt_seconds: float
    decode_seconds: float
    prompt_rate: float
    decode_rate: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Reply:
    """A finished turn. `tokens` holds everything generated, with reasoning and the end token."""

    text: str
    finish_reason: FinishReason
    usage: Usage
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    parsed: Any = None
    stop_string: str | None = None
    tokens: list[int] = field(repr=False)
    logprobs: list[Logprob] | None = field(repr=False)
    timings: Timings = field(repr=False)
    message: Message = field(repr=False)

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, slots=True)
class Done:
    """The last event of a stream."""

    reply: Reply


Event: TypeAlias = Progress | Reasoning | Text | ToolCallDelta | ToolCall | ToolResult | Done
