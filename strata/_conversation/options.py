"""The options of a call: their names and types, and the checks that they pass before anything is read."""

import difflib
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict, cast

from strata._chat import as_tools
from strata._chat.tools import ToolLike
from strata._events import ToolCall
from strata._options import ADVICE, NUMBERS, Think
from strata._support.arguments import LARGE, check_number
from strata._text import EFFORTS
from strata._text.messages import plain
from strata.speculative._decoder import DrafterName, SpeculativeDecoder

MOST_LOGPROBS = 20  # what the engine reports, and OpenAI's limit too
_LAST_TOKEN_ID = 2**31 - 1
CONSTRAINTS = ("schema", "regex", "grammar")


class SamplingOptions(TypedDict, total=False):
    """None means the default, often the model file's; for `decoder`, no drafts."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    stop: str | Sequence[str] | None
    timeout: float | None
    decoder: SpeculativeDecoder | DrafterName | None


class Options(SamplingOptions, total=False):
    """What every call takes."""

    logprobs: bool | int | None
    schema: Any
    regex: str | None
    grammar: str | None


class ChatOptions(Options, total=False):
    """What calls with messages take."""

    tools: Sequence[ToolLike] | None
    tool_choice: str | Mapping[str, Any] | None
    think: Think | None
    template_options: Mapping[str, Any] | None
    overflow: Literal["error", "trim"] | None
    continue_final_message: bool | None


class ToolOptions(TypedDict, total=False):
    """How a run calls its tools."""

    approve: Callable[[ToolCall], bool | Awaitable[bool]] | None
    tool_timeout: float | None
    concurrent_tools: bool | None
    on_tool_error: Callable[[ToolCall, Exception], str] | None


class RunOptions(ChatOptions, ToolOptions, total=False):
    """What `run` and `stream_run` take."""


def split_run_options(given: Mapping[str, Any]) -> tuple[ToolOptions, dict[str, Any]]:
    """The run's own options, checked, and the rest."""
    _refuse_unknown(given, RunOptions.__annotations__)
    names = ToolOptions.__annotations__
    own = {name: _check_option(name, given[name]) for name in names if given.get(name) is not None}
    return cast(ToolOptions, own), {name: value for name, value in given.items() if name not in names}


def _refuse_unknown(given: Mapping[str, Any], names: Mapping[str, Any]) -> None:
    for name in given:
        if name in names:
            continue
        if name in ChatOptions.__annotations__:
            raise TypeError(f"{name} needs messages, not a raw prompt")
        if name in ToolOptions.__annotations__:
            raise TypeError(f"{name} is an option of run and stream_run only")
        near = difflib.get_close_matches(name, names, 1)
        raise TypeError(f"unknown option {name!r}" + (f"; did you mean {near[0]!r}?" if near else ""))


def check_options(given: Mapping[str, Any], *, chat: bool) -> ChatOptions:
    """A checked copy, in which `stop` is a list, `logprobs` a count, and each tool a `CheckedTool`."""
    _refuse_unknown(given, (ChatOptions if chat else Options).__annotations__)
    options = dict(given)
    for name, value in given.items():
        if value is not None:
            options[name] = _check_option(name, value)
    if sum(options.get(name) is not None for name in CONSTRAINTS) > 1:
        raise ValueError("give only one of schema, regex and grammar")
    return cast(ChatOptions, options)


def _check_option(name: str, value: Any) -> Any:
    if name in NUMBERS:
        return check_number(name, value, *NUMBERS[name], ADVICE.get(name, ""))
    match name:
        case "think":
            return _check_think(value)
        case "logprobs" if isinstance(value, bool):
            return 0 if value else None
        case "logprobs":
            return check_number(name, value, int, 0, MOST_LOGPROBS)
        case "stop":
            return _check_stop(value)
        case "logit_bias" | "template_options" if not isinstance(value, Mapping):
            raise TypeError(f"{name} must be a dict, not {type(value).__name__}")
        case "logit_bias":
            return _check_bias(value)
        case "template_options":
            return plain(value, name)
        case "overflow" if value not in ("error", "trim"):
            raise ValueError(f"overflow must be 'error' or 'trim', not {value!r}")
        case "tool_timeout":
            return check_number(name, value, *NUMBERS["timeout"], ADVICE["timeout"])
        case "approve" | "on_tool_error" if not callable(value):
            raise TypeError(f"{name} must be a function, not {value!r}")
        case "continue_final_message" | "concurrent_tools" if not isinstance(value, bool):
            raise TypeError(f"{name} must be a bool, not {type(value).__name__}")
        case "tools":
            return as_tools(value)
        case "decoder" if not isinstance(value, str | SpeculativeDecoder):
            raise TypeError(
                f"decoder must be a name, a SpeculativeDecoder or None, not {type(value).__name__}"
            )
        case "regex" | "grammar" if not isinstance(value, str):
            raise TypeError(f"{name} must be a string, not {type(value).__name__}")
    return value


def _check_think(value: Any) -> Any:
    if isinstance(value, bool):
        return value
    if not isinstance(value, str):
        return check_number("think", value, int, 0, math.inf, "True sets no limit")
    if value not in EFFORTS:
        raise ValueError(
            f"think must be a bool, a count of tokens or one of {', '.join(EFFORTS)}, not {value!r}"
        )
    return value


def _check_bias(biases: Mapping[Any, Any]) -> dict[int, float]:
    checked = {}
    for key, bias in biases.items():
        token = check_number("a key of logit_bias", key, int, 0, _LAST_TOKEN_ID)
        checked[token] = check_number("a value of logit_bias", bias, float, -math.inf, LARGE)
    return checked


def _check_stop(value: Any) -> list[str]:
    strings = [value] if isinstance(value, str) else value
    if not isinstance(strings, list | tuple) or not all(isinstance(string, str) for string in strings):
        raise TypeError(f"stop must be a string or a list of strings, not {value!r}")
    if "" in strings:
        raise ValueError("a stop string cannot be empty")
    return list(strings)


def override(defaults: ChatOptions, given: ChatOptions) -> ChatOptions:
    """A call's options over its Session's. A constraint of any kind replaces the Session's."""
    constrained = any(given.get(name) is not None for name in CONSTRAINTS)
    kept = {name: value for name, value in defaults.items() if not (constrained and name in CONSTRAINTS)}
    return cast(ChatOptions, kept | given)
