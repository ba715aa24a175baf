"""Checks JSON values with jsonschema, and says what is wrong in words that a model can act on.

jsonschema is slow to import, so this module is imported on first use.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from fractions import Fraction
from functools import cache, lru_cache
from typing import Any

import jsonschema
import pydantic_core
import referencing
from jsonschema import ValidationError
from jsonschema.exceptions import UnknownType
from referencing.exceptions import Unresolvable
from referencing.jsonschema import specification_with

from strata._chat.schema_tree import JsonSchema, subschemas

# Newest first. A schema that names no draft is read by the first that accepts it.
_DRAFTS: tuple[Any, ...] = (
    jsonschema.Draft202012Validator,
    jsonschema.Draft201909Validator,
    jsonschema.Draft4Validator,
)
_ANNOTATIONS = ("title", "description", "examples", "deprecated")  # no check depends on their shape
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_DEMANDS = {
    "minimum": "be at least {}",
    "maximum": "be at most {}",
    "exclusiveMinimum": "be more than {}",
    "exclusiveMaximum": "be less than {}",
    "multipleOf": "be a multiple of {}",
    "minLength": "have at least {} characters",
    "maxLength": "have at most {} characters",
    "minItems": "have at least {} items",
    "maxItems": "have at most {} items",
    "pattern": "match the pattern {}",
    "enum": "be one of {}",
    "const": "be {}",
}
_SHOWN = 200  # characters of a value in a message: enough to recognise it
_CACHED = 512  # schemas and patterns: an agent sends the same few dozen tools with every request

_Keyword = Callable[[Any, Any, Any, JsonSchema], Iterator[ValidationError]]
# What each reference has made of each part of the value. The part is kept, so that its id stays its own.
_verdicts: ContextVar[dict[tuple[int, int], tuple[Any, ValidationError | None]]] = ContextVar("verdicts")


class Validator:
    """Immutable. A `ValueError` says why `schema` is no JSON Schema that can be checked here."""

    def __init__(self, schema: JsonSchema) -> None:
        draft = _draft_of(schema)
        schema = json.loads(json.dumps(schema))
        for node in subschemas(schema):
            node.pop("$schema", None)  # on meeting it, jsonschema would go back to its own keywords
            for pattern in (node.get("pattern", ""), *node.get("patternProperties", ())):
                _matcher(pattern)
        resource = specification_with(draft.ID_OF(draft.META_SCHEMA)).create_resource(schema)
        # An empty registry, as the default one downloads what a `$ref` names.
        registry: referencing.Registry[Any] = referencing.Registry()
        targets = {id(target): target for target in _targets(resource, registry.resolver_with_root(resource))}
        for target in targets.values():  # a `$ref` may lead to a place where no draft expects a schema
            if fault := _schema_fault(draft, target):
                raise ValueError(fault)
        self._validator = _extended(draft)(schema, registry=registry)

    def mismatch(self, value: Any) -> str | None:
        """Why `value` does not fit the schema; None if it does."""
        fault = _first_fault(self._validator, value)
        return None if fault is None else _explain(fault)

    def best_of(self, values: list[Any], part: JsonSchema) -> Any:
        """The first value that fits this part of the schema, or else has its type, or else the first."""
        validator = self._validator.evolve(schema=part)

        def distance(value: Any) -> tuple[bool, bool]:
            fault = _first_fault(validator, value)
            return (
                fault is not None,
                fault is not None and fault.validator == "type" and not fault.absolute_path,
            )

        return min(values, key=distance)


def _first_fault(validator: Any, value: Any) -> ValidationError | None:
    token = _verdicts.set({})
    try:
        error = next(validator.iter_errors(value), None)
    except (RecursionError, ValueError, re.error, Unresolvable) as failure:
        return ValidationError(f"it cannot be checked: {failure}")
    finally:
        _verdicts.reset(token)
    return None if error is None else _cause(error)


@lru_cache(_CACHED)
def validator_of(schema_text: str) -> Validator:
    return Validator(json.loads(schema_text))


def _draft_of(schema: JsonSchema) -> Any:
    named = jsonschema.validators.validator_for(schema, default=_DRAFTS[0]) if _names_draft(schema) else None
    faults = []
    for draft in dict.fromkeys(filter(None, (named, *_DRAFTS))):
        fault = _schema_fault(draft, schema)
        if fault is None:
            return draft
        faults.append(fault)
    raise ValueError(faults[0])


def _schema_fault(draft: Any, schema: Any) -> str | None:
    if isinstance(schema, bool):
        return None
    errors = draft(draft.META_SCHEMA, registry=referencing.Registry()).iter_errors(schema)
    fault = next((error for error in map(_cause, errors) if not _is_harmless(error)), None)
    if fault is None:
        return None
    path = list(fault.absolute_path)
    keyword = next((step for step in reversed(path) if isinstance(step, str)), "it")
    return f"{keyword!r} cannot be {_show(fault.instance)} (at {_place(path)})"


def _names_draft(schema: JsonSchema) -> bool:
    return isinstance(schema.get("$schema"), str) and "draft-03" not in schema["$schema"]


def _is_harmless(error: ValidationError) -> bool:
    """Real tools have slips like `"description": null`, `"type": "any"` or a key required twice."""
    keyword, holder = [*reversed(error.absolute_path), None, None][:2]
    if error.validator in ("enum", "uniqueItems") or (keyword == "required" and error.instance == []):
        return isinstance(error.instance, str | list)
    return keyword in _ANNOTATIONS and holder != "properties"


def _targets(resource: referencing.Resource[Any], resolver: Any) -> Iterator[Any]:
    """What each `$ref` leads to."""
    if isinstance(resource.contents, dict) and "$ref" in resource.contents:
        reference = resource.contents["$ref"]
        try:
            target = resolver.lookup(reference).contents
        except (Unresolvable, ValueError, TypeError, AttributeError):
            target = None
        if not isinstance(target, dict | bool):
            raise ValueError(f"the $ref {reference!r} leads to no part of it, and nothing else is fetched")
        yield target
    for child in resource.subresources():
        if isinstance(child.contents, dict):
            yield from _targets(child, resolver.in_subresource(child))


@cache
def _extended(draft: Any) -> Any:
    keywords = {name: _remembered(draft.VALIDATORS[name]) for name in _REFERENCES if name in draft.VALIDATORS}
    keywords |= {"type": _type, "pattern": _pattern, "multipleOf": _multiple_of}
    return jsonschema.validators.extend(draft, keywords)  # type: ignore[no-untyped-call]


def _remembered(follow: _Keyword) -> _Keyword:
    """Each branch of a recursive `anyOf` checks the same children again, which takes exponential time."""

    def keyword(validator: Any, reference: Any, value: Any, schema: JsonSchema) -> Iterator[ValidationError]:
        verdicts = _verdicts.get()
        key = (id(value), id(schema))
        if key not in verdicts:
            errors = list(follow(validator, reference, value, schema))
            verdicts[key] = (value, _cause(errors[0]) if errors else None)
        if cause := verdicts[key][1]:
            yield ValidationError(  # a new one each time, since its path grows as it is passed up
                cause.message,
                validator=cause.validator,
                validator_value=cause.validator_value,
                instance=cause.instance,
                schema=cause.schema,
                path=cause.absolute_path,
            )

    return keyword


def _type(validator: Any, kinds: Any, value: Any, schema: JsonSchema) -> Iterator[ValidationError]:
    try:
        if not any(validator.is_type(value, kind) for kind in _listed(kinds)):
            yield ValidationError("has another type")
    except UnknownType:  # such as "any"
        return


def _pattern(validator: Any, pattern: str, value: Any, schema: JsonSchema) -> Iterator[ValidationError]:
    if isinstance(value, str) and not _matcher(pattern)(value):
        yield ValidationError("does not match")


def _multiple_of(validator: Any, step: float, value: Any, schema: JsonSchema) -> Iterator[ValidationError]:
    """By the decimal digits: in binary, 0.3 is no multiple of 0.1."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError("is no multiple")


