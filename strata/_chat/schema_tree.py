"""Ways to walk a JSON Schema."""

from collections.abc import Iterator
from typing import Any, TypeAlias
from urllib.parse import unquote

JsonSchema: TypeAlias = dict[str, Any]

MOST_BRANCHES = 4096  # far more than a schema lists, but `allOf` multiplies them without end

# The keywords that hold a schema or a list of them, and those that hold schemas by name.
_NESTING = (
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
    *("anyOf", "oneOf", "allOf", "not", "if", "then", "else"),
)
_NAMING = ("properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions")


def children(schema: JsonSchema) -> Iterator[JsonSchema]:
    """The schemas directly inside this one."""
    nested = [schema.get(keyword) for keyword in _NESTING]
    nested += [list(schema[keyword].values()) for keyword in _NAMING if isinstance(schema.get(keyword), dict)]
    for item in nested:
        for child in item if isinstance(item, list) else [item]:
            if isinstance(child, dict):
                yield child


def subschemas(schema: JsonSchema) -> Iterator[JsonSchema]:
    """The schema and every schema inside it. Each may be changed before its children are looked at."""
    yield schema
    for child in children(schema):
        yield from subschemas(child)


def branches(schema: Any, root: JsonSchema, seen: tuple[str, ...] = ()) -> Iterator[JsonSchema]:
    """The alternatives that a schema offers, each with one type at most and no `$ref` or `allOf` on top."""
    if not isinstance(schema, dict):
        if schema is not False:
            yield {}
    elif "$ref" in schema:
        reference = schema["$ref"]
        target = None if reference in seen else _follow(reference, root)
        for branch in branches(target, root, (*seen, reference)):
            yield from branches(_merged(branch, _without(schema, "$ref")), root, seen)
    elif "allOf" in schema:
        yield from _all_of(_without(schema, "allOf"), schema["allOf"], root, seen)
    elif keyword := next((key for key in ("anyOf", "oneOf") if key in schema), None):
        for option in schema[keyword]:
            yield from _all_of(_without(schema, keyword), [option], root, seen)
    elif isinstance(schema.get("type"), list):
        yield from (schema | {"type": kind} for kind in schema["type"])
    else:
        yield schema


def _all_of(
    base: JsonSchema, parts: list[Any], root: JsonSchema, seen: tuple[str, ...]
) -> Iterator[JsonSchema]:
    if not parts:
        yield from branches(base, root, seen)
        return
    for branch in branches(parts[0], root, seen):
        yield from _all_of(_merged(base, branch), parts[1:], root, seen)


def _merged(first: JsonSchema, second: JsonSchema) -> JsonSchema:
    """Close to what both demand: where they set the same keyword otherwise, the second's stands."""
    merged = first | second
    if "required" in first and "required" in second:
        merged["required"] = list(dict.fromkeys([*first["required"], *second["required"]]))
    if "properties" in first and "properties" in second:
        merged["properties"] = first["properties"] | second["properties"]
        for key in first["properties"].keys() & second["properties"].keys():
            merged["properties"][key] = {"allOf": [first["properties"][key], second["properties"][key]]}
    return merged


def _follow(reference: str, root: JsonSchema) -> Any:
    """What a JSON pointer leads to. Any other reference counts as allowing everything."""
    if reference != "#" and not reference.startswith("#/"):
        return None
    target: Any = root
    for part in unquote(reference).split("/")[1:]:
        key = part.replace("~1", "/").replace("~0", "~")
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        target = target.get(key) if isinstance(target, dict) else None
    return target


def _without(schema: JsonSchema, keyword: str) -> JsonSchema:
    return {key: value for key, value in schema.items() if key != keyword}
