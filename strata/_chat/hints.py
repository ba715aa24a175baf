"""Python type hints as JSON Schema, and JSON values as instances of those hints."""

import dataclasses
import json
from collections import abc
from collections.abc import Callable, Iterable, Mapping
from datetime import date, datetime, time
from enum import Enum
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NotRequired, Required, Union, get_args, get_origin, get_type_hints
from uuid import UUID

from typing_extensions import is_typeddict

from strata._chat.validation import JSON_TYPES, JsonSchema, mismatch
from strata._text.messages import plain

_ARRAYS = (list, tuple, set, frozenset, abc.Sequence, abc.Set, abc.Collection, abc.Iterable)
_OBJECTS = (dict, abc.Mapping)
_STRINGS: dict[Any, tuple[JsonSchema, Callable[[str], Any]]] = {
    date: ({"format": "date"}, date.fromisoformat),
    datetime: ({"format": "date-time"}, datetime.fromisoformat),
    time: ({"format": "time"}, time.fromisoformat),
    UUID: ({"format": "uuid"}, UUID),
    Path: ({}, Path),
}
# The attributes of pydantic's `Field` and of annotated-types, and their keywords.
_NOTES = {
    "description": "description",
    "pattern": "pattern",
    "ge": "minimum",
    "le": "maximum",
    "gt": "exclusiveMinimum",
    "lt": "exclusiveMaximum",
    "min_length": "min{}",
    "max_length": "max{}",
}


class Describer:
    """Writes one schema. Classes are written in place, unless they contain themselves."""

    def __init__(self) -> None:
        self._definitions: dict[str, JsonSchema] = {}
        self._open: dict[type, bool] = {}  # whether each class being described has met itself

    def whole(self, schema: JsonSchema) -> JsonSchema:
        return schema | {"$defs": self._definitions} if self._definitions else schema

    def record(self, hints: Mapping[str, Any], required: Iterable[str]) -> JsonSchema:
        properties = {name: self.describe(hint) for name, hint in hints.items()}
        return {"type": "object", "properties": properties, "required": list(required)}

    def describe(self, hint: Any) -> JsonSchema:
        kind, members = _split(hint)
        if kind is Any or kind is object:
            return {}
        if kind is Annotated:
            return _annotate(self.describe(members[0]), members[1:])
        if kind is Union:
            return {"anyOf": [self.describe(member) for member in members]}
        if kind is Literal or _is_enum(kind):
            values = plain([_enum_value(member) for member in members or kind], f"a value of {hint}")
            types = {JSON_TYPES[type(value)] for value in values}
            return ({"type": types.pop()} if len(types) == 1 else {}) | {"enum": values}
        if kind is tuple and members and members[-1] is not ...:
            items = [self.describe(member) for member in members]
            return {"type": "array", "prefixItems": items, "minItems": len(items), "maxItems": len(items)}
        if kind in _ARRAYS:
            return {"type": "array"} | ({"items": self.describe(members[0])} if members else {})
        if kind in _OBJECTS:
            return {"type": "object"} | (
                {"additionalProperties": self.describe(members[1])} if members else {}
            )
        if kind in JSON_TYPES:
            return {"type": JSON_TYPES[kind]}
        if kind in _STRINGS:
            return {"type": "string"} | _STRINGS[kind][0]
        if hasattr(kind, "model_json_schema"):
            schema: JsonSchema = plain(kind.model_json_schema(), f"the schema of {kind.__name__}")
            self._definitions |= schema.pop("$defs", {})
            return schema
        if isinstance(kind, type) and (dataclasses.is_dataclass(kind) or is_typeddict(kind)):
            return self._describe_class(kind)
        raise TypeError(f"{hint!r} has no JSON form: use JSON's types, an Enum, a dataclass or a model")

    def _describe_class(self, kind: type) -> JsonSchema:
        reference = {"$ref": f"#/$defs/{kind.__name__}"}
        if kind in self._open:
            self._open[kind] = True
            return reference
        self._open[kind] = False
        schema = self.record(*_fields(kind)) | {"additionalProperties": False}
        if not self._open.pop(kind):
            return schema
        self._definitions[kind.__name__] = schema
        return reference


