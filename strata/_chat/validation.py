"""Checks a JSON value against the common keywords of JSON Schema, in words that a model can act on."""

import json
import operator
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

JsonSchema: TypeAlias = dict[str, Any]

JSON_TYPES: dict[Any, str] = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_SHAPES: dict[str, Any] = {
    "properties": dict,
    "required": list,
    "enum": list,
    "prefixItems": list,
    "type": str | list,
}
_BOUNDS: dict[str, tuple[tuple[type, ...], Callable[[Any, Any], bool], str]] = {
    "minimum": ((int, float), operator.ge, "be at least {}"),
    "maximum": ((int, float), operator.le, "be at most {}"),
    "exclusiveMinimum": ((int, float), operator.gt, "be more than {}"),
    "exclusiveMaximum": ((int, float), operator.lt, "be less than {}"),
    "minLength": ((str,), lambda text, bound: len(text) >= bound, "have at least {} characters"),
    "maxLength": ((str,), lambda text, bound: len(text) <= bound, "have at most {} characters"),
    "minItems": ((list,), lambda items, bound: len(items) >= bound, "have at least {} items"),
    "maxItems": ((list,), lambda items, bound: len(items) <= bound, "have at most {} items"),
}


def mismatch(value: Any, schema: Any, root: JsonSchema, where: str = "") -> str | None:
    """Why `value` does not fit `schema`, which is part of `root`; None if it does."""
    return next(_mismatches(value, schema, root, where), None)


def branches(schema: Any, root: JsonSchema, seen: tuple[str, ...] = ()) -> Iterator[JsonSchema]:
    """The alternatives that a schema offers, with references followed and at most one type each."""
    if not isinstance(schema, dict):
        if schema is not False:
            yield {}
    elif isinstance(reference := schema.get("$ref"), str) and reference not in seen:
        target: Any = root
        for key in reference.split("/")[1:]:
            target = target.get(key) if isinstance(target, dict) else None
        for branch in branches(target, root, (*seen, reference)):
            yield branch | _without(schema, "$ref")
    elif keyword := next((key for key in ("anyOf", "oneOf") if isinstance(schema.get(key), list)), None):
        for option in schema[keyword]:
            for branch in branches(option, root, seen):
                yield from branches(_without(schema, keyword) | branch, root, seen)
    elif isinstance(schema.get("type"), list):
        yield from (schema | {"type": kind} for kind in schema["type"])
    else:
        yield _without(schema, "$ref")


def subschemas(schema: Any) -> Iterator[JsonSchema]:
    """The schema and every schema inside it, each before its children are looked at."""
    if isinstance(schema, list):
        for item in schema:
            yield from subschemas(item)
    elif isinstance(schema, dict):
        yield schema
        for keyword in ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"):
            yield from subschemas(schema.get(keyword))
        for keyword in ("properties", "$defs", "definitions"):
            if isinstance(schema.get(keyword), dict):
                yield from subschemas(list(schema[keyword].values()))


def check_schema(schema: JsonSchema, where: str) -> None:
    """Refuses the mistakes that would otherwise surface only while a reply is being read."""
    for node in subschemas(schema):
        for keyword, shape in _SHAPES.items():
            if keyword in node and not isinstance(node[keyword], shape):
                raise ValueError(f"{where} is no JSON Schema: {keyword!r} cannot be {node[keyword]!r}")
        if not all(isinstance(name, str) for name in node.get("required", ())):
            raise ValueError(f"{where} is no JSON Schema: 'required' should list names")


def _mismatches(value: Any, schema: Any, root: JsonSchema, where: str) -> Iterator[str]:
    name = where or "the value"
    options = list(branches(schema, root))
    typed = [option for option in options if _has_type(value, option.get("type"))]
    if not options:
        yield f"{name} is not expected"
    elif not typed:
        kinds = " or ".join(dict.fromkeys(option["type"] for option in options))
        yield f"{name} should be of type {kinds}, not {_show(value)}"
    elif all(reasons := [next(_violations(value, option, root, where), "") for option in typed]):
        yield reasons[0]


def _violations(value: Any, schema: JsonSchema, root: JsonSchema, where: str) -> Iterator[str]:
    name = where or "the value"
    choices = [schema["const"]] if "const" in schema else schema.get("enum")
    if choices is not None and value not in choices:
        yield f"{name} should be one of {_show(choices)}, not {_show(value)}"
    for keyword, (kinds, holds, demand) in _BOUNDS.items():
        bound = schema.get(keyword)
        if type(value) in kinds and type(bound) in (int, float) and not holds(value, bound):
            yield f"{name} should {demand.format(bound)}, not {_show(value)}"
    if isinstance(value, list):
        first = schema.get("prefixItems", [])
        for index, item in enumerate(value):
            expected = first[index] if index < len(first) else schema.get("items")
            yield from _mismatches(item, expected, root, f"{where}[{index}]")
    if isinstance(value, dict):
        prefix = where and f"{where}."
        others = None if "patternProperties" in schema else schema.get("additionalProperties")
        for key, item in value.items():
            yield from _mismatches(item, schema.get("properties", {}).get(key, others), root, prefix + key)
        yield from (f"{prefix}{key} is missing" for key in schema.get("required", ()) if key not in value)


def _has_type(value: Any, kind: Any) -> bool:
    if type(value) is float and kind == "integer":
        return value.is_integer()
    if type(value) is int and kind == "number":
        return True
    return kind not in JSON_TYPES.values() or kind == JSON_TYPES.get(type(value))


def _without(schema: JsonSchema, keyword: str) -> JsonSchema:
    return {key: value for key, value in schema.items() if key != keyword}


def _show(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 200 else text[:200] + "..."
