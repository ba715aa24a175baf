"""The shape that an answer must have, and the value that such an answer stands for."""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from strata._chat.schema_tree import JsonSchema
from strata._errors import SchemaError
from strata._text.messages import plain

if TYPE_CHECKING:
    from strata._chat.python_types import PythonType
    from strata._chat.validation import Validator


class Schema:
    """From a JSON Schema, or a type: a pydantic model, a dataclass, a TypedDict, `list[Item]` and so on."""

    def __init__(self, spec: Any) -> None:
        self._type: PythonType | None = None
        if isinstance(spec, Mapping):
            self.json_schema: JsonSchema = plain(spec, "schema")
        elif isinstance(spec, str | list) or hasattr(type(spec), "model_dump"):
            raise TypeError(f"schema should be a dict or a type, not an instance of {type(spec).__name__}")
        else:
            from strata._chat import python_types

            self._type = python_types.PythonType(spec)
            described, definitions = python_types.describe({"answer": self._type})
            self.json_schema = described["answer"] | definitions
        try:
            self._validator = checked(self.json_schema, "the schema")
        except ValueError as error:
            raise SchemaError(str(error)) from None

    def parse(self, text: str) -> Any:
        """An instance of the type, or JSON data. A `ValueError` says why the text is neither."""
        value = json.loads(text)
        if reason := self._validator.mismatch(value):
            raise ValueError(reason)
        return value if self._type is None else self._type.convert(value)


def checked(schema: JsonSchema, where: str) -> "Validator":
    """Refuses the mistakes that would otherwise surface only while a reply is being read."""
    from strata._chat.validation import validator_of

    try:
        return validator_of(json.dumps(schema))
    except ValueError as error:
        raise ValueError(f"{where} is no usable JSON Schema: {error}") from None
