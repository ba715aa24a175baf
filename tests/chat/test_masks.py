import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from enum import Enum
from functools import cache
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import pydantic
import pytest
from helpers.chats import TOOLS, USER, glm, hermes, using, xml

from strata._chat import MaskerFactory, Schema, as_tools
from strata._chat.syntaxes import Call
from strata._errors import SchemaError

TOTAL = Schema({"type": "object", "properties": {"total": {"type": "integer"}}, "required": ["total"]})
PADDING = 45
every_syntax = using(
    "xml",
    "glm",
    "glm-lines",
    "hermes",
    "llama3",
    "mistral",
    "mistral-ids",
    "granite",
    "toolless",
    "gemma",
    "minimax",
    "kimi",
    "deepseek-fenced",
)


@dataclass
class Stop:
    day: date
    then: "Stop | None"


def plan(
    code: Annotated[str, pydantic.Field(pattern=r"^[A-Z]\d+$", max_length=4)],
    day: date,
    mode: Literal["air", "airship", 3],
    stops: list[Stop],
    note: str | None = None,
    urgent: bool = False,
): ...


@cache
def maskers_of(chat):
    return MaskerFactory(chat.tokenizer, chat.dialect, chat.tokenizer.size + PADDING)


def masker_for(chat, think=False, raw=False, **options):
    return maskers_of(chat).make(chat.render([USER], think=think), max_tokens=500, chat=not raw, **options)


def allowed(masker):
    return np.flatnonzero(np.unpackbits(masker.mask().view(np.uint8), bitorder="little"))


def follow(masker, tokens):
    """Whether the masks allow the tokens, which the masker then has taken."""
    for token in tokens:
        if masker.mask() is not None and token not in allowed(masker):
            return False
        masker.advance(token)
    return True


def accepts(chat, text, **options):
    return follow(masker_for(chat, **options), [*chat.encode(text), chat.tokenizer.eos_id])


def babble(chat, masker, seed):
    """What a model that knows nothing writes. It likes to close things, so that it comes to an end."""
    random, tokens = np.random.default_rng(seed), []
    closers = [*chat.tokenizer.stop_ids, *(chat.encode(text)[0] for text in '"]},\n')]
    ending = chat.encode(
        getattr(chat.dialect.syntax, "value_gap", "") + getattr(chat.dialect.syntax, "value_end", "")
    )
    closers += chat.encode('<|"|>') * ('<|"|>' in chat.tokenizer.markers)
    while not tokens or tokens[-1] not in chat.tokenizer.stop_ids:
        assert len(tokens) < 2000
        choices = allowed(masker)
        assert choices[-1] < chat.tokenizer.size
        liked = np.intersect1d(choices, closers)
        if len(choices) > 1000 and not chat.dialect.syntax.quotes_strings and random.random() < 0.3:
            wanted = ending
        else:
            wanted = [int(random.choice(liked if len(liked) and random.random() < 0.5 else choices))]
        for token in wanted:
            if not follow(masker, [token]):
                break
            tokens.append(token)
    return tokens[:-1]


def test_nothing_to_constrain_needs_no_masker(chat):
    assert masker_for(chat) is None
    assert masker_for(chat, tools=TOOLS, tool_choice="auto", think=True) is None
    assert masker_for(chat, tool_choice="none") is None
    assert masker_for(chat, think_budget=5) is None
    assert masker_for(chat, think_budget=500, think=True) is None


