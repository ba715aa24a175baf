"""Where a thought ends, and what it leads to."""

import pytest
from helpers.chats import USER, hermes, using, xml

CLOCK = xml("clock")


@pytest.mark.parametrize("code", ["1", 'split("</think>")', "a </think> b", "a\n</think>\nb"])
def test_calls_that_end_the_reply_inside_its_thought_are_calls(chat, code):
    parsed = chat.parse(f"Like {CLOCK}? No.\n{xml('book', code=code, days=1)}\n{CLOCK}\n", think=True)
    assert (parsed.reasoning, parsed.text) == (f"Like {CLOCK}? No.", "")
    assert [(call.arguments, call.error) for call in parsed.calls] == [
        ({"code": code, "days": 1}, None),
        ({}, None),
    ]


@using("hermes")
def test_so_they_are_in_a_thought_that_the_model_opened(chat):
    parsed = chat.parse(f"<think>\nHm.\n{hermes('book', code='</think>', days=1)}")
    assert (parsed.reasoning, [call.arguments["code"] for call in parsed.calls]) == ("Hm.", ["</think>"])


@pytest.mark.parametrize(
    "thought",
    [
        f"{CLOCK}",
        f"{CLOCK}\nOr not.",
        "<tool_call>\n<function=book>\n<parameter=code>\nno, wait",
        'It ends with `</think>`, or "</think>", and starts with <think>.',
        'It is `text.split(</think>)` in "code"',
        "A stray `",
    ],
)
@pytest.mark.parametrize("closing", ["\n</think>\n\n", "</think>"])
def test_drafts_and_quoted_markers_are_reasoning(chat, thought, closing):
    parsed = chat.parse(f"{thought}{closing}Hello\n{CLOCK}", think=True)
    assert (parsed.reasoning, parsed.text, len(parsed.calls)) == (thought, "Hello", 1)


def test_a_call_in_a_thought_that_is_cut_off_is_a_draft(chat):
    parsed = chat.parse(f"Hm.\n{CLOCK}", think=True, cut_off=True)
    assert (parsed.reasoning, parsed.calls) == (f"Hm.\n{CLOCK}", [])


@pytest.mark.parametrize(
    ("reply", "closing"),
    [
        ("Hm", "\n</think>\n\n"),
        (f"{CLOCK} or not", "\n</think>\n\n"),
        ("<tool_call>\n<function=book>\n<parameter=code>\nhalf", "\n</think>\n\n"),
        ("Hm\n</think>\n\n ", ""),
        ("Hm\n</think>\n\nYes", None),
        (f"Hm\n{CLOCK}", None),
    ],
)
def test_a_reply_that_has_only_thought_goes_on_once(chat, reply, closing):
    parser = chat.parser(think=True)
    events = [event for token in chat.encode(reply) for event in parser.push(token)]
    tokens = parser.resumption()
    assert tokens == (None if closing is None else chat.encode(closing))
    if tokens is not None:
        events += [event for token in tokens + chat.encode("Yes") for event in parser.push(token)]
        assert parser.resumption() is None
        assert "".join(event.text for event in events) == reply.replace("\n</think>\n\n", "") + "Yes"


@pytest.mark.parametrize(
    ("reply", "options", "goes_on"),
    [
        ("Hm", {"structured": True}, True),
        (CLOCK, {"tool_choice": "required"}, False),
        (xml("book"), {"tool_choice": "required"}, True),
        (CLOCK, {"tool_choice": "book"}, True),
        (CLOCK, {"tool_choice": "none"}, True),
    ],
)
def test_a_thought_is_no_way_around_a_constraint(chat, reply, options, goes_on):
    parser = chat.parser(think=True, **options)
    for token in chat.encode(reply):
        parser.push(token)
    assert (parser.resumption() is not None) == goes_on


def test_a_reply_without_a_thought_may_be_empty(chat):
    assert chat.parser(think=False).resumption() is None


@pytest.mark.parametrize(
    ("content", "reasoning", "answer"),
    [
        ("<think>old</think>answer", "old", "answer"),
        ("\n<think>\nsee `</think>`\n</think>\n\nsee </think>", "see `</think>`", "see </think>"),
        ("old\n</think>\n\nanswer", "old", "answer"),
        ("<think>cut of", "cut of", ""),
        ("It ends with </think> or `</think>`.", "", "It ends with </think> or `</think>`."),
        ("Write <think>a</think>.", "", "Write <think>a</think>."),
    ],
)
def test_a_thought_in_an_earlier_turns_content_is_its_reasoning(chat, content, reasoning, answer):
    prompt = chat.render([USER, {"role": "assistant", "content": content}, USER])
    assert f"assistant\n<think>\n{reasoning}\n</think>\n\n{answer}<|im_end|>" in chat.tokenizer.decode(prompt)
