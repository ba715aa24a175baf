"""Tool calls, and `Session.run`."""

import pytest
from helpers.scripted import ScriptedModel, call

import strata


@pytest.fixture(scope="module")
def model(mini_path):
    with ScriptedModel(mini_path) as model:
        yield model


@pytest.fixture
def booked():
    return []


@pytest.fixture
def session(model, booked):
    interruptions = [KeyboardInterrupt()]

    def book(room: str = "any", nights: int = 1):
        """Book a room."""
        if room == "attic":
            raise LookupError("the attic is taken")
        if room == "cellar" and interruptions:
            raise interruptions.pop()
        booked.append(room)
        return {"room": room, "nights": nights}

    return model.session(tools=[book], think=False)


def results(session):
    return [message["content"] for message in session.messages if message["role"] == "tool"]


def test_the_real_model_calls_a_tool(mini_path):
    def square(x: int):
        """Square a number."""

    with strata.Model(mini_path, threads=1) as model:
        reply = model.chat("Call square with 12", tools=[square], temperature=0, max_tokens=200)
    assert (reply.finish_reason, [made.name for made in reply.tool_calls]) == ("tool_calls", ["square"])


def test_calls_come_back_as_calls(model, session):
    model.will_say(call("book", room="007") + "\n" + call("book", nights="next week"))
    with session.stream("Book two") as stream:
        good, bad = [event for event in stream if isinstance(event, strata.ToolCall)]
    assert (stream.reply.text, stream.reply.tool_calls) == ("", [good, bad])
    assert good.id != bad.id
    assert (good.arguments, good.error) == ({"room": "007"}, None)
    assert "nights" in bad.error
    assert "next week" in bad.raw


def test_run_calls_tools_until_the_model_answers(model, session):
    model.will_say(call("book", room="12", nights=2), call("book", room="13"), "Done.")
    assert session.run("Book").text == "Done."
    assert results(session) == ['{"room": "12", "nights": 2}', '{"room": "13", "nights": 1}']
    session.rewind()
    assert session.messages == []


def test_errors_go_back_to_the_model(model, session, booked):
    model.will_say(call("book", room="attic"), call("cook"), call("book", nights="many"), "Sorry.")
    assert session.run("Book").text == "Sorry."
    for result, cause in zip(results(session), ["the attic is taken", "cook", "nights"], strict=True):
        assert result.startswith("Error")
        assert cause in result
    assert booked == []


def test_an_async_tool_runs_in_a_sync_session(model):
    async def double(n: int):
        return 2 * n

    model.will_say(call("double", n=4), "Eight.")
    session = model.session(tools=[double], think=False)
    session.run("Double 4")
    assert results(session) == ["8"]


@pytest.mark.parametrize("tool_choice", [None, "required"])
def test_a_retry_repeats_no_side_effect(model, session, booked, tool_choice):
    model.will_say(call("book", room="12") + "\n" + call("book", room="cellar"), "Done.")
    with pytest.raises(KeyboardInterrupt):
        session.run("Book", tool_choice=tool_choice)
    assert booked == ["12"]
    assert session.run("Book", tool_choice=tool_choice, max_tokens=10).text == "Done."
    assert booked == ["12", "cellar"]
    assert [message["role"] for message in session.messages] == [
        "user",
        "assistant",
        "tool",
        "tool",
        "assistant",
    ]


def test_run_stops_at_max_steps_and_can_go_on(model, session, booked):
    model.will_say(call("book", room="1"), call("book", room="2"), "Done.")
    assert (session.run("Book", max_steps=2).finish_reason, booked) == ("tool_calls", ["1"])
    assert (session.run().text, booked) == ("Done.", ["1", "2"])


def test_a_call_that_was_cut_off_is_never_made(model, session, booked):
    whole = call("book", room="12", nights=2)
    cut = len(model.tokenize(whole[: whole.index("<parameter=nights")], special=True))
    model.will_say(whole, "Sorry.")
    assert session.run("Book", max_tokens=cut).finish_reason == "length"
    session.run()
    assert booked == []
    assert "cut off" in results(session)[0]


def test_run_needs_functions(model):
    with pytest.raises(ValueError, match="cannot call search"):
        model.session(tools=[{"name": "search"}]).run("Find")


def test_messages_may_come_as_openai_sends_them(model):
    made = {"id": "1", "type": "function", "function": {"name": "book", "arguments": '{"room": "12"}'}}
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "assistant", "content": None, "tool_calls": [made]},
        {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "ok"}]},
    ]
    prompt = model.detokenize(model.render(messages))
    assert prompt.startswith("<|im_start|>system\nBe brief.")
    assert call("book", room="12") in prompt
