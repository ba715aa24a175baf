"""gpt-oss's channels: reading replies, writing histories, and holding a model to them."""

import json

import numpy as np
import pytest
from data.families import seeded
from helpers import DATA
from helpers.chats import ADDED_TAGS, USER, book, clock, using
from helpers.rewrite import Rewrite

import strata
from strata.quant import convert

THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
CALL = '{"code": "A1", "days": 2}'


@using("harmony")
@pytest.mark.parametrize(
    ("reply", "reasoning", "text"),
    [
        (f"{THOUGHT}<|channel|>final<|message|>Yes.", "Hm.", "Yes."),
        (f"{THOUGHT}{THOUGHT}<|channel|>final <|constrain|>JSON<|message|>{{}}", "Hm.\n\nHm.", "{}"),
        (
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant<|channel|>final<|message|>No.",
            "",
            "Wait.\n\nNo.",
        ),
        ("<|channel|>analysis<|message|>Hm.<|channel|>final Yes.", "Hm.", "Yes."),
        ("No channel at all. " * 20, "", "No channel at all. " * 20),
        ("assistant is a word", "", "assistant is a word"),
    ],
)
def test_channels_become_reasoning_and_text(chat, reply, reasoning, text):
    parsed = chat.parse(reply)
    assert (parsed.reasoning, parsed.text, parsed.calls) == (reasoning, text, [])


@using("harmony")
def test_spelled_markers_are_text_and_stop_strings_spare_the_thought(chat):
    text = "Use <|end|><|channel|>analysis here"
    tokens = chat.encode(f"{THOUGHT}<|channel|>final<|message|>") + chat.tokenizer.encode(f"{text}Hm.", False)
    parsed = chat.parse(tokens, stop=["Hm"])
    assert (parsed.reasoning, parsed.text, parsed.stopped) == ("Hm.", text, True)


@using("harmony")
@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.book <|constrain|>json<|message|>",
        " to=functions.book<|channel|>commentary json<|message|>",
        "<|channel|>analysis to=functions.book code<|message|>",
        "<|channel|>commentary to=book<|channel|>commentary<|message|>",
        "<|channel|>commentary to=functions.book json",
    ],
)
def test_a_message_to_a_tool_is_a_call(chat, header):
    parsed = chat.parse(THOUGHT + header + CALL)
    assert (parsed.reasoning, parsed.text) == ("Hm.", "")
    assert [(call.name, call.arguments, call.error) for call in parsed.calls] == [
        ("book", json.loads(CALL), None)
    ]
    assert len(parsed.deltas) > 1 or "<|message|>" not in header


@using("harmony")
def test_a_faulty_call_is_flagged_and_no_header_is_shown(chat):
    reply = chat.encode(
        f"{THOUGHT}<|channel|>commentary to=functions.book <|constrain|>json<|message|>{CALL}"
    )
    for length in range(len(reply)):
        parsed = chat.parse(reply[:length], cut_off=True)
        assert parsed.text == ""
        assert all(call.error for call in parsed.calls)
    for name, body, cause in [
        ("book", CALL + " and", "JSON"),
        ("python", "1 + 1", "JSON"),
        ("book", "{}", "code"),
    ]:
        (call,) = chat.parse(f"<|channel|>commentary to={name}<|message|>{body}").calls
        assert (call.name, call.raw, cause in call.error) == (name, body, True)


@using("harmony")
def test_each_of_several_calls_is_shown_with_its_result(chat):
    calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in ("book", "clock")]
    turn = {"role": "assistant", "content": "Both.", "reasoning_content": "Hm.", "tool_calls": calls}
    results = [{"role": "tool", "tool_call_id": name, "content": name.upper()} for name in ("book", "clock")]
    prompt = chat.tokenizer.decode(chat.render([USER, turn, *results]))
    assert "Hm.\n\nBoth." in prompt
    for name in ("book", "clock"):
        assert f"{{}}<|call|><|start|>functions.{name}<|message|>{name.upper()}" in prompt


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A random one, which says only what masks and biases make it say."""
    folder = tmp_path_factory.mktemp("harmony")
    file = Rewrite(convert(seeded.save(folder / "checkpoint", "gpt-oss"), folder / "plain.gguf"), folder)
    tokens = file.keys["tokenizer.ggml.tokens"]
    added = [tag for tag in ADDED_TAGS["harmony"] if tag not in tokens]
    tokens[-len(added) :] = added
    file.keys["tokenizer.ggml.token_type"] = np.int32(
        [*file.keys["tokenizer.ggml.token_type"][: -len(added)], *[3] * len(added)]
    )
    file.keys["tokenizer.chat_template"] = (DATA / "chat" / "harmony.jinja").read_text()
    with strata.Model(file.write(), device="cpu", threads=1, context=2048) as model:
        yield model


def biased(model, **biases):
    bias = {model.tokenize(text, special=True)[0]: value for text, value in biases.items()}
    return {"logit_bias": bias, "temperature": 0}


def spelled(model, reply):
    return model.detokenize(reply.tokens)


def test_a_thought_keeps_to_its_budget_and_the_answer_to_its_grammar(model):
    reply = model.chat("Hi", think=5, regex="[0-9]{3}", **biased(model, a=50, x=30))
    assert (reply.reasoning, reply.finish_reason) == ("aaaaa", "stop")
    assert reply.text.isdigit()
    assert spelled(model, reply).startswith(
        "<|channel|>analysis<|message|>aaaaa<|end|><|start|>assistant<|channel|>final"
    )
    assert model.detokenize(reply.tokens[reply.usage.reasoning_tokens :]).startswith("<|start|>")
    plain = model.chat("Hi", think=False, max_tokens=10, **biased(model, a=50))
    assert (plain.reasoning, plain.text) == ("", "aaa")


def test_a_reply_that_ends_with_its_thought_goes_on(model):
    reply = model.chat(
        [USER, {"role": "assistant", "content": "", "reasoning_content": "Hm"}],
        continue_final_message=True,
        regex="yes",
        **biased(model, **{"<|return|>": 50}),
    )
    assert (reply.text, reply.message["reasoning_content"]) == ("yes", "Hm")


def test_a_run_makes_its_call_and_reuses_its_prefix(model):
    session = model.session(system="Be brief. " * 30, tools=[clock, book], think=False, max_tokens=60, seed=0)
    reply = session.run("What time is it?", tool_choice="clock", max_steps=2)
    assert [message["role"] for message in session.messages[2:4]] == ["assistant", "tool"]
    assert session.messages[2]["tool_calls"][0]["function"] == {"name": "clock", "arguments": "{}"}
    assert reply.usage.cached_tokens > 0.4 * reply.usage.prompt_tokens


def test_an_answer_is_continued_and_chosen_on_the_final_channel(model):
    begun = [USER, {"role": "assistant", "content": "I pick"}]
    assert model.detokenize(model.render(begun, continue_final_message=True)).endswith(
        "final<|message|>I pick"
    )
    assert model.chat(begun, continue_final_message=True, regex=" red").text == " red"
    assert sum(model.session().choose("Which?", ["red", "blue"]).values()) == pytest.approx(1)
