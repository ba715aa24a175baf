import json
from itertools import pairwise

import pytest
from helpers.chats import TOOLS, USER, glm, hermes, using, xml
from hypothesis import given, settings
from hypothesis import strategies as st

from strata._chat import ReplyParser
from strata._chat.syntaxes import Call
from strata._events import Text, ToolCall

TRIP = {"code": "007", "days": 3, "tags": ["🦩", "</tool_call>"]}
LISTED = json.dumps(
    [{"name": "book", "arguments": TRIP}, {"name": "clock", "arguments": {}}], ensure_ascii=False
)
TRIP_JSON = json.dumps(TRIP, ensure_ascii=False)
BOTH = [("book", TRIP), ("clock", {})]
BARE_TRIP = TRIP | {"tags": json.dumps(TRIP["tags"], ensure_ascii=False)}
REPLIES = [
    ("glm", "1 < 2." + glm("book", **BARE_TRIP) + glm("clock"), BOTH),
    ("glm-lines", "\n".join(["1 < 2.", glm("book", "\n", **BARE_TRIP), glm("clock", "\n")]), BOTH),
    ("xml", "1 < 2." + xml("book", code="007", days=3, tags='["🦩", "</tool_call>"]') + xml("clock"), BOTH),
    ("hermes", f"1 < 2.\n{hermes('book', **TRIP)}\n{hermes('clock')}", BOTH),
    ("toolless", f"1 < 2.\n{hermes('book', **TRIP)}\n{hermes('clock')}", BOTH),
    ("granite", f"1 < 2.\n<|tool_call|>{LISTED}", BOTH),
    ("granite", f"1 < 2. <tool_call>{LISTED}\n</tool_call>", BOTH),
    ("mistral", f"1 < 2.[TOOL_CALLS]book[ARGS]{TRIP_JSON}[TOOL_CALLS]clock[ARGS]{{}}", BOTH),
    ("llama3", json.dumps({"name": "book", "parameters": TRIP}, ensure_ascii=False), BOTH[:1]),
]
each_reply = pytest.mark.parametrize(
    ("chat", "reply", "calls"), REPLIES, indirect=["chat"], ids=[row[0] for row in REPLIES]
)


@each_reply
@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(cuts=st.sets(st.integers(0, 250), max_size=80))
def test_calls_come_back_however_the_text_is_cut_into_tokens(chat, reply, calls, cuts):
    edges = [0, *sorted(cuts), len(reply)]
    parsed = chat.parse([token for a, b in pairwise(edges) for token in chat.encode(reply[a:b])])
    assert [(call.name, call.arguments, call.error) for call in parsed.calls] == [(*c, None) for c in calls]
    assert len({call.id for call in parsed.calls}) == len(calls)
    assert parsed.text == ("1 < 2." if len(calls) == 2 else "")


@each_reply
def test_a_reply_cut_off_anywhere_leaks_no_markup_and_offers_no_partial_call(chat, reply, calls):
    tokens, broken = chat.encode(reply), 0
    for length in range(len(tokens)):
        parsed = chat.parse(tokens[:length], cut_off=True)
        said, _, half_a_tag = parsed.text.partition("1 < 2.") if "." in parsed.text else ("", "", parsed.text)
        openers = ("1 < 2.", *chat.dialect.syntax.openers)
        assert not said
        assert any(opener.startswith(half_a_tag.strip()) for opener in openers)
        for call, whole in zip(parsed.calls, calls, strict=False):
            assert (call.name, call.arguments) == whole or "cut off" in call.error
            broken += call.error is not None
        assert parsed.calls or "book" not in chat.tokenizer.decode(tokens[:length])
    assert broken > 10


@each_reply
def test_without_tools_a_call_is_text(chat, reply, calls):
    parsed = chat.parse(reply, tools=())
    assert (parsed.text, parsed.calls) == (reply, [])