def schema_of(hint: Any) -> JsonSchema:
    describer = Describer()
    return describer.whole(describer.describe(hint))


def convert(value: Any, hint: Any) -> Any:
    """`value`, which fits the schema of `hint`, as an instance of it."""
    kind, members = _split(hint)
    if kind is Annotated:
        return convert(value, members[0])
    if kind is Union:
        return _convert_union(value, members)
    if kind is Literal:
        return next(member for member in members if _enum_value(member) == value)
    if kind is tuple and members and members[-1] is not ...:
        return tuple(map(convert, value, members))
    if kind in _ARRAYS:
        items = [convert(item, members[0]) for item in value] if members else value
        return {tuple: tuple, set: set, abc.Set: set, frozenset: frozenset}.get(kind, list)(items)
    if kind in _OBJECTS and members:
        return {convert(key, members[0]): convert(item, members[1]) for key, item in value.items()}
    if kind in (int, float) or _is_enum(kind):
        return kind(value)
    if kind in _STRINGS:
        return _STRINGS[kind][1](value)
    if hasattr(kind, "model_validate_json"):  # strict models take dates and tuples only from JSON text
        return kind.model_validate_json(json.dumps(value))
    if dataclasses.is_dataclass(kind) or is_typeddict(kind):
        hints, _ = _fields(kind)
        return kind(**{name: convert(item, hints[name]) for name, item in value.items()})
    return value


def _convert_union(value: Any, members: tuple[Any, ...]) -> Any:
    if type(value) in members:
        return value
    failure = ValueError(f"{value!r} has none of the expected types")
    for member in members:
        schema = schema_of(member)
        if not mismatch(value, schema, schema):
            try:
                return convert(value, member)
            except ValueError as error:
                failure = error
    raise failure


def _split(hint: Any) -> tuple[Any, tuple[Any, ...]]:
    """A hint's class or special form, and its arguments, with every alias seen through."""
    kind = get_origin(hint) or hint
    if kind in (Required, NotRequired):
        return _split(get_args(hint)[0])
    for alias in ("__supertype__", "__value__"):  # NewType, and the `type` statement
        if hasattr(kind, alias):
            return _split(getattr(kind, alias))
    return NoneType if kind is None else Union if kind is UnionType else kind, get_args(hint)


def _fields(kind: Any) -> tuple[dict[str, Any], list[str]]:
    """The hints of a dataclass or TypedDict, and which names are required."""
    hints = type_hints(kind)
    if is_typeddict(kind):  # `__required_keys__` cannot see into postponed annotations
        marks = {name: get_origin(hint) for name, hint in hints.items()}
        usual = kind.__required_keys__
        return hints, [
            n for n, mark in marks.items() if mark is Required or (n in usual and mark is not NotRequired)
        ]
    fields = [field for field in dataclasses.fields(kind) if field.init]
    required = [f.name for f in fields if f.default is f.default_factory is dataclasses.MISSING]
    return {field.name: hints[field.name] for field in fields}, required


def type_hints(owner: Any) -> dict[str, Any]:
    try:
        itself = {owner.__name__: owner} if isinstance(owner, type) else None
        return get_type_hints(owner, localns=itself, include_extras=True)
    except NameError as error:
        raise TypeError(f"the type hints of {owner.__name__} cannot be resolved: {error}") from None


def _annotate(schema: JsonSchema, notes: Iterable[Any]) -> JsonSchema:
    unit = "Items" if schema.get("type") == "array" else "Length"
    for note in notes:
        if isinstance(note, str):
            schema["description"] = note
        for attribute, keyword in _NOTES.items():
            if isinstance(value := getattr(note, attribute, None), str | int | float):
                schema[keyword.format(unit)] = value
        _annotate(schema, getattr(note, "metadata", ()))
    return schema


def _is_enum(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Enum)


def _enum_value(member: Any) -> Any:
    return member.value if isinstance(member, Enum) else member
