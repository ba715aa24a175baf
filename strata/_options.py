"""The options of a call: their names and types, and the checks that they pass before anything is read."""

import difflib
import math
import numbers
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict, cast

from strata._chat import as_tools
from strata._text.messages import plain
from strata.speculative._decoder import DrafterName, SpeculativeDecoder

MOST_LOGPROBS = 20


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


_LARGE = 1e30
# Each number's type and range.
_NUMBERS: dict[str, tuple[type, float, float]] = {
    "max_tokens": (int, 1, math.inf),
    "temperature": (float, 0, _LARGE),
    "top_k": (int, 0, 2**31),
    "top_p": (float, 0, 1),
    "min_p": (float, 0, 1),
    "presence_penalty": (float, -_LARGE, _LARGE),
    "frequency_penalty": (float, -_LARGE, _LARGE),
    "repetition_penalty": (float, 1e-6, _LARGE),
    "seed": (int, -math.inf, math.inf),
    "timeout": (float, 0, math.inf),
}
_CONSTRAINTS = ("schema", "regex", "grammar")
_FILE_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
_FALLBACKS = {
    "temperature": 0.7,
    "top_k": 0,
    "top_p": 1,
    "min_p": 0,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "repetition_penalty": 1,
}


def check_number(name: str, value: Any, kind: type, lowest: float, highest: float) -> Any:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral if kind is int else numbers.Real):
        raise TypeError(f"{name} must be {'an integer' if kind is int else 'a number'}, not {value!r}")
    if not lowest <= kind(value) <= highest:
        bounds = (
            f"from {lowest:g} to {highest:g}" if highest < _LARGE else f"at least {lowest:g}, and not huge"
        )
        raise ValueError(f"{name} must be {bounds}, not {value!r}")
    return kind(value)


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
        if name in _NUMBERS:
            options[name] = check_number(name, value, *_NUMBERS[name])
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
                    "a bias", bias, float, -math.inf, _LARGE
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


def sampling_defaults(metadata: Mapping[str, Any]) -> dict[str, float]:
    """The model file's recommendations, where it has sensible ones."""
    defaults = dict(_FALLBACKS)
    for name, key in _FILE_KEYS.items():
        kind, lowest, highest = _NUMBERS[name]
        value = metadata.get(f"general.sampling.{key}")
        if isinstance(value, int | float) and lowest <= value <= highest:
            defaults[name] = kind(value)
    return defaults


def sampler_fields(options: Mapping[str, Any], defaults: Mapping[str, float]) -> dict[str, float]:
    """The numbers of `strata_sampling` that come from options alone."""
    fields = {
        name: default if options.get(name) is None else options[name] for name, default in defaults.items()
    }
    seed, logprobs = options.get("seed"), options.get("logprobs")
    fields["seed"] = secrets.randbits(64) if seed is None else seed % 2**64
    fields["logprobs"] = -1 if logprobs is None else logprobs
    return fields
