"""Values as Gemma 4 writes them, and grammars for those that fit a schema."""

import json
from typing import Any

from strata._chat.lark import Lark, either, literal
from strata._chat.schema_tree import JsonSchema
from strata._chat.syntaxes.bare_grammar import bounded_branches, value_grammar
from strata._chat.tools import CheckedTool
from strata._text.guard import Marker

QUOTE = '<|"|>'
_BARE_KEY = r"/[A-Za-z_][A-Za-z0-9_.-]{0,63}/"
_TYPES = ("string", "number", "boolean", "null", "array", "object")


def write_value(value: Any) -> list[str]:
    """The parts of a `MarkedText`."""
    if isinstance(value, str):
        return [Marker(QUOTE), value, Marker(QUOTE)]
    if isinstance(value, dict):
        items = [[",", f"{key}:", *write_value(item)] for key, item in value.items()]
    elif isinstance(value, list):
        items = [[",", *write_value(item)] for item in value]
    else:
        return [json.dumps(value)]
    opener, closer = "{}" if isinstance(value, dict) else "[]"
    return [opener, *[part for item in items for part in item][1:], closer]


class ValueGrammar:
    """Each schema gets one rule, so one that contains itself is no trouble."""

    def __init__(self, lark: Lark, tool: CheckedTool) -> None:
        self._lark = lark
        self._root = tool.schema
        self._rules: dict[str, str] = {}

    def arguments(self) -> str:
        forms = bounded_branches(self._root, self._root)
        return either(self._object({"properties": {}} | form) for form in forms)

    def _value(self, schema: Any) -> str:
        key = json.dumps(schema, sort_keys=True)
        if key not in self._rules:
            self._rules[key] = self._lark.reserve()
            options = [self._option(option) for option in bounded_branches(schema, self._root)]
            self._lark.define(self._rules[key], either(options or ['"null"']))
        return self._rules[key]

    def _option(self, schema: JsonSchema) -> str:
        lark = self._lark
        if choices := [schema["const"]] if "const" in schema else schema.get("enum"):
            return either(map(self._constant, choices))
        match schema.get("type"):
            case None:
                return either(self._option(schema | {"type": kind}) for kind in _TYPES)
            case "string":
                return f"{lark.marker(QUOTE)} {value_grammar(lark, schema, self._root, QUOTE)}"
            case "array":
                return self._array(schema)
            case "object":
                return self._object(schema)
        return lark.json(schema)

    def _constant(self, value: Any) -> str:
        parts = filter(None, write_value(value))
        return " ".join(
            self._lark.marker(part) if isinstance(part, Marker) else literal(part) for part in parts
        )

    def _array(self, schema: JsonSchema) -> str:
        if "prefixItems" in schema:
            return '"[" ' + ' "," '.join(map(self._value, schema["prefixItems"])) + ' "]"'
        fewest = int(schema.get("minItems", 0))
        most = schema.get("maxItems")
        if most == 0:
            return '"[" "]"'
        item = self._value(schema.get("items", True))
        others = (
            ""
            if most == 1
            else f'("," {item}){{{max(fewest, 1) - 1},{"" if most is None else int(most) - 1}}}'
        )
        return f'"[" ({item} {others}){"" if fewest else "?"} "]"'

    def _object(self, schema: JsonSchema) -> str:
        """Keys come in the order in which the template shows them."""
        required = schema.get("required", [])
        properties = dict.fromkeys(required, True) | schema.get("properties", {})
        others = schema.get("additionalProperties", "properties" not in schema)
        first = later = ""  # what may come next, if nothing or something has come before
        if others is not False:
            pair = f'{_BARE_KEY} ":" {self._value(others)}'
            later = self._lark.rule(f'("," {pair})*')
            first = self._lark.rule(f"({pair} {later})?")
        for key in sorted(properties, key=str.lower, reverse=True):
            pair = f"{literal(f'{key}:')} {self._value(properties[key])}"
            is_required = key in required
            first = self._lark.rule(f"{pair} {later}" + ("" if is_required else f" | {first or literal('')}"))
            later = self._lark.rule(f'("," {pair}){"" if is_required else "?"} {later}')
        return f'"{{" {first} "}}"'