@pytest.mark.parametrize(
    ("chat", "reply"),
    [(name, reply.replace('</tool_call>"', 'x"')) for name, reply, _ in REPLIES if " <tool" not in reply],
    indirect=["chat"],
    ids=lambda value: value[:8],
)
def test_the_next_prompt_extends_the_tokens_of_a_tool_turn(chat, reply):
    calls = [
        {"function": {"name": c.name, "arguments": json.dumps(c.arguments)}} for c in chat.parse(reply).calls
    ]
    turn = {"role": "assistant", "content": chat.parse(reply).text, "tool_calls": calls}
    expected = chat.render([USER]) + chat.encode(reply)
    prompt = chat.render([USER, turn, {"role": "tool", "content": "Booked!"}])
    assert prompt[: len(expected)] == expected
    assert "Booked!" in chat.tokenizer.decode(prompt)
    assert "Books a trip." in chat.tokenizer.decode(prompt)


@using("glm", "glm-lines")
@pytest.mark.parametrize("code", ["007", "7", "", "  a\n\nb\n", "a </arg_value> b", "<arg_key>"])
def test_glm_s_strings_are_taken_as_they_stand(chat, code):
    for gap in ("", "\n"):
        (call,) = chat.parse(glm("book", gap, code=code, days=1)).calls
        assert (call.arguments, call.error) == ({"code": code, "days": 1}, None)


@using("glm")
@pytest.mark.parametrize("body", ["", "book now", "book<arg_key>code</arg_key>", "<arg_value>1</arg_value>"])
def test_a_malformed_glm_call_spares_the_next(chat, body):
    broken, sound = chat.parse(f"<tool_call>{body}</tool_call>{glm('clock')}").calls
    assert ("malformed" in broken.error, sound.name, sound.error) == (True, "clock", None)


@using("glm", "glm-lines")
def test_strata_writes_a_glm_call_as_the_template_does(chat):
    calls = [{"function": {"name": name, "arguments": arguments}} for name, arguments in BOTH]
    prompt = chat.tokenizer.decode(
        chat.render([USER, {"role": "assistant", "content": "", "tool_calls": calls}])
    )
    assert "".join(chat.dialect.syntax.write([Call(*call) for call in BOTH])) in prompt


@using("granite")
def test_only_the_marker_that_strata_writes_stays_a_marker(chat):
    spelled = "<|tool_call|><|end_of_text|>"

    def markers(text):
        call = {"function": {"name": "book", "arguments": {"code": text}}}
        prompt = chat.render([USER, {"role": "assistant", "content": text, "tool_calls": [call]}])
        return [token for token in prompt if chat.tokenizer.is_control(token)]

    assert markers(spelled) == markers("hello")


@using("toolless")
def test_tools_are_described_after_the_system_message_and_results_come_from_the_user(chat):
    results = [{"role": "tool", "content": text} for text in "ab"]
    messages, tools = chat.dialect.prepare(
        [{"role": "system", "content": "Be brief."}, USER, *results], TOOLS
    )
    assert tools is None
    assert [message["role"] for message in messages] == ["system", "user", "user"]
    assert messages[0]["content"].startswith("Be brief.\n\n")
    assert messages[2]["content"].count("<tool_response>") == 2
    assert chat.dialect.prepare([USER], ()) == ([USER], None)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ({"code": "007"}, {"code": "007"}),
        ({"code": "7"}, {"code": "7"}),
        ({"code": '"null"'}, {"code": '"null"'}),
        ({"code": "  a\n\nb\n"}, {"code": "  a\n\nb\n"}),
        ({"code": ""}, {"code": ""}),
        ({"code": "a </parameter> b"}, {"code": "a </parameter> b"}),
        ({"seat": "None"}, {"seat": None}),
        ({"seat": "aisle"}, {"seat": "aisle"}),
    ],
)
def test_unquoted_values_follow_the_schema(chat, written, meant):
    (call,) = chat.parse(xml("book", **{"code": "x", "days": "1"} | written)).calls
    assert (call.arguments, call.error) == ({"code": "x", "days": 1} | meant, None)


@using("hermes")
def test_json_values_are_converted_only_where_the_schema_asks(chat):
    (call,) = chat.parse(hermes("book", code=7, days="3")).calls
    assert (call.arguments, call.error) == ({"code": "7", "days": 3}, None)


