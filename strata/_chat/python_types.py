"""Python types as JSON Schema, and JSON values as instances of those types, by pydantic.

pydantic is slow to import, so this module is imported on first use.
"""

import dataclasses
import json
import sys
import types
import typing
from collections.abc import Collection, Iterator, Mapping
from enum import Enum
from functools import cached_property
from typing import Annotated, Any, get_args, get_origin

import pydantic
import pydantic_core
import typing_extensions
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from strata._chat.schema_tree import JsonSchema, children, subschemas
from strata._support.shutdown import delays_exit
from strata._text.messages import plain

_MODEL = "x-strata-model"  # marks the schema of a pydantic model until it is tidied
_DEFINITIONS = "#/$defs/"
_FIRST_KEYWORDS = (
    "type",
    "anyOf",
    "enum",
    "format",
    "properties",
    "required",
    "prefixItems",
    "items",
    "minItems",
)
_KEY_PATTERNS = {"int": r"^-?[0-9]+$", "float": r"^-?[0-9]+(\.[0-9]+)?$", "bool": "^(true|false)$"}


class PythonType:
    """A `TypeError` says that the type has no JSON form."""

    def __init__(self, hint: Any) -> None:
        if get_origin(hint) is Collection:  # pydantic has no schema for it
            hint = types.GenericAlias(list, get_args(hint))
        self.hint = hint
        if sys.version_info < (3, 12):
            _adopt_typed_dicts(hint, set())
        try:
            self.adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(hint)
        except (pydantic.PydanticUserError, NameError) as error:
            raise _no_json_form(hint, error) from None

    @cached_property
    def _validator(self) -> pydantic_core.SchemaValidator:
        return pydantic_core.SchemaValidator(_for_json(self.adapter.core_schema))

    @delays_exit()
    def convert(self, value: Any) -> Any:
        """JSON data as an instance of the type. A `ValueError` says why it is none."""
        try:
            return self._validator.validate_json(json.dumps(value))  # strict dates come only from JSON text
        except pydantic.ValidationError as error:
            faults = [(".".join(map(str, fault["loc"])), fault["msg"]) for fault in error.errors()]
            raise ValueError("; ".join(": ".join(filter(None, fault)) for fault in faults)) from error


def describe(named: Mapping[str, PythonType]) -> tuple[dict[str, JsonSchema], JsonSchema]:
    """The schema of each type, and the `$defs`, if any, that the schema around them must have."""
    try:
        schemas, shared = pydantic.TypeAdapter.json_schemas(
            [(name, "validation", each.adapter) for name, each in named.items()], schema_generator=_Generator
        )
    except pydantic.PydanticUserError as error:
        raise _no_json_form([each.hint for each in named.values()], error) from None
    tidier = _Tidier(shared.get("$defs", {}))
    described = {
        name: tidier.tidy(schemas[name, "validation"]) | _description(each.hint)
        for name, each in named.items()
    }
    return plain(described, "the schema"), plain(tidier.definitions(described), "the schema")


def type_hints(owner: Any) -> dict[str, Any]:
    try:
        itself = {owner.__name__: owner} if isinstance(owner, type) else None
        return typing.get_type_hints(owner, localns=itself, include_extras=True)
    except NameError as error:
        raise TypeError(f"the type hints of {owner.__name__} cannot be resolved: {error}") from None


class _Generator(GenerateJsonSchema):
    """Schemas that llguidance can enforce, and that allow no key which pydantic would drop or refuse."""

    def model_schema(self, schema: Any) -> JsonSchemaValue:
        return super().model_schema(schema) | {_MODEL: True}

    def dataclass_schema(self, schema: Any) -> JsonSchemaValue:
        return _with_field_descriptions(super().dataclass_schema(schema), schema["cls"])

    def typed_dict_schema(self, schema: Any) -> JsonSchemaValue:
        return _with_field_descriptions(super().typed_dict_schema(schema), schema.get("cls"))

    def set_schema(self, schema: Any) -> JsonSchemaValue:
        return self.list_schema(schema)  # no grammar can forbid a repeat, and the set drops it anyway

    def frozenset_schema(self, schema: Any) -> JsonSchemaValue:
        return self.list_schema(schema)

    def dict_schema(self, schema: Any) -> JsonSchemaValue:
        described = super().dict_schema(schema)
        if pattern := _KEY_PATTERNS.get(schema.get("keys_schema", {}).get("type")):
            described["propertyNames"] = {"pattern": pattern}
        return described

    def decimal_schema(self, schema: Any) -> JsonSchemaValue:
        described = super().decimal_schema(schema)
        for option in described.get("anyOf", ()):
            if option.get("type") == "string":
                option["pattern"] = _KEY_PATTERNS["float"]  # pydantic's own has a lookahead
        return described