@lru_cache(_CACHED)
def _matcher(pattern: str) -> Callable[[str], Any]:
    """Rust's engine takes linear time and knows `\\p{L}`, but only Python's has lookaround."""
    try:
        schema = pydantic_core.core_schema.str_schema(pattern=pattern, regex_engine="rust-regex")
        return pydantic_core.SchemaValidator(schema).isinstance_python
    except pydantic_core.SchemaError:
        try:
            return re.compile(pattern).search
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"the pattern {pattern!r} is not valid: {error}") from None


def _cause(error: ValidationError) -> ValidationError:
    """Of the alternatives that all failed, the fault of the one that the value came nearest to."""
    if not error.context:
        return error
    faults: dict[Any, list[ValidationError]] = {}
    for fault in error.context:
        faults.setdefault(next(iter(fault.relative_schema_path), None), []).append(_cause(fault))
    depth = len(error.absolute_path)

    def has_other_type(causes: list[ValidationError]) -> bool:
        return causes[0].validator == "type" and len(causes[0].absolute_path) == depth

    def has_other_tag(causes: list[ValidationError]) -> bool:
        return any(c.validator in ("const", "enum") and len(c.absolute_path) == depth + 1 for c in causes)

    nearest = min(faults.values(), key=lambda c: (has_other_type(c), has_other_tag(c), len(c)))
    if has_other_type(nearest):
        kinds = [kind for causes in faults.values() for kind in _listed(causes[0].validator_value)]
        nearest[0].validator_value = list(dict.fromkeys(kinds))
    return nearest[0]


def _explain(error: ValidationError) -> str:
    path = list(error.absolute_path)
    keyword = str(error.validator)
    demand: Any = error.validator_value
    value: Any = error.instance
    schema: Any = error.schema
    if keyword == "type":
        return f"{_place(path)} should be of type {' or '.join(_listed(demand))}, not {_show(value)}"
    if keyword in _DEMANDS:
        shown = demand if keyword == "pattern" else _show(demand)
        return f"{_place(path)} should {_DEMANDS[keyword].format(shown)}, not {_show(value)}"
    if keyword == "required":
        missing = next(key for key in demand if key not in value)
        return f"{_place([*path, missing])} is missing"
    if keyword == "additionalProperties" and "patternProperties" not in schema:
        extra = next(key for key in value if key not in schema.get("properties", {}))
        return f"{_place([*path, extra])} is not expected"
    return f"{_place(path)} does not fit its schema: {error.message[:_SHOWN]}"


def _listed(kinds: Any) -> list[str]:
    return kinds if isinstance(kinds, list) else [kinds]


def _place(path: list[Any]) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)
    return "".join(steps).removeprefix(".") or "the value"


def _show(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _SHOWN else text[:_SHOWN] + "..."
