"""Tools, from Python functions or from their JSON definitions."""

import copy
import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeAlias

from strata._chat.schema import checked
from strata._chat.schema_tree import MOST_BRANCHES, JsonSchema, branches, subschemas
from strata._text.messages import plain

if TYPE_CHECKING:
    from strata._chat.python_types import PythonType
    from strata._chat.validation import Validator

_NAME = re.compile(r"[\w.:/-]+")  # what every call syntax can write without escaping
_SCHEMA_KEYS = ("parameters", "inputSchema", "input_schema")  # OpenAI's, MCP's and Anthropic's
_LIKE_A_SCHEMA_KEY = re.compile(r"schema|param|^arg|^inputs?$|^properties$", re.IGNORECASE)
_ABOUT_THE_RESULT = re.compile(r"output|return|response|result", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Tool:
    """A tool whose `parameters` are given as a JSON Schema.

    `function`, sync or async, is called with the arguments as keywords once they fit that schema.
    """

    name: str
    description: str
    parameters: Mapping[str, Any]
    function: Callable[..., Any]


ToolLike: TypeAlias = Callable[..., Any] | Tool | Mapping[str, Any]


@dataclass(frozen=True)
class CheckedTool:
    """Any kind of tool. `definition` has OpenAI's shape. A tool without a `function` is run by the caller."""

    definition: dict[str, Any]
    function: Callable[..., Any] | None = None
    _parameters: Mapping[str, inspect.Parameter] = field(default_factory=dict, repr=False, compare=False)
    _types: Mapping[str, "PythonType"] | None = field(
        default=None, repr=False, compare=False
    )  # if it has hints

    @property
    def name(self) -> str:
        return str(self.definition["function"]["name"])

    @cached_property
    def schema(self) -> JsonSchema:
        """Of the arguments, as one object."""
        schema = {"type": "object"} | (self.definition["function"].get("parameters") or {"properties": {}})
        if self._types is None:
            return schema
        # pydantic would drop a misspelt key, and the function would get that field's default.
        schema = copy.deepcopy(schema)
        for node in subschemas(schema):
            if "properties" in node:
                node.setdefault("additionalProperties", False)
        return schema

    @cached_property
    def forms(self) -> list[JsonSchema]:
        """The alternatives that `schema` offers. Most tools have one."""
        return list(islice(branches(self.schema, self.schema), MOST_BRANCHES))

    @cached_property
    def validator(self) -> "Validator":
        return checked(self.schema, f"the schema of the tool {self.name}")

    @property
    def is_async(self) -> bool:
        return self.function is not None and any(
            map(inspect.iscoroutinefunction, (self.function, _body(self.function)))
        )

    def bind(self, arguments: Mapping[str, Any]) -> Callable[[], Any]:
        """The call, ready to make, with JSON values converted. An error's message is meant for the model."""
        if self.function is None:
            raise TypeError(f"the tool {self.name} has no function to run")
        if reason := self.validator.mismatch(plain(arguments, "arguments")):
            raise ValueError(reason)
        if self._types is None:
            return partial(self.function, **arguments)
        named = {}
        for name, value in arguments.items():
            try:
                named[name] = self._types[name].convert(value)
            except (ValueError, TypeError, OverflowError) as error:
                raise ValueError(f"{name} is not valid: {error}") from error
        positional = [
            named.pop(name, parameter.default)
            for name, parameter in self._parameters.items()
            if parameter.kind is parameter.POSITIONAL_ONLY
        ]
        return partial(self.function, *positional, **named)


def as_tools(items: Iterable[Any] | None) -> tuple[CheckedTool, ...]:
    """Each item is a function, a `Tool`, or a definition in the shape of OpenAI, MCP or Anthropic."""
    if isinstance(items, str | Mapping) or not isinstance(items, Iterable | None):
        raise TypeError(f"tools should be a list, not {type(items).__name__}")
    tools: dict[str, CheckedTool] = {}
    for index, item in enumerate(items or ()):
        tool = _as_tool(item, f"tools[{index}]")
        if not _NAME.fullmatch(tool.name):
            raise ValueError(f"tools[{index}] is named {tool.name!r}: use letters, digits, '_', '-' and '.'")
        if tool.name in tools:
            raise ValueError(f"two tools are named {tool.name!r}")
        tools[tool.name] = tool
    return tuple(tools.values())


def _as_tool(item: Any, where: str) -> CheckedTool:
    if isinstance(item, CheckedTool):
        return item
    if isinstance(item, Tool):
        if not callable(item.function):
            raise TypeError(f"{where}.function should be a function, not {type(item.function).__name__}")
        fields = {"name": item.name, "description": item.description, "parameters": item.parameters}
        return CheckedTool(_from_definition(plain(fields, where), where).definition, item.function)
    if isinstance(item, Mapping) or (hasattr(item, "model_dump") and not callable(item)):
        return _from_definition(plain(item, where), where)
    if callable(item):
        return _from_function(item)
    raise TypeError(f"{where} should be a function, a Tool or a dict, not {type(item).__name__}")


def _from_definition(item: dict[str, Any], where: str) -> CheckedTool:
    kind = item.pop("type", None) or "function"
    if kind != "function" and not (kind == "custom" and "input_schema" in item):
        raise ValueError(f"{where} has type {kind!r}, and strata calls only tools of type 'function'")
    function = item.get("function", item)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(f"{where} has no name")
    if function is not item:
        _refuse_stray_schemas(item, ("function",), where)
    function = {key: value for key, value in function.items() if value is not None}
    _refuse_stray_schemas(function, _SCHEMA_KEYS, where)
    given = [key for key in _SCHEMA_KEYS if key in function]
    if any(function[key] != function[given[0]] for key in given):
        raise ValueError(f"{where} has both {' and '.join(given)}, and they differ")
    function = {"parameters" if key in given else key: value for key, value in function.items()}
    parameters = function.get("parameters", {})
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise ValueError(f"the parameters of {where} should be a JSON Schema of type 'object'")
    tool = CheckedTool({"type": "function", "function": function})
    checked(tool.schema, f"{where}.parameters")
    return tool


def _refuse_stray_schemas(fields: dict[str, Any], known: tuple[str, ...], where: str) -> None:
    """To pass over one would leave the tool with no parameters."""
    for key, value in fields.items():
        if key in known or not value or _ABOUT_THE_RESULT.search(key):
            continue
        has_the_shape = isinstance(value, dict) and ("properties" in value or value.get("type") == "object")
        if has_the_shape or _LIKE_A_SCHEMA_KEY.search(key):
            raise ValueError(
                f"{where} has {key!r}, which strata does not read there: "
                f"put the schema beside the tool's name, as one of {', '.join(_SCHEMA_KEYS)}"
            )


def _from_function(function: Callable[..., Any]) -> CheckedTool:
    from strata._chat.python_types import PythonType, describe, type_hints

    named = function.func if isinstance(function, partial) else function
    name = getattr(named, "__name__", type(named).__name__)
    summary, descriptions = _read_docstring(inspect.getdoc(named) or inspect.getdoc(_body(function)) or "")
    hints = type_hints(_body(function))
    fixed = function.keywords if isinstance(function, partial) else {}
    parameters = {
        key: parameter
        for key, parameter in inspect.signature(function).parameters.items()
        if key not in fixed and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }
    try:
        types = {key: PythonType(hints.get(key, Any)) for key in parameters}
        properties, definitions = describe(types)
    except TypeError as error:
        raise TypeError(f"a parameter of the tool {name} cannot be described: {error}") from None

    required = [key for key, parameter in parameters.items() if parameter.default is parameter.empty]
    for key, described in properties.items():
        if key in descriptions:
            described["description"] = descriptions[key]
        if key not in required and parameters[key].default is not None:
            with suppress(TypeError, ValueError):  # a default need not be JSON data
                described["default"] = plain(parameters[key].default, key)
    schema = {"type": "object", "properties": properties, "required": required} | definitions
    definition = {"name": name, "description": summary, "parameters": schema}
    tool = CheckedTool({"type": "function", "function": definition}, function, parameters, types)
    checked(tool.schema, f"the schema of the tool {name}")
    return tool


def _read_docstring(text: str) -> tuple[str, dict[str, str]]:
    """What it says before its sections, and of each parameter."""
    import docstring_parser

    try:
        docstring = docstring_parser.parse(text)
    except (docstring_parser.ParseError, IndexError):  # the second for some fields with no name
        return text, {}
    descriptions = {
        parameter.arg_name: " ".join(parameter.description.split())
        for parameter in docstring.params
        if parameter.description
    }
    return (docstring.description or "").strip(), descriptions


def _body(function: Any) -> Any:
    """What holds the annotations of a partial or of a callable object."""
    if isinstance(function, partial):
        return _body(function.func)
    is_plain = inspect.isroutine(function) or inspect.isclass(function) or hasattr(function, "__wrapped__")
    return function if is_plain else function.__call__