class _Tidier:
    """Shortens what pydantic writes, as it all goes into the prompt. A pydantic model keeps its own form.

    Titles go, and a class is written in place unless it contains itself.
    """

    def __init__(self, definitions: dict[str, JsonSchema]) -> None:
        self._definitions = definitions
        self._models = {name for name, schema in definitions.items() if schema.pop(_MODEL, False)}
        self._recursive = {name for name, schema in definitions.items() if name in self._reached(schema)}

    def tidy(self, schema: JsonSchema) -> JsonSchema:
        """Changes `schema` in place, and returns it."""
        name = schema.get("$ref", "").removeprefix(_DEFINITIONS)
        if name in self._definitions and name not in self._recursive:
            del schema["$ref"]
            notes = self.tidy(dict(schema))
            schema.clear()
            schema |= self._definition(name) | notes
            return schema
        for keyword in ("title", "default", "discriminator", _MODEL):
            schema.pop(keyword, None)
        for keyword in ("items", "additionalProperties"):
            if schema.get(keyword) in ({}, True):
                del schema[keyword]
        if schema.get("format") == "path":  # any string is one
            del schema["format"]
        if "const" in schema:
            schema["enum"] = [schema.pop("const")]
        for child in children(schema):
            self.tidy(child)
        ordered = {keyword: schema[keyword] for keyword in _FIRST_KEYWORDS if keyword in schema} | schema
        schema.clear()
        schema |= ordered
        return schema

    def definitions(self, schemas: Mapping[str, JsonSchema]) -> JsonSchema:
        """What the tidied schemas still refer to."""
        for name in self._recursive:
            self._definitions[name] = self._definition(name)
        reached = self._reached({"properties": dict(schemas)})
        kept = {name: schema for name, schema in self._definitions.items() if name in reached}
        return {"$defs": kept} if kept else {}

    def _definition(self, name: str) -> JsonSchema:
        schema: JsonSchema = plain(self._definitions[name], "the schema")
        if name in self._models:
            return schema
        schema.pop("description", None)  # a class's docstring is written for programmers
        if "properties" in schema:
            schema.setdefault("required", [])
            schema.setdefault("additionalProperties", False)
        return self.tidy(schema)

    def _reached(self, schema: JsonSchema) -> set[str]:
        reached: set[str] = set()
        waiting = [schema]
        while waiting:
            for node in subschemas(waiting.pop()):
                name = node.get("$ref", "").removeprefix(_DEFINITIONS)
                if name in self._definitions and name not in reached:
                    reached.add(name)
                    waiting.append(self._definitions[name])
        return reached


def _for_json(schema: Any) -> Any:
    """A copy of a core schema in which `Literal[Colour.RED]` takes the member's value,
    and an `Iterable` is a list, which is checked before the tool runs and can be read twice.
    """
    if type(schema) in (list, tuple):
        return type(schema)(map(_for_json, schema))
    if type(schema) is not dict:
        return schema
    if schema.get("type") == "generator":
        schema = schema | {"type": "list"}
    if schema.get("type") != "literal":
        return {key: _for_json(item) for key, item in schema.items()}
    members = [member for member in schema["expected"] if isinstance(member, Enum)]

    def member_of(value: Any) -> Any:
        return next((member for member in members if member.value == value), value)

    if not members or "ref" in schema:
        return schema
    return pydantic_core.core_schema.no_info_before_validator_function(member_of, schema)


def _no_json_form(hint: Any, error: Exception) -> TypeError:
    reason = str(error).split(". ")[0].splitlines()[0]
    return TypeError(
        f"{hint!r} has no JSON form: use JSON's types, an Enum, a dataclass or a model ({reason})"
    )


def _description(hint: Any) -> JsonSchema:
    """pydantic passes over a plain string in `Annotated`."""
    origin = get_origin(hint)
    if origin is Annotated and (notes := [note for note in get_args(hint)[1:] if isinstance(note, str)]):
        return {"description": notes[-1]}
    if origin in (Annotated, typing.Union, types.UnionType, typing.Required, typing.NotRequired):
        return next(filter(None, map(_description, get_args(hint))), {})
    return {}


def _with_field_descriptions(schema: JsonSchema, owner: Any) -> JsonSchema:
    for name, hint in _fields(owner).items():
        if name in schema.get("properties", {}):
            schema["properties"][name] |= _description(hint)
    return schema


def _fields(hint: Any) -> dict[str, Any]:
    """Of a dataclass or a TypedDict. Hints that cannot be resolved here are left for pydantic to judge."""
    if not (dataclasses.is_dataclass(hint) or typing_extensions.is_typeddict(hint)):
        return {}
    try:
        return type_hints(hint)
    except TypeError:
        return {}


def _adopt_typed_dicts(hint: Any, seen: set[int]) -> None:
    """Before Python 3.12 pydantic refuses `typing.TypedDict`, so each is pointed to a twin that it takes."""
    if isinstance(hint, type):
        if id(hint) in seen:
            return
        seen.add(id(hint))
    if typing.is_typeddict(hint) and not hasattr(hint, "__get_pydantic_core_schema__"):
        make_twin: Any = typing_extensions.TypedDict
        twin = make_twin(hint.__name__, dict(_marked_fields(hint)))
        hint.__get_pydantic_core_schema__ = staticmethod(lambda _, handler: handler.generate_schema(twin))
    for inner in (*get_args(hint), *_fields(hint).values()):
        _adopt_typed_dicts(inner, seen)


def _marked_fields(typed_dict: Any) -> Iterator[tuple[str, Any]]:
    for name, hint in type_hints(typed_dict).items():
        is_marked = get_origin(hint) in (typing.Required, typing.NotRequired)
        yield name, hint if is_marked or name in typed_dict.__required_keys__ else typing.NotRequired[hint]
