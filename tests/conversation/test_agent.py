"""Tool calls, and `Session.run`."""

import json

import pytest
from helpers import DATA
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
def book(booked):
    interruptions = [KeyboardInterrupt()]

    def book(room: str = "any", nights: int = 1):
        """Book a room."""
        if room == "attic":
            raise LookupError("the attic is taken")
        if room == "cellar" and interruptions:
            raise interruptions.pop()
        booked.append(room)
        return {"room": room, "nights": nights}

    return book


@pytest.fixture
def session(model, book):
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

    def wrapped(n: int):
        return double(n)

    model.will_say(call("double", n=4), call("wrapped", n=5), "Eight and ten.")
    session = model.session(tools=[double, wrapped], think=False)
    session.run("Double 4 and 5")
    assert results(session) == ["8", "10"]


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


def only_openais_fields(messages):
    for message in messages:
        for made in message.get("tool_calls", ()):
            del made["error"]
    return messages


@pytest.mark.parametrize("way", ["live", "forked", "saved", "copied", "through a client", "as input"])
def test_a_call_that_was_cut_off_is_never_made(model, session, book, booked, way, tmp_path):
    whole = call("book", room="12", nights=2)
    cut = len(model.tokenize(whole[: whole.index("<parameter=nights")], special=True))
    model.will_say(whole, "Sorry.")
    assert session.run("Book", max_tokens=cut).finish_reason == "length"
    session.save(tmp_path / "a")
    messages = json.loads(json.dumps(session.messages))
    later = {
        "live": lambda: session,
        "forked": session.fork,
        "saved": lambda: model.load_session(tmp_path / "a"),
        "copied": lambda: model.session(messages=messages),
        "through a client": lambda: model.session(messages=only_openais_fields(messages)),
        "as input": model.session,
    }[way]()
    assert later.run(messages if way == "as input" else None, tools=[book], think=False).text == "Sorry."
    assert booked == []
    assert "cut off" in results(later)[0]


def test_a_file_that_does_not_mark_faults_has_no_call_to_make(model, book, booked):
    """Release 0.1.0 wrote it after `max_tokens` had cut `book(room="12", nights=2)` before `nights`."""
    session = model.load_session(DATA / "sessions" / "version-1-cut-call.strata", tools=[book])
    assert session.messages[-1]["tool_calls"][0]["function"] == {
        "name": "book",
        "arguments": '{"room": "12"}',
    }
    for later in (model.session(messages=session.messages, tools=[book], think=False), session):
        model.will_say("Sorry.")
        later.run()
        assert "make the call again" in results(later)[0]
    assert booked == []


def test_a_sound_call_is_made_after_saving(model, session, book, booked, tmp_path):
    model.will_say(call("book", room="12"), "Done.")
    session.chat("Book")
    session.save(tmp_path / "a")
    model.load_session(tmp_path / "a", tools=[book]).run()
    assert booked == ["12"]


def asked(*arguments, **fields):
    calls = [{"function": {"name": "book", "arguments": each}, **fields} for each in arguments]
    return [{"role": "user", "content": "Book"}, {"role": "assistant", "tool_calls": calls}]


@pytest.mark.parametrize("arguments", [None, "", "null", "[]", '{"room": "1'])
def test_arguments_that_were_lost_do_not_become_the_defaults(model, session, booked, arguments):
    model.will_say("Sorry.")
    session.run(asked(arguments, id="1"))
    assert booked == []
    assert "its arguments" in results(session)[0]


@pytest.mark.parametrize("fields", [{}, {"id": "same"}])
def test_calls_without_ids_of_their_own_are_each_made_once(model, session, booked, fields):
    model.will_say("Done.")
    messages = asked({"room": "12"}, {"room": "cellar"}, **fields)
    with pytest.raises(KeyboardInterrupt):
        session.run(messages)
    session.run(messages)
    assert booked == ["12", "cellar"]


@pytest.mark.parametrize(("by_hand", "rest", "order"), [(0, "13", ["mine", "13"]), (1, "12", ["12", "mine"])])
def test_run_makes_the_calls_that_the_user_left(model, session, booked, by_hand, rest, order):
    model.will_say(call("book", room="12") + "\n" + call("book", room="13"), "Done.")
    made = session.chat("Book").tool_calls[by_hand]
    assert session.run({"role": "tool", "tool_call_id": made.id, "content": "mine"}).text == "Done."
    assert booked == [rest]
    assert all(word in result for word, result in zip(order, results(session), strict=True))


@pytest.mark.parametrize("method", ["chat", "run"])
def test_the_model_is_told_of_a_call_that_the_user_passes_over(model, session, booked, method):
    model.will_say(call("book", room="12"), "Fine.", "Done.")
    session.chat("Book")
    pending = session.messages
    getattr(session, method)("Never mind")
    assert booked == []
    assert "no result" in results(session)[0]
    assert "no result" in model.detokenize(model.render([*pending, {"role": "user", "content": "So?"}]))
    session.rewind()
    assert session.messages == pending
    session.run()
    assert booked == ["12"]


def test_the_user_decides_what_the_model_sees_of_an_exception(model, session, caplog):
    def hide(made, error):
        assert (made.name, made.arguments, type(error)) == ("book", {"room": "attic"}, LookupError)
        return "It failed."

    model.will_say(call("book", room="attic"), "Sorry.")
    session.run("Book", on_tool_error=hide)
    assert results(session) == ["It failed."]
    (record,) = [record for record in caplog.records if record.levelname == "WARNING"]
    assert record.exc_info[0] is LookupError


def test_an_error_handler_can_end_the_run(model, session):
    def stop(made, error):
        raise error

    model.will_say(call("book", room="attic"))
    with pytest.raises(LookupError):
        session.run("Book", on_tool_error=stop)
    assert results(session) == []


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
