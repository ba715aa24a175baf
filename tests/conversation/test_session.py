"""Sessions: turns, forks, reasoning, schemas, and what a failed turn leaves behind."""

import dataclasses
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers.rewrite import Rewrite
from helpers.scripted import PATIENCE, Probe, ScriptedModel, log_softmax, prose, settle

import strata

BRIEF = {"temperature": 0, "max_tokens": 8, "think": False}
ENDLESS = {"max_tokens": None, "logit_bias": {4080: -np.inf, 4082: -np.inf}}


@dataclasses.dataclass
class Invoice:
    total: int


@pytest.fixture(scope="module")
def probe():
    return Probe()


@pytest.fixture(scope="module")
def model(mini_path, probe):
    with strata.Model(mini_path, device=probe, threads=1, context=512) as model:
        yield model


@pytest.fixture(scope="module")
def scripted(mini_path):
    with ScriptedModel(mini_path) as model:
        yield model


@pytest.fixture
def session(model):
    settle(model)
    with model.session(system="Be brief.", **BRIEF) as session:
        yield session


def roles(session):
    return [message["role"] for message in session.messages]


def test_a_turn_joins_the_history(model, session):
    reply = session.chat("Hi")
    assert session.messages[1:] == [{"role": "user", "content": "Hi"}, reply.message]
    assert model.chat(session.messages[:2], **BRIEF).tokens == reply.tokens
    session.messages[1]["content"] = reply.message["content"] = "changed"
    assert "changed" not in str(session.messages)


def test_a_calls_options_override_the_sessions(session):
    assert len(session.chat("Hi", max_tokens=2).tokens) == 2
    assert len(session.chat("Hi", logit_bias=ENDLESS["logit_bias"]).tokens) == 8


def test_options_are_copied(model):
    variables = {"enable_thinking": False}
    session = model.session(template_options=variables, tools=iter([{"name": "f"}]), max_tokens=1)
    variables.clear()
    expected = model.render([{"role": "user", "content": "Hi"}], [{"name": "f"}], think=False)
    assert session.chat("Hi").usage.prompt_tokens == len(expected)


def test_forks_and_rewinds_are_independent(session):
    session.chat("One")
    fork = session.fork()
    second = session.chat("Two")
    assert fork.chat("Two").tokens == second.tokens
    fork.rewind(2)
    assert (len(fork.messages), len(session.messages)) == (1, 5)
    with pytest.raises(ValueError, match="has 2"):
        session.rewind(3)


@pytest.mark.parametrize("opening", [[], ["system"], ["developer"], ["user"], ["user", "assistant"]], ids=str)
def test_prefill_reads_any_history(mini_path, opening):
    with strata.Model(mini_path, threads=1) as model:
        messages = [{"role": role, "content": prose(model, 100)} for role in opening]
        session = model.session(messages=messages, **BRIEF)
        session.prefill()
        assert session.messages == messages
        usage = session.chat("Hi").usage
        assert usage.cached_tokens >= max(100 * len(opening), 1)


def test_choose_gives_the_models_odds_and_adds_no_turn(model, session):
    asked = {"role": "user", "content": "Well?\nAnswer with exactly one of: A, B, C"}
    logits = model.logits(model.render([*session.messages, asked], think=False), last=1)[0]
    answers = ["B", "C", "A"]
    scores = [logits[model.tokenize(answer)[0]] for answer in answers]
    odds = session.choose("Well?", answers)
    assert list(odds) == answers
    assert np.log(list(odds.values())) == pytest.approx(log_softmax(scores), abs=0.05)
    assert roles(session) == ["system"]


@pytest.mark.parametrize(
    ("answers", "error"), [("ab", TypeError), ([], ValueError), (["a", "a"], ValueError)]
)
def test_choose_refuses_bad_options(session, answers, error):
    with pytest.raises(error, match="options"):
        session.choose("Well?", answers)