def test_reasoning_is_free_and_the_schema_starts_when_it_ends(chat):
    reply = 'Not JSON {"total": "at all\n</think>\n\n{"total": 7}'
    masker = masker_for(chat, think=True, schema=TOTAL)
    assert masker.mask() is None
    assert follow(masker, chat.encode(reply))
    assert masker.mask().shape == (-(-(chat.tokenizer.size + PADDING) // 32),)
    assert set(allowed(masker)) == chat.tokenizer.stop_ids
    parsed = chat.parse(reply, think=True, tools=(), structured=True)
    assert (parsed.reasoning, TOTAL.parse(parsed.text)) == ('Not JSON {"total": "at all', {"total": 7})


@pytest.mark.parametrize(
    ("answer", "fits"),
    [
        ('{"total": 7}', True),
        ('{"total":7}', True),
        ('{"total":  7}', False),
        ('{\n"total": 7}', False),
        ('{"total": "7"}', False),
        ('{"total": 7', False),
        ('{"total": 7, "more": 1}', False),
        ('<think>\n</think>\n\n{"total": 7}', False),
    ],
)
def test_a_schema_allows_only_its_json_and_little_whitespace(chat, answer, fits):
    assert accepts(chat, answer, schema=TOTAL) == fits


@using("hermes")
def test_a_model_may_open_a_thought_before_a_constrained_answer_or_not(chat):
    assert accepts(chat, '<think>\nHm\n</think>\n\n{"total": 7}', schema=TOTAL)
    assert accepts(chat, '{"total": 7}', schema=TOTAL)
    assert not accepts(chat, '<think>\nHm\n</think>\n\n{"total": 7}', schema=TOTAL, raw=True)


@pytest.mark.parametrize("budget", [0, 3])
def test_a_budget_closes_the_thought_as_the_template_would(chat, budget):
    masker = masker_for(chat, think=True, think_budget=budget)
    assert follow(masker, chat.encode("a") * budget)
    forced = []
    while not masker.finished:
        (token,) = allowed(masker)
        masker.advance(token)
        forced.append(token)
    assert forced == chat.encode("\n</think>\n\n")
    assert masker.mask() is None


@pytest.mark.parametrize("start", ['The tag "</think>"', "So `a </think> b`"])
def test_a_budget_goes_on_counting_after_a_quoted_marker(chat, start):
    masker = masker_for(chat, think=True, think_budget=20)
    assert follow(masker, (chat.encode(start) + chat.encode("a") * 20)[:20])
    assert list(allowed(masker)) == chat.encode("\n")


def test_a_budget_leaves_the_answer_alone(chat):
    masker = masker_for(chat, think=True, think_budget=5)
    assert follow(masker, chat.encode("A `</think>So it is not closed at all.\nAnd so on."))
    assert masker.finished


def test_a_refused_token_changes_nothing(chat):
    masker = masker_for(chat, schema=TOTAL)
    for token in (*chat.encode("a"), chat.tokenizer.eos_id):
        with pytest.raises(ValueError, match="not allowed"):
            masker.advance(token)
    assert follow(masker, chat.encode('{"total": 7}'))


@every_syntax
@pytest.mark.parametrize("choice", ["required", "plan", {"type": "function", "function": {"name": "plan"}}])
def test_whatever_a_forced_call_allows_can_be_run(chat, choice):
    tools = as_tools([plan, *TOOLS])
    for seed in range(2):
        tokens = babble(
            chat, masker_for(chat, tools=tools, tool_choice=choice, think_budget=0), seed + 2 * len(choice)
        )
        parsed = chat.parse(tokens, tools=tools)
        assert (parsed.text, {call.error for call in parsed.calls}) == ("", {None})
        if choice != "required":
            (call,) = parsed.calls
            assert call.name == "plan"
            assert call.arguments["code"][1:].isdigit()


CALLS = [
    ("glm", glm("book", code="a <b>\n", days=3, seat="aisle") + glm("clock")),
    ("glm-lines", glm("book", "\n", code="", days=3) + "\n" + glm("clock", "\n")),
    ("xml", xml("book", code="a <b>\n", days=3, seat="aisle") + "\n" + xml("clock")),
    ("hermes", hermes("book", code="007", days=3) + "\n" + hermes("clock")),
    ("toolless", hermes("book", code="007", days=3)),
    ("granite", '<|tool_call|>[{"name": "book", "arguments": {"code": "007", "days": 3}}]'),
    ("mistral", '[TOOL_CALLS]book[ARGS]{"code": "007", "days": 3}'),
    ("mistral-list", '[TOOL_CALLS][{"name": "book", "arguments": {"code": "007", "days": 3}}]'),
    ("llama3", '{"name": "book", "parameters": {"code": "007", "days": 3}}'),
]


@pytest.mark.parametrize(("chat", "call"), CALLS, indirect=["chat"], ids=[name for name, _ in CALLS])
def test_tool_choice_decides_between_calls_and_answers(chat, call):
    def accepted(**options):
        replies = {"call": call, "bad": call.replace("3", "x"), "json": '{"total": 7}', "prose": "1 < 2"}
        return {name for name, reply in replies.items() if accepts(chat, reply, tools=TOOLS, **options)}

    assert accepted(tool_choice="required") == {"call"}
    assert accepted(tool_choice="clock") == set()
    assert accepted(tool_choice="none") == {"json", "prose"}
    assert accepted(schema=TOTAL) == {"call", "json"}
    assert accepted(schema=TOTAL, tool_choice="none") == {"json"}


@pytest.mark.parametrize(
    "constraint",
    [
        {"regex": r"(yes|no)/\d"},
        {"grammar": 'start: ("yes" | "no") "/" /[0-9]/'},
        {"grammar": 'root ::= ("yes" | "no") "/" [0-9]'},
    ],
)
def test_regexes_and_grammars(chat, constraint):
    assert accepts(chat, "no/4", **constraint)
    assert accepts(chat, "Hm\n</think>\n\nno/4", think=True, tools=TOOLS, **constraint)
    assert not accepts(chat, "no/", **constraint)
    assert not accepts(chat, "maybe/4", **constraint)


def test_forced_text_is_not_normalized(chat):
    text = "e\u0301 <think>"
    tokens = babble(chat, masker_for(chat, schema=Schema({"const": text})), seed=0)
    assert json.loads(chat.parse(tokens, tools=(), structured=True).text) == text


@using("xml", "glm", "glm-lines")
@pytest.mark.parametrize(
    "limits", [{"maxLength": 300}, {"minLength": 5, "maxLength": 100_000}, {"minLength": 300}]
)
def test_a_forced_string_may_have_any_limits_on_its_length(chat, limits):
    tools = as_tools([{"name": "note", "parameters": {"properties": {"text": {"type": "string"} | limits}}}])

    def fits(text):
        call = "".join(chat.dialect.syntax.write([Call("note", {"text": text})]))
        return accepts(chat, call, tools=tools, tool_choice="required")

    text = "if a < b:\n</p> " * 20
    assert fits(text)
    assert fits(text + "more") == (limits.get("maxLength") != 300)
    assert fits("abc") == ("minLength" not in limits)


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


@pytest.mark.parametrize(
    ("hint", "good", "bad"),
    [
        (Path, '"a/b"', "1"),
        (set[str], '["a", "a"]', "[1]"),
        (frozenset[int], "[1]", '["a"]'),
        (dict[Literal["a", "b"], int], '{"b": 1}', '{"c": 1}'),
        (dict[Enum("Side", {"LEFT": "left"}), int], '{"left": 1}', '{"c": 1}'),
        (dict[int, str], '{"-1": "a"}', '{"a": "a"}'),
        (dict[date, int], '{"2030-01-02": 1}', '{"soon": 1}'),
        (dict[Path, int], '{"a/b": 1}', '{"a": "a"}'),
        (Decimal, '"1.50"', '"one"'),
        (pydantic.SecretStr, '"a"', "1"),
        (pydantic.HttpUrl, '"https://example.com/a"', "1"),
        (pydantic.UUID4, '"12345678-1234-4234-8234-123456789abc"', '"12345678"'),
        (Annotated[Cat | Dog, pydantic.Field(discriminator="kind")], '{"kind": "dog"}', '{"kind": "cow"}'),
    ],
    ids=lambda value: str(value)[:24],
)
def test_the_types_of_a_pydantic_model_are_enforced(chat, hint, good, bad):
    model = pydantic.create_model("Answer", value=(hint, ...))
    schema = Schema(model)
    assert accepts(chat, f'{{"value": {good}}}', schema=schema)
    assert not accepts(chat, f'{{"value": {bad}}}', schema=schema)
    assert schema.parse(f'{{"value": {good}}}') == model.model_validate_json(f'{{"value": {good}}}')


def test_an_object_may_have_hundreds_of_optional_keys(chat):
    schema = Schema({"type": "object", "properties": {f"k{n}": {"type": "integer"} for n in range(700)}})
    assert accepts(chat, '{"k3": 1, "k699": 2}', schema=schema)


def test_a_resumed_reply_must_say_something_and_is_then_free(chat):
    masker = masker_for(chat, resumed=True)
    assert follow(masker, chat.encode("\n"))
    assert {*chat.tokenizer.stop_ids, *chat.encode("\n"), *chat.encode("</think>")}.isdisjoint(
        allowed(masker)
    )
    assert follow(masker, chat.encode("<tool_call>"))
    assert masker.finished


UNIQUE = {"type": "array", "uniqueItems": True}
SORT = as_tools([{"name": "sort", "parameters": {"properties": {"items": UNIQUE}}}])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"schema": Schema(UNIQUE)}, SchemaError, "uniqueItems"),
        ({"tools": SORT, "tool_choice": "required"}, SchemaError, "uniqueItems"),
        ({"schema": Schema({"type": "integer", "minimum": 2, "maximum": 1})}, SchemaError, "minimum"),
        ({"regex": "(a"}, SchemaError, "unclosed group"),
        ({"grammar": "start: missing"}, SchemaError, "missing"),
        ({"grammar": "nonsense"}, SchemaError, "neither GBNF nor Lark"),
        ({"regex": "a", "schema": TOTAL}, ValueError, "only one"),
        ({"tool_choice": "required"}, ValueError, "no tools"),
        ({"tools": TOOLS, "tool_choice": "fly"}, ValueError, "'fly'"),
        ({"tools": TOOLS, "tool_choice": 3}, ValueError, "tool_choice should be"),
        ({"think_budget": -1}, ValueError, "negative"),
    ],
)
def test_what_cannot_be_enforced_is_refused_at_once_and_silently(chat, options, error, message, capfd):
    with pytest.raises(error, match=message):
        masker_for(chat, think=True, **options)
    assert capfd.readouterr() == ("", "")


def test_threads_share_one_set_of_maskers(chat):
    maskers = MaskerFactory(chat.tokenizer, chat.dialect, chat.tokenizer.size)

    def answer(number):
        masker = maskers.make([], regex=f"n{number}", max_tokens=9, chat=False)
        return chat.tokenizer.decode(babble(chat, masker, seed=0))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, range(8))) == [f"n{number}" for number in range(8)]