@pytest.mark.parametrize(
    ("chat", "reply", "error", "raw"),
    [
        ("xml", xml("book", code="1", days="next week"), 'integer, not "next week"', "next week"),
        ("hermes", hermes("book", code="1", days="next week"), 'integer, not "next week"', "next week"),
        ("xml", xml("book", code="1"), "days is missing", "book"),
        ("xml", xml("book", code="1", days="NaN"), "integer", "NaN"),
        ("xml", xml("clock", zone="UTC"), "zone is not expected", "UTC"),
        ("xml", xml("fly"), "no tool named 'fly': the tools are book, clock", "fly"),
        ("xml", "<tool_call>\nbook it\n</tool_call>", "malformed", "book it"),
        ("xml", xml("book", code="1").replace("</parameter>", ""), "malformed", "code"),
        (
            "hermes",
            '<tool_call>\n{"name": "book", "arguments": {"code": "1}}\n</tool_call>',
            "malformed",
            '"1}}',
        ),
        (
            "hermes",
            '<tool_call>{"name": "book", "arguments": {"code": "\\ud83d"}}</tool_call>',
            "surrogate",
            "d83d",
        ),
        ("hermes", '<tool_call>{"name": "book", "arguments": [1]}</tool_call>', "malformed", "[1]"),
        ("hermes", "<tool_call>" + "[" * 3000 + "</tool_call>", "malformed", "[[["),
        ("hermes", "<tool_call></tool_call>", "malformed", ""),
    ],
    indirect=["chat"],
    ids=lambda value: value[:20],
)
def test_a_bad_call_is_reported_and_spares_the_next(chat, reply, error, raw):
    write = xml if chat.dialect.syntax.quotes_strings is False else hermes
    parsed = chat.parse(f"{reply}\n{write('clock')}")
    bad, good = parsed.calls
    assert error in bad.error
    assert raw in bad.raw
    assert (good.name, good.error, parsed.text) == ("clock", None, "")


@using("xml", "hermes", "llama3")
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(data=st.data())
def test_no_tokens_make_the_parser_raise(chat, data):
    parts = [
        "<tool_call>",
        "</tool_call>",
        "<think>",
        "</think>",
        "<function=book>",
        "</function>",
        "<|im_start|>",
    ]
    parts += ["<parameter=days>", "</parameter>", '{"name"', ': "book"', "}", "[", '"', "\\", "\n", "x"]
    reply = "".join(data.draw(st.lists(st.sampled_from(parts), max_size=20)))
    parsed = chat.parse([*chat.encode(reply), chat.tokenizer.size], cut_off=data.draw(st.booleans()))
    assert all(call.error or call.name == "book" for call in parsed.calls)


@pytest.mark.parametrize("thought", ["Let me see.\n\nYes 🦩", "", "\n odd \n"])
def test_a_prompt_that_ends_inside_a_thought_starts_with_reasoning(chat, thought):
    reply = f"{thought}\n</think>\n\n  Hello\n"
    parsed = chat.parse(reply, think=True)
    assert (parsed.reasoning, parsed.text) == (thought, "  Hello\n")
    turn = {"role": "assistant", "content": parsed.text, "reasoning_content": parsed.reasoning}
    decode = chat.tokenizer.decode
    assert decode(chat.render([USER, turn])).startswith(decode(chat.render([USER], think=True)) + reply)


@using("hermes")
def test_a_model_may_open_its_own_thought(chat):
    parsed = chat.parse("\n<think>\nHm.\n</think>\n\nHello")
    assert (parsed.reasoning, parsed.text) == ("Hm.", "Hello")
    assert chat.parse(" Hello").text == " Hello"


def test_a_spelled_marker_does_not_end_a_thought(chat):
    parsed = chat.parse(
        chat.tokenizer.encode("It says </think> here", special=False), think=True, cut_off=True
    )
    assert (parsed.reasoning, parsed.text) == ("It says </think> here", "")


def test_stop_strings_apply_to_the_answers_text_only(chat):
    reply = (
        f"END OF thought\n</think>\n\nfine {xml('book', code='END OF', days=1)} so END OF it{xml('clock')}"
    )
    parsed = chat.parse(reply, think=True, stop=["END OF"])
    assert (parsed.reasoning, parsed.text, parsed.stopped) == ("END OF thought", "fine so ", True)
    assert [call.arguments for call in parsed.calls] == [{"code": "END OF", "days": 1}]


