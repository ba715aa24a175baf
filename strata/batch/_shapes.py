"""The JSON in which the model gives an answer."""

import json
import re
from dataclasses import dataclass
from typing import Any, Self

from strata._chat import Schema
from strata.batch._questions import Question

_KEY = "answer"
_DEFINITIONS = ("$defs", "definitions")
# By what the schema holds. A model that begins a date with its day is forced to make a year of that.
_HINTS = {
    '"null"': "Use null for what the document does not state.",
    '"format": "date': "Write a date as YYYY-MM-DD, with the year first.",
}
_INNER_REFERENCE = re.compile(r'"\$ref": "#(?!/\$defs/|/definitions/)')


@dataclass(frozen=True, slots=True)
class Shape:
    """A bare number or string is wrapped in an object, since models that must begin with one write nonsense.

    Attributes:
        schema: what the reply is held to.
        description: how the prompt states that.
        inner: the schema of the answer itself.
    """

    schema: Any
    description: str
    inner: Schema
    wrapped: bool
    has_list: bool

    @classmethod
    def of(cls, question: Question, *, optional: bool = False) -> Self:
        """With `optional`, the answer may also be null."""
        given = {"enum": sorted(question.choices)} if question.choices else question.schema
        inner = Schema(given)
        schema = inner.json_schema
        text = json.dumps(schema, ensure_ascii=False)
        is_container = schema.get("type") in ("object", "array")
        # A reference to a place in the schema would lead elsewhere once that is wrapped.
        wrapped = (optional or not is_container) and not _INNER_REFERENCE.search(text)
        if wrapped:
            definitions = {key: schema[key] for key in _DEFINITIONS if key in schema}
            value = {key: each for key, each in schema.items() if key not in definitions}
            if optional:
                value = {"anyOf": [value, {"type": "null"}]}
            shown = {"type": "object", "properties": {_KEY: value}, **definitions}
            given = {**shown, "required": [_KEY], "additionalProperties": False}
            text = json.dumps(shown, ensure_ascii=False)
        hints = [hint for sign, hint in _HINTS.items() if sign in text]
        return cls(given, " ".join([text, *hints]), inner, wrapped, '"array"' in text)

    def answer_in(self, reply: str) -> Any:
        value = json.loads(reply)
        return value[_KEY] if self.wrapped else value

    def is_answer(self, draft: str) -> bool:
        """Whether an answer in words is the JSON already. `4.200` is not, since it may mean 4200."""
        try:
            self.inner.parse(draft)
            value = json.loads(draft)
        except ValueError:
            return False
        return not isinstance(value, float) or json.dumps(value) == draft
