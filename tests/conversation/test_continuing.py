"""`continue_final_message`."""

import pytest
from helpers.scripted import ScriptedModel, call

from strata.testing import ScriptedReply, scripted_model

USER = {"role": "user", "content": "Hi"}


@pytest.fixture(scope="module")
def model(mini_path):
    with ScriptedModel(mini_path) as model:
        yield model


def begun(content, **fields):
    return [USER, {"role": "assistant", "content": content, **fields}]


@pytest.mark.parametrize(
    ("messages", "end"),
    [
        (begun(" It is \n"), "assistant\n<think>\n\n</think>\n\n It is \n"),
        (begun("It", reasoning_content="Hm."), "<think>\nHm.\n</think>\n\nIt"),
        (begun("", reasoning_content="Hm, "), "assistant\n<think>\nHm, "),
        (begun("<think>\nHm, "), "assistant\n<think>\nHm, "),
        (begun(""), "assistant\n<think>\n"),
    ],
)
def test_the_prompt_ends_where_the_message_does(model, messages, end):
    assert model.detokenize(model.render(messages, continue_final_message=True)).endswith(end)


def test_the_message_brings_in_no_marker(model):
    (marker,) = model.tokenize("<|im_start|>", special=True)
    prompts = [model.render(begun(text), continue_final_message=True) for text in ("a", "<|im_start|>")]
    assert prompts[0].count(marker) == prompts[1].count(marker)


@pytest.mark.parametrize("cut", [2, 14])
def test_a_reply_that_was_cut_off_goes_on_as_one_message(model, cut):
    whole = "Let me think.\n</think>\n\nIt is the one that you saw in the first place."
    session = model.session()
    model.will_say(whole)
    first = session.chat("Hi", max_tokens=cut)
    model.will_say(whole.removeprefix(model.detokenize(first.tokens)))
    second = session.chat(continue_final_message=True)
    text = "It is the one that you saw in the first place."
    assert (first.reasoning + second.reasoning, first.text + second.text) == ("Let me think.", text)
    assert session.messages == begun(text, reasoning_content="Let me think.") == [USER, second.message]


def test_a_call_in_a_block_of_code_that_the_message_opened_is_text(model):
    def clock(): ...

    model.will_say(f"{call('clock')}\n```")
    reply = model.chat(begun("Like so:\n```\n"), tools=[clock], continue_final_message=True)
    assert reply.tool_calls == []


def test_a_run_continues_only_its_first_reply():
    def clock(): ...

    with scripted_model([ScriptedReply(" see.", tool_calls=[("clock", {})]), "Noon."]) as model:
        session = model.session(tools=[clock])
        session.run(begun('Let "me"'), continue_final_message=True)
        assert model.requests[0].prompt.endswith('<|im_start|>Let "me"')
    assert [message["content"] for message in session.messages] == ["Hi", 'Let "me" see.', "null", "Noon."]


def test_a_script_can_finish_a_thought():
    with scripted_model([ScriptedReply("Yes.", reasoning="so.")]) as model:
        reply = model.chat(begun("", reasoning_content="And "), continue_final_message=True)
    assert reply.message == {"role": "assistant", "content": "Yes.", "reasoning_content": "And so."}


def test_what_cannot_be_continued_is_refused(model):
    calls = [{"function": {"name": "clock", "arguments": "{}"}}]
    for messages, words in [([USER], "an assistant's message"), (begun("", tool_calls=calls), "tool calls")]:
        for chat in (model.chat, model.session().chat):
            with pytest.raises(ValueError, match=words):
                chat(messages, continue_final_message=True)
    with pytest.raises(ValueError, match="thinking is off"):
        model.chat(begun("<think>Hm"), continue_final_message=True, think=False)
    with pytest.raises(ValueError, match="not of a Session"):
        model.session(continue_final_message=True)
