"""The options of a call: their names and types, and the checks that they pass before anything is read."""

import difflib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict, cast

from strata._chat import as_tools
from strata._options import NUMBERS
from strata._support.arguments import LARGE, check_number
from strata._text.messages import plain
from strata.speculative._decoder import DrafterName, SpeculativeDecoder

MOST_LOGPROBS = 20
_CONSTRAINTS = ("schema", "regex", "grammar")


class Options(TypedDict, total=False):
    """What every call takes. None means the default, often the model file's; for `decoder`, no drafts."""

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
    logprobs: bool | int | None
    timeout: float | None
    decoder: SpeculativeDecoder | DrafterName | None
    schema: Any
    regex: str | None
    grammar: str | None


class ChatOptions(Options, total=False):
    """What calls with messages take."""

    tools: Sequence[Callable[..., Any] | Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    think: bool | int | None
    template_options: Mapping[str, Any] | None


def check_options(given: Mapping[str, Any], *, chat: bool) -> ChatOptions:
    """A checked copy, in which `stop` is a list, `logprobs` a count, and each tool a `Tool`."""
    names = (ChatOptions if chat else Options).__annotations__
    options = dict(given)
    for name, value in given.items():
        if name in ChatOptions.__annotations__ and name not in names:
            raise TypeError(f"{name} needs messages, not a raw prompt")
        if name not in names:
            near = difflib.get_close_matches(name, names, 1)
            raise TypeError(f"unknown option {name!r}" + (f"; did you mean {near[0]!r}?" if near else ""))
        if value is None:
            continue
        if name in NUMBERS:
            options[name] = check_number(name, value, *NUMBERS[name])
        elif name == "think" and not isinstance(value, bool):
            options[name] = check_number(name, value, int, 0, math.inf)
        elif name == "logprobs":
            flag = 0 if value else None
            options[name] = (
                flag if isinstance(value, bool) else check_number(name, value, int, 0, MOST_LOGPROBS)
            )
        elif name == "stop":
            options[name] = _check_stop(value)
        elif name in ("logit_bias", "template_options") and not isinstance(value, Mapping):
            raise TypeError(f"{name} must be a dict, not {type(value).__name__}")
        elif name == "template_options":
            options[name] = plain(value, name)
        elif name == "tools":
            options[name] = as_tools(value)
        elif name == "logit_bias":
            options[name] = {
                check_number("a key of logit_bias", token, int, 0, 2**31 - 1): check_number(
                    "a bias", bias, float, -math.inf, LARGE
                )
                for token, bias in value.items()
            }
        elif name == "decoder" and not isinstance(value, str | SpeculativeDecoder):
            raise TypeError(
                f"decoder must be a name, a SpeculativeDecoder or None, not {type(value).__name__}"
            )
        elif name in ("regex", "grammar") and not isinstance(value, str):
            raise TypeError(f"{name} must be a string, not {type(value).__name__}")
    if sum(options.get(name) is not None for name in _CONSTRAINTS) > 1:
        raise ValueError("give only one of schema, regex and grammar")
    return cast(ChatOptions, options)


def _check_stop(value: Any) -> list[str]:
    strings = [value] if isinstance(value, str) else value
    if not isinstance(strings, list | tuple) or not all(isinstance(string, str) for string in strings):
        raise TypeError(f"stop must be a string or a list of strings, not {value!r}")
    if "" in strings:
        raise ValueError("a stop string cannot be empty")
    return list(strings)


def override(defaults: ChatOptions, given: ChatOptions) -> ChatOptions:
    """A call's options over its Session's. A constraint of any kind replaces the Session's."""
    constrained = any(given.get(name) is not None for name in _CONSTRAINTS)
    kept = {name: value for name, value in defaults.items() if not (constrained and name in _CONSTRAINTS)}
    return cast(ChatOptions, kept | given)
