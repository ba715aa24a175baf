import asyncio
import enum
from dataclasses import dataclass, field
from datetime import date
from functools import partial
from typing import Annotated, Literal, NotRequired, Optional

import pydantic
import pytest
from typing_extensions import TypedDict

from strata._chat import Schema, as_tools
from strata._errors import SchemaError


class Seat(enum.Enum):
    AISLE = "aisle"
    WINDOW = "window"


@dataclass
class Leg:
    day: date
    seat: Seat = Seat.AISLE
    onward: list["Leg"] = field(default_factory=list)


class Extras(TypedDict):
    bags: int
    meal: NotRequired[str]


class Address(pydantic.BaseModel):
    city: str


class Person(pydantic.BaseModel):
    age: int = pydantic.Field(ge=0)
    home: Address

    @pydantic.field_validator("age")
    @classmethod
    def plausible(cls, age):
        if age > 150:
            raise ValueError("nobody is that old")
        return age


def tool_of(function):
    (tool,) = as_tools([function])
    return tool


def taking(hint):
    def echo(value: hint):
        return value

    return tool_of(echo)


def test_a_function_becomes_an_openai_definition():
    def search(query: Annotated[str, "What to find"], limit: int = 5, *args, kind: Literal["a", "b"], **rest):
        """Searches."""

    assert tool_of(search).definition == {
        "type": "function",
        "function": {
            "name": "search",
            "description": "Searches.",
            "parameters": {
                "type": "object",
                "properties": {
                    "query": {"type": "string", "description": "What to find"},
                    "limit": {"type": "integer", "default": 5},
                    "kind": {"type": "string", "enum": ["a", "b"]},
                },
                "required": ["query", "kind"],
            },
        },
    }


@pytest.mark.parametrize(
    "sections",
    [
        "Args:\n    city (str): Where to\n        look.\n    days: How long.\n\nReturns:\n    Text.",
        "Parameters\n----------\ncity : str\n    Where to\n    look.\ndays\n    How long.\nRaises\n------",
        ":param str city: Where to\n    look.\n:param days: How long.\n:return: Text.",
    ],
)
def test_descriptions_come_from_the_docstring(sections):
    def weather(city, days): ...

    weather.__doc__ = f"Forecasts.\n\ncity: not an entry.\n\n{sections}"
    function = tool_of(weather).definition["function"]
    assert function["description"] == "Forecasts.\n\ncity: not an entry."
    assert function["parameters"]["properties"] == {
        "city": {"description": "Where to look."},
        "days": {"description": "How long."},
    }


DAY = date(2030, 1, 2)


@pytest.mark.parametrize(
    ("hint", "value", "expected"),
    [
        (float, 2, 2.0),
        (int, 2.0, 2),
        (Optional[Seat], None, None),  # noqa: UP045
        (Seat | None, "window", Seat.WINDOW),
        (date | str, "soon", "soon"),
        (Literal[Seat.AISLE], "aisle", Seat.AISLE),
        (tuple[int, Seat], [1, "aisle"], (1, Seat.AISLE)),
        (set[int], [1, 1], {1}),
        (dict[int, list[date]], {"1": ["2030-01-02"]}, {1: [DAY]}),
        (Extras, {"bags": 1}, {"bags": 1}),
        (Leg, {"day": "2030-01-02", "onward": [{"day": "2030-01-02"}]}, Leg(DAY, onward=[Leg(DAY)])),
        (Extras | Address, {"city": "Oslo"}, Address(city="Oslo")),
        (list[Person], [{"age": 3, "home": {"city": "Oslo"}}], [Person(age=3, home=Address(city="Oslo"))]),
    ],
)
def test_arguments_arrive_as_their_annotated_types(hint, value, expected):
    result = taking(hint).bind({"value": value})()
    assert (result, type(result)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("hint", "arguments", "message"),
    [
        (int, {"value": "next week"}, 'value should be of type integer, not "next week"'),
        (int, {"value": True}, "integer"),
        (int, {}, "value is missing"),
        (int, {"value": 1, "other": 2}, "other is not expected"),
        (Seat, {"value": "floor"}, 'one of \\["aisle", "window"\\]'),
        (Annotated[int, pydantic.Field(le=9)], {"value": 10}, "at most 9"),
        (date, {"value": "soon"}, "value is not valid"),
        (Leg, {"value": {"day": "2030-01-02", "onward": [{}]}}, r"value.onward\[0\].day is missing"),
        (Person, {"value": {"age": 200, "home": {"city": "Oslo"}}}, "nobody is that old"),
    ],
)
def test_wrong_arguments_are_explained(hint, arguments, message):
    with pytest.raises(ValueError, match=message):
        taking(hint).bind(arguments)


def test_any_callable_is_a_tool():
    async def fetch(page: int, /, token: str = ""):
        return page, token

    class Counter:
        async def __call__(self, step: int):
            return step

        def add(self, step: int):
            return step + 1

    bound, instance, method = as_tools([partial(fetch, token="secret"), Counter(), Counter().add])
    assert [(tool.name, tool.is_async) for tool in (bound, instance, method)] == [
        ("fetch", True),
        ("Counter", True),
        ("add", False),
    ]
    assert "secret" not in str(bound.definition)
    assert asyncio.run(bound.bind({"page": 2})()) == (2, "secret")
    assert method.bind({"step": 1})() == 2


def test_dicts_are_taken_bare_or_in_openais_shape():
    bare = {"name": "clock", "description": "Tells the time.", "parameters": {"type": "object"}}
    wrapped = {"type": "function", "function": bare}
    for given in (bare, wrapped, {"type": "function"} | bare, tool_of(bare)):
        assert (tool_of(given).definition, tool_of(given).function) == (wrapped, None)
    with pytest.raises(TypeError, match="no function"):
        tool_of(bare).bind({})


def opaque(connection: asyncio.Queue): ...


def unresolved(value: "Missing"): ...  # noqa: F821


@pytest.mark.parametrize(
    ("tools", "error", "message"),
    [
        ([{"name": "a"}, {"name": "a"}], ValueError, "two tools are named 'a'"),
        ([lambda: 1], ValueError, "<lambda>"),
        ([{"description": "?"}], ValueError, "no name"),
        ([{"type": "web_search"}], ValueError, "web_search"),
        ([{"name": "a", "parameters": {"type": "string"}}], ValueError, "'object'"),
        ([{"name": "a", "parameters": {"properties": ["x"]}}], ValueError, "'properties'"),
        ([3], TypeError, r"tools\[0\]"),
        (opaque, TypeError, "a list"),
        ([opaque], TypeError, "opaque.*Queue"),
        ([unresolved], TypeError, "Missing"),
    ],
)
def test_nonsense_is_refused(tools, error, message):
    with pytest.raises(error, match=message):
        as_tools(tools)


def test_a_schema_parses_to_its_own_type():
    assert Schema(Leg).parse('{"day": "2030-01-02"}') == Leg(DAY)
    assert Schema(list[Address]).parse('[{"city": "Oslo"}]') == [Address(city="Oslo")]
    assert Schema({"type": "object"}).parse('{"total": 7}') == {"total": 7}
    with pytest.raises(ValueError, match="Expecting"):
        Schema(Extras).parse('{"bags": ')
    with pytest.raises(TypeError, match="instance of Address"):
        Schema(Address(city="Oslo"))
    with pytest.raises(SchemaError, match="required"):
        Schema({"required": "total"})
