"""Tools, from Python functions or from their JSON definitions."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from strata._chat.docstrings import parameter_description, summary
from strata._chat.hints import Describer, convert, type_hints
from strata._chat.validation import JsonSchema, check_schema, mismatch
from strata._text.messages import plain

_NAME = re.compile(r"[\w.:/-]+")  # what every call syntax can write without escaping


@dataclass(frozen=True)
class Tool:
    """`definition` has OpenAI's shape. A tool without a `function` is run by the caller."""

    definition: dict[str, Any]
    function: Callable[..., Any] | None = None
    _parameters: Mapping[str, inspect.Parameter] = field(default_factory=dict, repr=False, compare=False)

    @property
    def name(self) -> str:
        return str(self.definition["function"]["name"])

    @property
    def schema(self) -> JsonSchema:
        """Of the arguments, as one object."""
        schema = {"type": "object"} | (self.definition["function"].get("parameters") or {"properties": {}})
        return schema if self.function is None else schema | {"additionalProperties": False}

    @property
    def is_async(self) -> bool:
        return self.function is not None and any(
            map(inspect.iscoroutinefunction, (self.function, _body(self.function)))
        )

    def bind(self, arguments: Mapping[str, Any]) -> Callable[[], Any]:
        """The call, ready to make, with JSON values converted. An error's message is meant for the model."""
        if self.function is None:
            raise TypeError(f"the tool {self.name} has no function to run")
        if reason := mismatch(plain(arguments, "arguments"), self.schema, self.schema):
            raise ValueError(reason)
        named = {}
        for name, value in arguments.items():
            try:
                named[name] = convert(value, self._parameters[name].annotation)
            except (ValueError, TypeError, OverflowError) as error:
                raise ValueError(f"{name} is not valid: {error}") from error
        positional = [
            named.pop(name, parameter.default)
            for name, parameter in self._parameters.items()
            if parameter.kind is parameter.POSITIONAL_ONLY
        ]
        return partial(self.function, *positional, **named)


def as_tools(items: Iterable[Any] | None) -> tuple[Tool, ...]:
    """Each item is a function, a dict in OpenAI's shape, the `function` part of one, or a Tool."""
    if isinstance(items, str | Mapping) or not isinstance(items, Iterable | None):
        raise TypeError(f"tools should be a list, not {type(items).__name__}")
    tools: dict[str, Tool] = {}
    for index, item in enumerate(items or ()):
        tool = _as_tool(item, f"tools[{index}]")
        if not _NAME.fullmatch(tool.name):
            raise ValueError(f"tools[{index}] is named {tool.name!r}: use letters, digits, '_', '-' and '.'")
        if tool.name in tools:
            raise ValueError(f"two tools are named {tool.name!r}")
        tools[tool.name] = tool
    return tuple(tools.values())


def _as_tool(item: Any, where: str) -> Tool:
    if isinstance(item, Tool):
        return item
    if isinstance(item, Mapping):
        return _from_definition(plain(item, where), where)
    if callable(item):
        return _from_function(item)
    raise TypeError(f"{where} should be a function or a dict, not {type(item).__name__}")


def _from_definition(item: dict[str, Any], where: str) -> Tool:
    if (kind := item.pop("type", "function")) != "function":
        raise ValueError(f"{where} has type {kind!r}, and strata calls only tools of type 'function'")
    function = item.get("function", item)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(f"{where} has no name")
    function = {key: value for key, value in function.items() if value is not None}
    parameters = function.get("parameters", {})
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise ValueError(f"the parameters of {where} should be a JSON Schema of type 'object'")
    check_schema(parameters, f"{where}.parameters")
    return Tool({"type": "function", "function": function})


def _from_function(function: Callable[..., Any]) -> Tool:
    named = function.func if isinstance(function, partial) else function
    name = getattr(named, "__name__", type(named).__name__)
    docstring = inspect.getdoc(named) or inspect.getdoc(_body(function)) or ""
    hints = type_hints(_body(function))
    fixed = function.keywords if isinstance(function, partial) else {}
    parameters = {
        key: parameter.replace(annotation=hints.get(key, Any))
        for key, parameter in inspect.signature(function).parameters.items()
        if key not in fixed and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }

    describer = Describer()
    required = [key for key, parameter in parameters.items() if parameter.default is parameter.empty]
    try:
        schema = describer.record({key: value.annotation for key, value in parameters.items()}, required)
    except TypeError as error:
        raise TypeError(f"a parameter of the tool {name} cannot be described: {error}") from None
    for key, described in schema["properties"].items():
        if text := parameter_description(docstring, key):
            described["description"] = text
        if key not in required and parameters[key].default is not None:
            with suppress(TypeError, ValueError):  # a default need not be JSON data
                described["default"] = plain(parameters[key].default, key)
    definition = {"name": name, "description": summary(docstring), "parameters": describer.whole(schema)}
    return Tool({"type": "function", "function": definition}, function, parameters)


def _body(function: Any) -> Any:
    """What holds the annotations of a partial or of a callable object."""
    if isinstance(function, partial):
        return _body(function.func)
    is_plain = inspect.isroutine(function) or inspect.isclass(function) or hasattr(function, "__wrapped__")
    return function if is_plain else function.__call__