def test_a_continuation_is_all_text(chat):
    reply = f"\nHm</think>\n\n{xml('clock')}<|im_start|>"
    parsed = chat.parse(reply, think=True, chat=False)
    assert (parsed.reasoning, parsed.text, parsed.calls) == ("", reply, [])


@using("toolless", "llama3")
@pytest.mark.parametrize("answer", ['{"name": "Ada", "note": "<tool_call>"}', '{"name": "book"}', '{"n": 1}'])
def test_a_structured_answer_beside_tools_is_not_mistaken_for_a_call(chat, answer):
    parsed = chat.parse(answer, structured=True)
    assert (parsed.text, parsed.calls) == (answer, [])


HERMES_BOOK = '<tool_call>\n{"name": "book", %s}\n</tool_call>'


@using("hermes")
@pytest.mark.parametrize(
    "fields",
    [
        '"arguments": {"code": "1", "days": 1, "seat": None}',
        '"args": {"code": "1", "days": 1}',
        '"arguments": {"code": "1", "days": 1}, "seat": "aisle"',
        '"arguments": {"code": "1", "days": 1}}, "seat": "aisle"',
        '"arguments": {"code": "1", "days": 1, "days": 2}',
        '"arguments": {"code": "1", "days": 1}, "parameters": {"seat": "aisle"}',
        '"arguments": false',
    ],
)
def test_json_from_which_an_argument_would_be_lost_is_flagged_with_its_text(chat, fields):
    for reply in (HERMES_BOOK % fields, (HERMES_BOOK % fields).removesuffix("</tool_call>")):
        parsed = chat.parse(reply)
        (call,) = parsed.calls
        assert (call.name, "malformed" in call.error, fields in call.raw, parsed.text) == (
            "book",
            True,
            True,
            "",
        )


@pytest.mark.parametrize(
    "code",
    [
        "a </parameter> b </tool_call> c",
        'text.split("</think>")',
        "a\n</parameter>\nb",
        "a\n</parameter>\n</function>\n</tool_call>\nb",
        f"Like this:\n{xml('book', code=1, seat='aisle')}\n{xml('clock')}\nDone.",
        "<a>\n<parameter name='x'>\n1\n</parameter>\n</a>",
    ],
)
def test_a_value_may_hold_the_tags_of_its_own_call(chat, code):
    parsed = chat.parse(f"Hm\n</think>\n\n{xml('book', code=code, days=1)}", think=True)
    assert [(call.arguments, call.error) for call in parsed.calls] == [({"code": code, "days": 1}, None)]
    assert (parsed.reasoning, parsed.text) == ("Hm", "")


@pytest.mark.parametrize(
    ("chat", "reply"),
    [
        ("xml", "Sure.\n<function=clock>\n</function>"),
        ("xml", "Sure.\n<function=clock>\n</function>\n</tool_call>"),
        ("glm", "Sure.clock</tool_call>"),
        ("hermes", 'Sure.\n{"name": "clock", "arguments": {}}\n</tool_call>'),
        ("mistral-ids", "Sure.[TOOL_CALLS]clock[CALL_ID]a1b2c3d4e[ARGS]{}"),
        ("mistral-list", "Sure.[TOOL_CALLS]clock[ARGS]{}"),
    ],
    indirect=["chat"],
)
def test_the_variants_that_models_write_are_calls_unless_calls_are_ruled_out(chat, reply):
    parsed = chat.parse(reply)
    assert (parsed.text, [(call.name, call.error) for call in parsed.calls]) == ("Sure.", [("clock", None)])
    assert chat.parse(reply, tool_choice="none").text == reply


