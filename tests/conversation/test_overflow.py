"""Conversations that outgrow the context. A token is a byte here."""

from itertools import repeat

import pytest

import strata
from strata.testing import ScriptedReply, scripted_model

CONTEXT = 4000


def read(size: int):
    return "x" * size


def reading(*sizes):
    return ScriptedReply(tool_calls=[("read", {"size": size}) for size in sizes])


def results(messages):
    return [message["content"] for message in messages if message["role"] == "tool"]


@pytest.mark.parametrize("overflow", ["error", "trim"])
@pytest.mark.parametrize("size", [3100, 100_000])
def test_a_result_that_does_not_fit_becomes_an_error(overflow, size):
    with scripted_model([reading(300, size), "Too long.", "Fine."], context=CONTEXT) as model:
        session = model.session(tools=[read], overflow=overflow)
        with session.stream_run("Read") as stream:
            *_, last = [event for event in stream if isinstance(event, strata.ToolResult)]
        assert results(session.messages) == results(model.requests[1].messages) == ["x" * 300, last.content]
        assert (last.is_error, last.call.arguments) == (True, {"size": size})
        assert f"{size} characters" in last.content
        assert session.chat("And now?").text == "Fine."


def test_a_history_that_ends_with_such_a_result_can_go_on():
    with scripted_model([reading(9000), "Fine."], context=CONTEXT) as model:
        session = model.session(tools=[read])
        with session.stream_run("Read") as stream:
            next(event for event in stream if isinstance(event, strata.ToolResult))
        with pytest.raises(strata.ContextOverflowError):
            session.chat("y" * CONTEXT)
        assert session.chat("Never mind").text == "Fine."


def test_trimming_is_seldom_and_keeps_the_history(tmp_path):
    with scripted_model(repeat("OK."), context=CONTEXT) as model:
        session = model.session(system="Be brief.", overflow="trim")
        firsts = []
        for turn in range(60):
            usage = session.chat(f"{turn} " + "x" * 100).usage
            seen = model.requests[-1].messages
            system, first = seen[:2]
            assert (system["content"], first["role"], seen[-1]) == ("Be brief.", "user", session.messages[-2])
            assert usage.prompt_tokens <= 0.75 * CONTEXT
            assert first not in firsts or usage.prompt_tokens - usage.cached_tokens < 250
            firsts += [first] * (first not in firsts)
        assert 2 < len(firsts) < 10
        assert len(session.messages) == 121

        session.save(tmp_path / "a")
        loaded = model.load_session(tmp_path / "a")
        loaded.prefill()
        assert loaded.chat("More").usage.cached_tokens > 0
        model.chat(loaded.messages[:-1], overflow="trim")
        assert model.requests[-1] == model.requests[-2]
        with pytest.raises(strata.ContextOverflowError):
            session.chat("More", overflow="error")
        with pytest.raises(strata.ContextOverflowError):
            session.chat("x" * CONTEXT)


def test_a_long_run_loses_its_oldest_rounds_and_keeps_its_task():
    with scripted_model([*[reading(400)] * 15, "Done."], context=CONTEXT) as model:
        assert model.session(tools=[read], overflow="trim").run("The task").text == "Done."
        task, *rounds = model.requests[-1].messages
        assert task["content"] == "The task"
        assert [message["role"] for message in rounds] == ["assistant", "tool"] * (len(rounds) // 2)
        assert set(results(rounds)) == {"x" * 400}
