"""The parameters that the endpoints share, and the options of `Model` that they stand for."""

from typing import Any, NamedTuple

from strata._text import EFFORTS
from strata.openai._fields import Fields, Json

# These cannot change the answer. Nothing is ever stored or truncated: what relies on either gets an error.
HARMLESS = {
    "cache_prompt", "client_metadata", "max_tool_calls", "metadata", "model", "prediction",
    "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "safety_identifier", "service_tier",
    "store", "truncation", "user",
}  # fmt: skip
# These are supported at one value alone.
NEUTRAL = {
    "background": False, "best_of": 1, "echo": False, "modalities": ["text"], "n": 1, "suffix": "",
    "top_logprobs": 0, "verbosity": "medium",
}  # fmt: skip
_SAME_AS_OURS = (
    "temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty",
    "seed", "stop", "regex", "grammar",
)  # fmt: skip
# A tool's fields that speak to the server, not to the model. A call that passes is always strict.
_NOT_FOR_THE_MODEL = ("strict", "cache_control", "defer_loading", "allowed_callers", "output_schema", "async")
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


def token_limit(fields: Fields, name: str) -> int | None:
    limit = fields.optional(name, int)
    if limit is None or limit == _OFF:
        return None
    if limit < 1:
        raise fields.wrong(name, "should be at least 1, or -1 for no limit")
    return limit


def effort(fields: Fields, name: str) -> str | None:
    given = fields.optional(name, str)
    if given is not None and given not in EFFORTS:
        raise fields.wrong(name, f"should be one of {', '.join(EFFORTS)}")
    return given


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


def tool_definition(tool: Fields, *, within: str | None = None) -> Json:
    """Only what the model should see, so that a tool makes the same prompt on every endpoint."""
    if (kind := tool.optional("type", str)) != "function":
        raise tool.wrong("type", f"is {kind!r}, and strata calls only tools of type 'function'")
    function = tool.child(within) if within else tool
    definition: Json = {
        "name": function.required("name", str),
        "description": function.optional("description", str),
        "parameters": function.optional("parameters", dict),
    }
    # `Model` knows the other names that a schema goes by.
    others = {name: value for name, value in function.take_rest().items() if name not in _NOT_FOR_THE_MODEL}
    tool.refuse_rest(harmless=_NOT_FOR_THE_MODEL)
    return {name: value for name, value in (definition | others).items() if value is not None}
