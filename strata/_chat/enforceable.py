"""Rewrites a JSON Schema in the keywords that llguidance enforces, allowing no more than it did."""

import copy

from strata._chat.schema_tree import JsonSchema, branches, subschemas

_DATE = r"[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]{1,6})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_UUID = "[0-9a-f]{8}-[0-9a-f]{4}-V[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}"  # V is its version
FORMAT_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
    **{f"uuid{version}": _UUID.replace("V", str(version)) for version in range(1, 9)},
}
# pydantic's formats that llguidance does not know: some fit any string, and some are near one that it knows.
_FREE_FORMATS = ("path", "file-path", "directory-path", "password", "binary", "regex")
_NEAR_FORMATS = {"ipvanyaddress": "ipv4", "name-email": "email", "multi-host-uri": "uri"}
_NOTES = {"type", "title", "description"}


def enforceable(schema: JsonSchema) -> JsonSchema:
    """A copy. What has no such form stays as it is, for llguidance to refuse by name."""
    schema = copy.deepcopy(schema)
    for node in subschemas(schema):
        _spell_out_keys(node, schema)
    for node in subschemas(schema):
        _replace_format(node)
        if "discriminator" in node and "oneOf" in node and "anyOf" not in node:
            node["anyOf"] = node.pop("oneOf")  # their tags keep the alternatives apart
        node.pop("discriminator", None)
    _close_objects(schema)
    return schema


def _replace_format(node: JsonSchema) -> None:
    name = node.get("format")
    if name in _FREE_FORMATS:
        del node["format"]
    elif name in _NEAR_FORMATS:
        node["format"] = _NEAR_FORMATS[name]
    elif name in FORMAT_PATTERNS and name[-1].isdigit() and "pattern" not in node:
        node["pattern"] = f"^{FORMAT_PATTERNS[node.pop('format')]}$"


def _spell_out_keys(node: JsonSchema, root: JsonSchema) -> None:
    """`propertyNames`, which a dict with typed keys has, as `properties` or `patternProperties`."""
    if "propertyNames" not in node or node.keys() & {"properties", "patternProperties"}:
        return
    values = node.get("additionalProperties", True)
    listed: JsonSchema = {}
    patterned: JsonSchema = {}
    for names in branches(node["propertyNames"], root):
        limits = names.keys() - _NOTES
        if limits in ({"enum"}, {"const"}):
            keys = names.get("enum", [names.get("const")])
            listed |= {key: values for key in keys if isinstance(key, str)}
        elif limits == {"pattern"}:
            patterned[names["pattern"]] = values
        elif limits == {"format"} and names["format"] in FORMAT_PATTERNS:
            patterned[f"^{FORMAT_PATTERNS[names['format']]}$"] = values
        elif limits <= {"minLength", "maxLength"} or names.get("format") in _FREE_FORMATS:
            patterned[f"^.{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$"] = values
        else:
            return
    del node["propertyNames"]
    node |= {"properties": listed, "patternProperties": patterned, "additionalProperties": False}


def _close_objects(schema: JsonSchema) -> None:
    """Gives objects only the keys that they list: a small model would invent more for ever."""
    nodes = list(subschemas(schema))
    # Where several schemas describe one object, none of them lists all its keys.
    if any("allOf" in n or ("properties" in n and n.keys() & {"anyOf", "oneOf", "$ref"}) for n in nodes):
        return
    for node in nodes:
        listed = node.get("properties", {}).keys()
        if listed and listed >= set(node.get("required", ())) and "minProperties" not in node:
            node.setdefault("additionalProperties", False)