def test_a_turn_that_is_too_long_leaves_the_session_usable(model, session):
    with pytest.raises(strata.ContextOverflowError) as caught:
        session.chat(prose(model, 600))
    assert caught.value.needed > 600 > caught.value.limit == 512
    session.chat("Hi")
    assert roles(session) == ["system", "user", "assistant"]


def test_a_timeout_undoes_the_turn_and_stops_the_compute(model, probe, session):
    with probe.holding(), pytest.raises(TimeoutError):
        session.chat("Hi", timeout=0.05, **ENDLESS)
    settle(model)
    assert len(probe.steps) <= 1
    assert roles(session) == ["system"]


def test_cancelling_from_another_thread_keeps_the_partial_turn(probe, session):
    stream = session.stream("Hi", decoder=None, **ENDLESS)  # one token a step
    with ThreadPoolExecutor(1) as pool, probe.holding(step=4), stream:
        pool.submit(lambda: probe.held.wait(PATIENCE) and stream.cancel())
        reply = list(stream)[-1].reply
    assert (reply.finish_reason, len(reply.tokens)) == ("cancelled", 3)
    assert session.messages[-1] == reply.message


def test_cancelling_and_leaving_keeps_the_turn_too(session):
    with session.stream("Hi", **ENDLESS) as stream:
        stream.cancel()
    assert stream.reply.finish_reason == "cancelled"
    assert roles(session) == ["system", "user", "assistant"]


def test_an_abandoned_stream_releases_its_session(model, session):
    for _ in session.stream("Hi", **ENDLESS):
        break
    with session.stream("Hi", **ENDLESS) as stream:
        next(stream)
    settle(model)
    with pytest.raises(strata.ClosedError, match="left before its end"):
        _ = stream.reply
    session.chat("Hi")
    assert roles(session) == ["system", "user", "assistant"]


def test_ctrl_c_at_any_call_leaves_the_session_and_the_model_usable(model):
    def interrupt(frame, event, _):
        nonlocal calls
        if frame.f_code.co_name == "_end":  # cleaning up is as far as a library can go
            sys.setprofile(None)
        elif event in ("call", "c_return") and any(part in frame.f_code.co_filename for part in watched):
            calls += 1
            if calls == at:
                raise KeyboardInterrupt

    watched = ("_conversation", "_scheduling", "_runtime", "threading", "contextlib")
    kept = []
    for at in itertools.count(1):  # noqa: B007 - `interrupt` reads it
        session = model.session(max_tokens=2)
        calls = 0
        try:
            sys.setprofile(interrupt)
            session.chat("Hi")
            break
        except KeyboardInterrupt as error:
            kept.append(error)  # as a notebook does, so that no finalizer comes to the rescue
        session.rewind(0)
        settle(model)
    assert len(kept) > 50


def test_a_session_takes_one_turn_at_a_time(session):
    with session.stream("Hi"), ThreadPoolExecutor(1) as pool:
        assert isinstance(pool.submit(session.chat, "Me too").exception(), strata.BusyError)
        assert session.fork().chat("Me too").tokens


def test_a_closed_session_says_so(session):
    session.close()
    with pytest.raises(strata.ClosedError, match="Session"):
        session.chat("Hi")


def test_eight_threads_get_the_answers_they_would_get_alone(mini_path):
    def talk(model, i):
        session = model.session(max_tokens=16, seed=i, temperature=1)
        return [session.chat(prose(model, 10, seed=10 * i + turn)).tokens for turn in range(2)]

    with strata.Model(mini_path, threads=1, repeatable=True) as model:
        alone = [talk(model, i) for i in range(8)]
    with strata.Model(mini_path, threads=1, repeatable=True) as model, ThreadPoolExecutor(8) as pool:
        assert list(pool.map(talk, [model] * 8, range(8))) == alone


