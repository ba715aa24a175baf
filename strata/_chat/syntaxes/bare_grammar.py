"""Grammars for arguments whose strings are not quoted."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from strata._chat.enforceable import FORMAT_PATTERNS
from strata._chat.lark import ANYTHING, Lark, either, literal, regex, search_pattern, text_without
from strata._chat.schema_tree import MOST_BRANCHES, JsonSchema, branches
from strata._chat.tools import CheckedTool
from strata._errors import SchemaError

# Crossed with a count of characters, "holds no closing tag" makes more states than llguidance can build.
# So it is enforced over this many characters at most.
_SEARCHED = 256
_NO_LIMIT = 2**30  # characters: more than any context holds


def bare(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def arguments_grammar(lark: Lark, tool: CheckedTool, head: Callable[[str], str], end: str) -> str:
    """Each argument is `head(key)`, its value, and the tag `end`."""
    root = tool.schema
    forms = []
    for form in bounded_branches(root, root):
        required = form.get("required", [])
        properties = form.get("properties", {})
        parts = []
        for key in dict.fromkeys([*properties, *required]):
            options = bounded_branches(properties.get(key), root)
            if values := [value_grammar(lark, option, root, end) for option in options]:
                parts.append(f"({head(key)} {either(values)}){'' if key in required else '?'}")
        forms.append(" ".join(parts) or literal(""))
    return either(forms)


def bounded_branches(schema: Any, root: JsonSchema) -> Iterator[JsonSchema]:
    for count, branch in enumerate(branches(schema, root)):
        if count == MOST_BRANCHES:
            raise SchemaError(f"a tool's schema has more than {MOST_BRANCHES} alternatives in one place")
        yield branch


def value_grammar(lark: Lark, schema: JsonSchema, root: JsonSchema, end: str) -> str:
    if choices := [schema["const"]] if "const" in schema else schema.get("enum"):
        return lark.ended(either(literal(bare(choice)) for choice in choices), end)
    if schema.get("type", "string") != "string":
        definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
        return f"{lark.json(schema | definitions)} {lark.marker(end)}"
    limits = []
    if "pattern" in schema:
        limits.append(search_pattern(schema["pattern"]))
    if schema.get("format") in FORMAT_PATTERNS:
        limits.append(regex(FORMAT_PATTERNS[schema["format"]]))
    fewest = int(schema.get("minLength", 0))
    most = int(schema.get("maxLength", _NO_LIMIT))
    is_counted = fewest > 0 or most < _NO_LIMIT
    longest_count = most if most < _NO_LIMIT else fewest
    lengths = [_characters(fewest, most)] if is_counted else []
    text = " & ".join([*limits, *lengths])
    if not is_counted or (limits and longest_count <= _SEARCHED):
        return lark.ended(f"({' & '.join(filter(None, [text_without([end.strip()]), text]))})", end)
    if lark.is_token(end):
        return lark.ended(f"({text})", end)
    # The value ends at the first closing tag that it may end at.
    if limits or not fewest:
        return lark.shortest(f"({text}) {literal(end)}")
    return lark.shortest(_never_closed_early(fewest, most, end))


def _never_closed_early(fewest: int, most: int, end: str) -> str:
    """Text and `end`. Only its start is searched for an `end` that comes too soon, which keeps it cheap."""
    guarded = min(fewest, _SEARCHED)
    early = f"({_characters(0, guarded - 1)} {literal(end)} {ANYTHING})"
    start = guarded + len(end)
    forms = []
    if fewest < start:
        forms.append(f"(({_characters(fewest, min(most, start - 1))} {literal(end)}) & ~{early})")
    if most >= start:
        rest = _characters(max(0, fewest - start), most - start)
        forms.append(f"(({_characters(start, start)} & ~{early}) {rest} {literal(end)})")
    return either(forms)


def _characters(fewest: int, most: int) -> str:
    return f"/(?s:.{{{fewest},{most if most < _NO_LIMIT else ''}}})/"
