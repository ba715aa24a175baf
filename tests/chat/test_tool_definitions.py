import asyncio
import enum
import typing
from collections.abc import Collection, Iterable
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


class Party(typing.TypedDict, total=False):
    day: typing.Required[Annotated[date, "When"]]
    guests: list["Party"]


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
        (
            Party,
            {"day": "2030-01-02", "guests": [{"day": "2030-01-02"}]},
            {"day": DAY, "guests": [{"day": DAY}]},
        ),
        (Iterable[Seat], ["aisle"], [Seat.AISLE]),
        (Collection[int], [1], [1]),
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
        (Address, {"value": {"city": "Oslo", "contry": "NO"}}, "value.contry is not expected"),
        (int | None, {"value": "a"}, "of type integer or null"),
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


@pytest.mark.parametrize("key", ["inputSchema", "input_schema"])
def test_the_schema_of_an_mcp_or_anthropic_tool_is_its_parameters(key):
    schema = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
    given = {"name": "read", key: schema, "outputSchema": {"type": "object"}}
    assert tool_of(given).schema == tool_of({"type": "function", "function": given}).schema == schema


def fault(schema, value, **definitions):
    tool = tool_of({"name": "a", "parameters": {"properties": {"x": schema}, "$defs": definitions}})
    return tool.validator.mismatch({"x": value})


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"pattern": r"^\p{Lu}+$"}, "ÉA", "ÉA\n"),
        ({"pattern": "^(?!tmp)"}, "a", "tmp"),
        ({"pattern": "^(a+)+$"}, "a", "a" * 60 + "!"),
        ({"allOf": [{"minimum": 1}, {"maximum": 2}]}, 2, 3),
        ({"multipleOf": 0.1}, 0.3, 0.35),
        ({"oneOf": [{"type": "integer"}, {"minimum": 0}]}, -1, 1),
        ({"not": {"const": 1}}, True, 1),
        ({"anyOf": [False, {"type": "array"}]}, [], 1),
        ({"uniqueItems": True}, [1, 2], [1, 1]),
        ({"dependentRequired": {"a": ["b"]}}, {}, {"a": 1}),
        ({"items": [{"type": "string"}]}, ["a", 1], [1]),
        ({"minimum": 0, "exclusiveMinimum": True}, 1, 0),
        ({"type": "any", "description": None, "maxLength": 1}, 10, "ab"),
    ],
)
def test_every_keyword_is_checked(schema, good, bad):
    assert fault(schema, good) is None
    assert fault(schema, bad).startswith("x")


@pytest.mark.parametrize("leaf", [None, "wrong"])
def test_a_recursive_union_is_checked_once_at_each_level(leaf):
    """Checked anew for each branch, this would never end."""
    child = {"$ref": "#/$defs/node"}
    options = [{"type": "object", "properties": {"child": child, "tag": {"const": tag}}} for tag in "abcd"]
    value = leaf
    for _ in range(30):
        value = {"child": value, "tag": "d"}
    found = fault(child, value, node={"anyOf": [*options, {"type": "null"}]})
    assert found == (leaf and f'x{".child" * 30} should be of type object or null, not "wrong"')


def test_a_reference_is_never_followed_out_of_the_schema(tmp_path):
    (tmp_path / "other.json").write_text("{}")
    with pytest.raises(ValueError, match="nothing else is fetched"):
        fault({"$ref": (tmp_path / "other.json").as_uri()}, 1)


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
        ([{"name": "a", "params": {"x": "string"}}], ValueError, "'params'"),
        ([{"name": "a", "spec": {"properties": {}}}], ValueError, "'spec'"),
        ([{"function": {"name": "a"}, "parameters": {"type": "object"}}], ValueError, "'parameters'"),
        ([{"name": "a", "parameters": {}, "inputSchema": {"type": "object"}}], ValueError, "differ"),
        ([{"name": "a", "parameters": {"properties": {"x": {"pattern": "("}}}}], ValueError, "pattern"),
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
