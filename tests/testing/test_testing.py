import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

import strata
from strata.testing import ScriptedReply, scripted_model


def square(x: int) -> int:
    """Squares a number."""
    return x * x


@dataclass
class Invoice:
    total: int


def test_replies_come_in_order_and_exactly_whatever_the_sampling():
    replies = ["Hello 🦩 <|im_end|></think>", "", " aaaaaaaa\n"]
    with scripted_model(replies) as model:
        assert isinstance(model, strata.Model)
        assert [model.chat("Hi", temperature=2, frequency_penalty=2).text for _ in replies] == replies


def test_a_session_runs_scripted_calls_and_the_requests_are_recorded():
    calls = [("square", {"x": 12}), ("square", {"x": 3})]
    with scripted_model([ScriptedReply(reasoning="Use it.", tool_calls=calls), "144 and 9"]) as model:
        assert model.session(system="Be <think> brief", tools=[square]).run("Go").text == "144 and 9"
    first, second = model.requests
    assert first.messages == [
        {"role": "system", "content": "Be <think> brief"},
        {"role": "user", "content": "Go"},
    ]
    assert [tool["function"]["name"] for tool in first.tools] == ["square"]
    turn, *results = second.messages[2:]
    assert turn["reasoning_content"] == "Use it."
    assert [call["function"]["arguments"] for call in turn["tool_calls"]] == [{"x": 12}, {"x": 3}]
    assert [result["content"] for result in results] == ["144", "9"]


def test_options_act_as_on_any_model():
    thoughtful = ScriptedReply("one two", reasoning="Hmm.")
    forced = ScriptedReply(reasoning="Hmm.", tool_calls=[("square", {"x": 2})] * 2)
    structured = ScriptedReply('{"total": 5}', reasoning="Hmm.")
    with scripted_model([thoughtful] * 3 + [forced, structured], context=1000) as model:
        assert model.chat("Hi", stop=" two").message["content"] == "one"
        assert model.chat("Hi", think=False).message == {"role": "assistant", "content": "one two"}
        assert model.generate("Count:", max_tokens=5).text == "one t"
        assert (model.requests[-1].prompt, model.requests[-1].messages) == ("Count:", [])
        assert len(model.chat("Hi", tools=[square], tool_choice="required").tool_calls) == 2
        assert model.chat("Hi", schema=Invoice).parsed == Invoice(5)
        with pytest.raises(strata.ContextOverflowError):
            model.chat("x" * 1000)


def test_equal_requests_at_once_each_get_their_own_reply():
    replies = [f"{'the same start ' * 4}{number}" for number in range(6)]
    with scripted_model(replies) as model, ThreadPoolExecutor(6) as pool:
        assert sorted(pool.map(lambda _: model.chat("Hi").text, replies)) == replies


def test_a_script_that_runs_out_or_breaks_a_constraint_says_so():
    with scripted_model(['{"total": 5}', "not JSON"]) as model:
        model.chat("Hi", schema=Invoice)
        with pytest.raises(strata.BackendError, match="rule out its scripted reply"):
            model.chat("Hi", schema=Invoice)
        with pytest.raises(strata.BackendError, match="no reply for request 3"):
            model.chat("Hi")
    with pytest.raises(TypeError, match="should be a list"):
        scripted_model("Hello")


def test_closing_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with scripted_model([]):
        assert list(tmp_path.iterdir())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("drafts", [1, 3, 7])
def test_drafts_right_or_wrong_leave_a_script_as_it_is(drafts):
    replies = ["abcabcabd abcabcabx", "abcabcabd abcd"]
    decoder = strata.SpeculativeDecoder("lookup", drafts=drafts)
    with scripted_model(replies) as model:
        assert [model.chat("abc", decoder=decoder).text for _ in replies] == replies
    assert 0 < decoder.stats.accepted < decoder.stats.drafted


def test_a_long_prompt_takes_one_reply_and_a_prefill_none():
    with scripted_model(["first", "second"]) as model:
        assert model.chat("x" * 1500).text == "first"
        session = model.session(system="Be brief.")
        session.prefill()
        assert (session.chat("Hi").text, len(model.requests)) == ("second", 2)
