"""A request's parameters, and the options of `Model` that they stand for."""

from typing import Any, TypeAlias, TypeVar

from strata.openai._errors import ApiError

Json: TypeAlias = dict[str, Any]
T = TypeVar("T")

_TYPE_NAMES = {dict: "an object", list: "an array", str: "a string", int: "an integer", bool: "true or false"}
# These cannot change the answer. Nothing is ever stored or truncated: what relies on either gets an error.
_HARMLESS = {
    "cache_prompt", "client_metadata", "max_tool_calls", "metadata", "model", "prediction",
    "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "safety_identifier", "service_tier",
    "store", "stream_options", "truncation", "user",
}  # fmt: skip
# These are supported at one value alone.
_NEUTRAL = {
    "background": False, "best_of": 1, "echo": False, "modalities": ["text"], "n": 1, "suffix": "",
    "top_logprobs": 0, "verbosity": "medium",
}  # fmt: skip
_SAME_AS_OURS = (
    "temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty",
    "seed", "stop", "regex", "grammar",
)  # fmt: skip
_THINKING = {
    "none": False,
    "minimal": 256,
    "low": 1024,
    "medium": 4096,
    "high": True,
    "xhigh": True,
    "max": True,
}


class Fields:
    """A JSON object whose fields are taken one by one, so that none is left unread. Null means absent."""

    def __init__(self, value: Any, path: str = "") -> None:
        if not isinstance(value, dict):
            raise ApiError(f"{path or 'the body'} should be an object", param=path or None)
        self.given: Json = {name: item for name, item in value.items() if item is not None}
        self._left = dict(self.given)
        self._prefix = path and path + "."

    def raw(self, name: str) -> Any:
        return self._left.pop(name, None)

    def optional(self, name: str, kind: type[T]) -> T | None:
        value = self.raw(name)
        if value is None or type(value) is kind:
            return value
        raise self.wrong(name, f"should be {_TYPE_NAMES[kind]}")

    def required(self, name: str, kind: type[T]) -> T:
        if (value := self.optional(name, kind)) is None:
            raise self.wrong(name, "is required")
        return value

    def child(self, name: str) -> "Fields":
        return Fields(self._left.pop(name, {}), self._prefix + name)

    def children(self, name: str) -> list["Fields"]:
        items = self.optional(name, list) or []
        return [Fields(item, f"{self._prefix}{name}[{index}]") for index, item in enumerate(items)]

    def wrong(self, name: str, reason: str, code: str | None = None) -> ApiError:
        return ApiError(f"{self._prefix}{name} {reason}", param=self._prefix + name, code=code)

    def refuse_rest(self) -> None:
        for name, value in self._left.items():
            if name not in _HARMLESS and value != _NEUTRAL.get(name):
                reason = f"can only be {_NEUTRAL[name]!r}" if name in _NEUTRAL else "is not supported"
                raise self.wrong(name, reason, "unsupported_parameter")


def sampling_options(fields: Fields) -> Json:
    """`Model` checks the values."""
    options = {name: fields.raw(name) for name in _SAME_AS_OURS}
    if (penalty := fields.raw("repeat_penalty")) is not None:  # llama.cpp's name
        options["repetition_penalty"] = penalty
    biases = fields.optional("logit_bias", dict) or {}
    if not all(token.isdecimal() for token in biases):
        raise fields.wrong("logit_bias", "should have token ids as its keys")
    return options | {"logit_bias": {int(token): bias for token, bias in biases.items()}}


def thinking(fields: Fields, name: str) -> bool | int | None:
    """A reasoning effort as `think`."""
    effort = fields.optional(name, str)
    if effort is not None and effort not in _THINKING:
        raise fields.wrong(name, f"should be one of {', '.join(_THINKING)}")
    return None if effort is None else _THINKING[effort]


def answer_schema(format: Fields, *, within: str | None = None) -> Json | None:
    match format.optional("type", str):
        case None | "text":
            return None
        case "json_object":  # llama.cpp's clients put a schema here
            return format.optional("schema", dict) or {"type": "object"}
        case "json_schema":
            return (format.child(within) if within else format).required("schema", dict)
    raise format.wrong("type", "should be text, json_object or json_schema")


def tool_definition(tool: Fields, *, within: str | None = None) -> Json:
    """Only what the model should see, so that a tool makes the same prompt on every endpoint."""
    if (kind := tool.optional("type", str)) != "function":
        raise tool.wrong("type", f"is {kind!r}, and strata calls only tools of type 'function'")
    function = tool.child(within) if within else tool
    return {
        "name": function.required("name", str),
        "description": function.optional("description", str),
        "parameters": function.optional("parameters", dict),
    }
