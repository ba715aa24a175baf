"""The shape that an answer must have, and the value that such an answer stands for."""

import json
from collections.abc import Mapping
from typing import Any

from strata._chat.hints import convert, schema_of
from strata._chat.validation import JsonSchema, check_schema, mismatch
from strata._errors import SchemaError
from strata._text.messages import plain


class Schema:
    """From a JSON Schema, or a type: a pydantic model, a dataclass, a TypedDict, `list[Item]` and so on."""

    def __init__(self, spec: Any) -> None:
        self._hint = Any if isinstance(spec, Mapping) else spec
        if isinstance(spec, Mapping):
            self.json_schema: JsonSchema = plain(spec, "schema")
        elif isinstance(spec, str | list) or hasattr(type(spec), "model_dump"):
            raise TypeError(f"schema should be a dict or a type, not an instance of {type(spec).__name__}")
        else:
            self.json_schema = schema_of(spec)
        try:
            check_schema(self.json_schema, "the schema")
        except ValueError as error:
            raise SchemaError(str(error)) from None

    def parse(self, text: str) -> Any:
        """An instance of the type, or JSON data. A `ValueError` says why the text is neither."""
        value = json.loads(text)
        if reason := mismatch(value, self.json_schema, self.json_schema):
            raise ValueError(reason)
        return convert(value, self._hint)
