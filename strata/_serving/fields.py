"""Reads a request's JSON so that no field is passed over in silence."""

import math
from collections.abc import Collection, Mapping
from typing import Any, TypeAlias, TypeVar

from strata._serving.errors import ApiError

Json: TypeAlias = dict[str, Any]
T = TypeVar("T")

_TYPE_NAMES = {dict: "an object", list: "an array", str: "a string", int: "an integer", bool: "true or false"}


class Fields:
    """A JSON object whose fields are taken one by one, so that none is left unread. Null means absent."""

    def __init__(self, value: Any, path: str = "") -> None:
        if not isinstance(value, dict):
            raise ApiError(f"{path or 'the body'} should be an object", param=path or None)
        self.given: Json = {name: item for name, item in value.items() if item is not None}
        self._left = dict(self.given)
        self._prefix = path and path + "."

    def raw(self, name: str) -> Any:
        return self._left.pop(name, None)

    def optional(self, name: str, kind: type[T]) -> T | None:
        value = self.raw(name)
        if value is None or type(value) is kind:
            return value
        raise self.wrong(name, f"should be {_TYPE_NAMES[kind]}")

    def required(self, name: str, kind: type[T]) -> T:
        if (value := self.optional(name, kind)) is None:
            raise self.wrong(name, "is required")
        return value

    def one_of(self, name: str, allowed: Collection[str]) -> str | None:
        value = self.optional(name, str)
        if value is not None and value not in allowed:
            raise self.wrong(name, f"should be one of {', '.join(allowed)}")
        return value

    def count(self, name: str, least: int, most: float = math.inf) -> int | None:
        value = self.optional(name, int)
        if value is not None and value < least:
            raise self.wrong(name, f"should be at least {least}")
        if value is not None and value > most:
            raise self.wrong(name, f"should be at most {most}")
        return value

    def child(self, name: str) -> "Fields":
        return Fields(self._left.pop(name, {}), self._prefix + name)

    def children(self, name: str) -> list["Fields"]:
        items = self.optional(name, list) or []
        return [Fields(item, f"{self._prefix}{name}[{index}]") for index, item in enumerate(items)]

    def wrong(self, name: str, reason: str, code: str | None = None) -> ApiError:
        return ApiError(f"{self._prefix}{name} {reason}", param=self._prefix + name, code=code)

    def take_rest(self) -> Json:
        rest = self._left
        self._left = {}
        return rest

    def refuse_rest(self, harmless: Collection[str] = (), neutral: Mapping[str, Any] | None = None) -> None:
        """All that is unread, but for `harmless` fields and those that have their `neutral` value."""
        neutral = neutral or {}
        for name, value in self._left.items():
            if name not in harmless and value != neutral.get(name):
                reason = f"can only be {neutral[name]!r}" if name in neutral else "is not supported"
                raise self.wrong(name, reason, "unsupported_parameter")