@using("xml", "glm", "hermes", "granite-form")
@pytest.mark.parametrize(
    "prose",
    [
        "A call opens with `<tool_call>`. The answer is 42.",
        "It goes between <tool_call> and </tool_call>, after </think>.",
        "<tool_call> opens a call, and </tool_call> ends it.",
        "The tag is <tool_call>",
        "It opens with <tool_call>\nand closes with </tool_call>.",
        "<tool_call></tool_call> are the tags.",
        "Opening:\n<tool_call>\nAnd closing:\n</tool_call>",
        "Tags:\n<tool_call>\n<function=NAME>\nThe answer is 42.",
        "Use <function=book> to book.",
        "Write <tool_call>NAME</tool_call> or <tool_call><function=NAME></function></tool_call> there.",
        'Write <tool_call>{"name": ..., "arguments": ...}</tool_call> there.',
        '{"name": "book", "pages": 3}',
    ],
)
def test_talk_of_calls_is_text(chat, prose):
    parsed = chat.parse(prose)
    assert (parsed.text, parsed.calls) == (prose, [])


@pytest.mark.parametrize("before", ["A stray ` here.\n", "```\nnever closed\n", "See `x`", "```\nx\n```"])
def test_code_that_is_closed_or_never_closed_hides_no_call(chat, before):
    assert [call.name for call in chat.parse(before + xml("clock")).calls] == ["clock"]


def test_talk_of_closing_tags_after_a_call_never_joins_its_value(chat):
    call = xml("book", days=1, code="a")
    quoted = chat.parse(f"{call}\nIt ends with `</parameter></function>`.")
    assert (quoted.calls[0].arguments["code"], quoted.text) == (
        "a",
        "It ends with `</parameter></function>`.",
    )
    assert chat.parse(f"{call}\nIt ends with </parameter></function> here.").calls[0].error


def test_a_call_on_one_line_may_hold_tags_too(chat):
    code = "a </parameter> b <parameter=seat> c </tool_call> d"
    (call,) = chat.parse(xml("book", code=code, days=1).replace("\n", "")).calls
    assert (call.arguments, call.error) == ({"code": code, "days": 1}, None)


def test_text_on_the_two_sides_of_a_call_stays_apart(chat):
    assert chat.parse(f"One{xml('clock')}\ntwo").text == "One\ntwo"


@using("gemma")
def test_gemma_s_thought_loses_its_label_and_its_values_keep_their_types(chat):
    call = '<|tool_call>call:book{code:<|"|>a,b:"c"}<|"|>,days:2,seat:None,tags:[<|"|><|"|>]}<tool_call|>'
    parsed = chat.parse(f"<|channel>thought\nthe code\n<channel|>{call}", think=True)
    assert (parsed.reasoning, parsed.text) == ("the code", "")
    assert parsed.calls[0].arguments == {"code": 'a,b:"c"}', "days": 2, "seat": None, "tags": [""]}


@using("gemma", "minimax", "kimi", "deepseek", "deepseek-fenced")
def test_a_template_writes_calls_as_they_are_read(chat):
    written = [Call("book", {"code": "A\n", "days": 2}), Call("clock", {})]
    reply = "".join(chat.dialect.syntax.write(written))
    parsed = chat.parse(reply)
    assert [(call.name, call.arguments) for call in parsed.calls] == [call[:2] for call in written]
    calls = [
        {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}} for call in parsed.calls
    ]
    prompt = chat.tokenizer.decode(chat.render([USER, {"role": "assistant", "tool_calls": calls}]))
    assert reply in prompt
    assert "Books a trip." in prompt


@using("mistral-ids")
def test_ids_take_the_form_that_the_template_insists_on(chat):
    call = {"id": "call_0123456789abcdef", "function": {"name": "clock", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": call["id"], "content": "Noon"}
    prompt = chat.tokenizer.decode(chat.render([USER, {"role": "assistant", "tool_calls": [call]}, result]))
    assert prompt.count(prompt.partition("[CALL_ID]")[2][:9]) == 2


def test_text_and_calls_are_not_held_back(chat):
    parser = ReplyParser(chat.dialect, chat.tokenizer, [], tools=TOOLS, stop=(), chat=True, structured=False)
    assert parser.push(*chat.encode("a")) == [Text("a")]
    reply = xml("clock") + "\n<tool_call>\n<function=book>\n<parameter=code>\nand so on"
    events = [event for token in chat.encode(reply) for event in parser.push(token)]
    (call,) = [event for event in events if isinstance(event, ToolCall)]
    assert call.name == "clock"