def test_reasoning_has_its_own_field(scripted):
    scripted.will_say("Let me see.\n</think>\n\nFour.", "Five.")
    session = scripted.session()
    reply = session.chat("2 + 2?")
    assert (reply.reasoning, reply.text, reply.message["reasoning_content"]) == (
        "Let me see.",
        "Four.",
        "Let me see.",
    )
    assert scripted.detokenize(reply.tokens[: reply.usage.reasoning_tokens]) == "Let me see.\n</think>"
    reply = session.chat("2 + 3?", think=False)
    assert (reply.reasoning, reply.text, reply.usage.reasoning_tokens) == ("", "Five.", 0)


@pytest.mark.parametrize("ending", ["", "\n</think>\n\n"])
def test_a_reply_that_ends_with_its_thought_goes_on_to_an_answer(scripted, ending):
    scripted.will_say("Let me see." + ending, "Four.")
    reply = scripted.chat("2 + 2?")
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("Let me see.", "Four.", "stop")
    assert scripted.detokenize(reply.tokens) == "Let me see.\n</think>\n\nFour.<|im_end|>"

    scripted.will_say("Let me see.")
    limit = reply.usage.reasoning_tokens
    cut = scripted.chat("2 + 2?", max_tokens=limit)
    assert (cut.finish_reason, len(cut.tokens)) == ("length", limit)


def test_an_effort_reaches_the_template(mini_path, tmp_path):
    template = "{{ reasoning_effort | default('high') }}{% for m in messages %} {{ m.content }}{% endfor %}"
    file = Rewrite(mini_path, tmp_path)
    file.keys["tokenizer.chat_template"] = template
    with strata.Model(file.write(), threads=1) as model:
        assert model.detokenize(model.render([{"role": "user", "content": "Hi"}], think="low")) == "low Hi"


def test_a_thinking_budget_closes_the_thought(model):
    closer = model.tokenize("</think>", special=True)[0]
    bias = ENDLESS["logit_bias"] | {closer: -np.inf}
    reply = model.chat("Hi", think=5, max_tokens=20, temperature=0, logit_bias=bias)
    assert 5 <= reply.tokens.index(closer) <= 6
    assert reply.text


def test_a_schema_binds_the_answer_and_not_the_thought(scripted):
    scripted.will_say(*['Not JSON.\n</think>\n\n{"total": 12}'] * 2)
    reply = scripted.chat("Total?", schema=Invoice)
    assert (reply.reasoning, reply.parsed) == ("Not JSON.", Invoice(12))
    cut = scripted.chat("Total?", schema=Invoice, max_tokens=len(reply.tokens) - 1)
    assert (cut.finish_reason, cut.parsed) == ("length", None)


@pytest.mark.parametrize("constraint", [{"regex": "left|right"}, {"grammar": 'root ::= "left" | "right"'}])
def test_a_constraint_replaces_the_sessions(model, constraint):
    assert model.session(schema=Invoice, **BRIEF).chat("Which?", **constraint).text in ("left", "right")


def test_an_answer_that_a_validator_refuses_undoes_the_turn(scripted):
    pydantic = pytest.importorskip("pydantic")

    class Even(pydantic.BaseModel):
        n: int

        @pydantic.field_validator("n")
        @classmethod
        def is_even(cls, n):
            assert n % 2 == 0, "it is odd"
            return n

    scripted.will_say('{"n": 3}', '{"n": 4}')
    session = scripted.session(schema=Even, think=False)
    with pytest.raises(strata.SchemaError, match=r'(?s)"n": 3.*it is odd'):
        session.chat("Pick")
    assert session.messages == []
    assert session.chat("Pick").parsed == Even(n=4)


def test_an_unsupported_schema_is_refused_before_the_prompt_is_read(model, session):
    before = model.stats.prompt_tokens
    with pytest.raises(strata.SchemaError, match="uniqueItems"):
        session.chat("List", schema={"type": "array", "uniqueItems": True})
    assert model.stats.prompt_tokens == before
