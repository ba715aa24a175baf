"""The parameters that the endpoints share, and the options of `Model` that they stand for."""

import math
from typing import Any, NamedTuple

from strata import Model
from strata._serving.fields import Fields, Json

# These cannot change the answer. Nothing is ever stored or truncated: what relies on either gets an error.
_HARMLESS = {
    "cache_prompt", "client_metadata", "keep_alive", "max_tool_calls", "metadata", "model", "prediction",
    "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "safety_identifier", "service_tier",
    "store", "truncation", "user", "verbosity",
}  # fmt: skip
# These are supported at one value alone.
_NEUTRAL = {
    "background": False, "best_of": 1, "echo": False, "modalities": ["text"], "n": 1, "suffix": "",
    "top_logprobs": 0,
}  # fmt: skip
_SAME_AS_OURS = (
    "temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty",
    "seed", "stop", "regex", "grammar",
)  # fmt: skip
_OFF = -1  # how the clients of llama.cpp and vLLM turn a limit off


def sampling_options(fields: Fields) -> Json:
    """`Model` checks the values."""
    options = {name: fields.raw(name) for name in _SAME_AS_OURS}
    if options["top_k"] == _OFF:
        options["top_k"] = 0
    if (penalty := fields.raw("repeat_penalty")) is not None:  # llama.cpp's name
        if options["repetition_penalty"] not in (None, penalty):
            raise fields.wrong("repeat_penalty", "is another name for repetition_penalty, and the two differ")
        options["repetition_penalty"] = penalty
    biases = fields.optional("logit_bias", dict) or {}
    if not all(token.isdecimal() for token in biases):
        raise fields.wrong("logit_bias", "should have token ids as its keys")
    return options | {"logit_bias": {int(token): bias for token, bias in biases.items()}}


def finish_reading(model: Model, fields: Fields, options: Json) -> None:
    """Reads what depends on the other options, and refuses all that is left."""
    if fields.optional("ignore_eos", bool):
        is_constrained = any(options.get(name) for name in ("schema", "regex", "grammar"))
        if is_constrained or options.get("tool_choice") not in (None, "auto", "none"):
            raise fields.wrong("ignore_eos", "cannot go with a format or a required call, which must end")
        options["logit_bias"] |= dict.fromkeys(model.end_tokens, -math.inf)
    fields.refuse_rest(_HARMLESS, _NEUTRAL)


def wants_usage(fields: Fields) -> bool:
    options = fields.child("stream_options")
    wanted = options.optional("include_usage", bool)
    options.refuse_rest(
        harmless=["continuous_usage_stats", "include_obfuscation", "reasoning_summary_delivery"]
    )
    return bool(wanted)


def token_limit(fields: Fields, name: str, least: int = 1) -> int | None:
    limit = fields.optional(name, int)
    if limit is None or limit == _OFF:
        return None
    if limit < least:
        raise fields.wrong(name, f"should be at least {least}, or -1 for no limit")
    return limit


class AnswerFormat(NamedTuple):
    schema: Json | None = None
    description: str | None = None


def answer_format(format: Fields, *, within: str | None = None) -> AnswerFormat:
    """`within` names the field that holds a JSON Schema's details, if they are nested."""
    details = format
    match format.optional("type", str):
        case None | "text":
            answer = AnswerFormat()
        case "json_object":  # llama.cpp's clients put a schema here
            answer = AnswerFormat(format.optional("schema", dict) or {"type": "object"})
        case "json_schema":
            details = format.child(within) if within else format
            answer = AnswerFormat(details.required("schema", dict), details.optional("description", str))
        case _:
            raise format.wrong("type", "should be text, json_object or json_schema")
    for fields in (format, details):
        fields.refuse_rest(harmless=["name", "strict"])
    return answer


def with_format_described(messages: list[Any], format: AnswerFormat) -> list[Any]:
    """A format's description is meant for the model, so it follows the opening system messages."""
    if not format.description:
        return messages
    end = 0
    for message in messages:
        if not isinstance(message, dict) or message.get("role") not in ("system", "developer"):
            break
        end += 1
    described = {"role": "system", "content": f"The format of the answer: {format.description}"}
    return [*messages[:end], described, *messages[end:]]
