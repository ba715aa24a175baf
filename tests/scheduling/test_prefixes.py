"""Reuse of prefixes across requests, within memory and on disk."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers.scripted import PATIENCE, Probe, ScriptedModel, call, prose, settle

import strata

BRIEF = {"temperature": 0, "max_tokens": 4}
TURN = 50  # tokens; more than a short reply and the next question take


def fresh(reply):
    return reply.usage.prompt_tokens - reply.usage.cached_tokens


def user(text):
    return {"role": "user", "content": text}


def opening(model, tokens, seed=0):
    return [{"role": "system", "content": prose(model, tokens, seed)}, user("One")]


@pytest.mark.parametrize(("path", "length"), [("mini_path", 2000), ("smollm_path", 200)])
def test_turns_edits_and_branches_read_only_what_is_new(request, path, length):
    with strata.Model(request.getfixturevalue(path), threads=1) as model:
        session = model.session(system=prose(model, length), **BRIEF)
        replies = [session.chat("One")]
        branches = session.fork(), session.fork()
        replies.append(session.chat("Two"))
        session.rewind()
        replies.append(session.chat("Two, edited"))
        replies += [branch.chat(text) for branch, text in zip(branches, ["Left", "Right"], strict=True)]
        replies.append(model.chat([session.messages[0], user("Another")], **BRIEF))
        assert replies[0].usage.cached_tokens == 0
        assert all(0 < fresh(reply) < TURN for reply in replies[1:])
        assert model.stats.cached_tokens == sum(reply.usage.cached_tokens for reply in replies)


@pytest.mark.parametrize(("path", "length"), [("mini_path", 1200), ("smollm_path", 150)])
def test_concurrent_questions_read_their_document_once(request, path, length):
    path, probe = request.getfixturevalue(path), Probe()
    questions = ["Who wrote it?", "Who reads it?", "What is it for?", "What is it for?"]
    options = BRIEF | {"logprobs": True, "decoder": None}
    with strata.Model(path, threads=1, device=probe) as model, ThreadPoolExecutor(1) as pool:
        prompts = [f"{prose(model, length)}\n{question}" for question in questions]
        with probe.holding():
            pool.submit(model.generate, "Wait", max_tokens=1)
            assert probe.held.wait(PATIENCE)
            streams = [model.stream([user(prompt)], **options).__enter__() for prompt in prompts]
        replies = [list(stream)[-1].reply for stream in streams]
        assert replies[0].usage.cached_tokens == 0
        assert all(0 < fresh(reply) < TURN for reply in replies[1:])
        assert sum(probe.steps) < replies[0].usage.prompt_tokens + len(questions) * TURN
    with strata.Model(path, threads=1) as model:
        cold = model.chat(prompts[2], **options)
    for reply in replies[2:]:
        assert reply.logprobs[0].logprob == pytest.approx(cold.logprobs[0].logprob, abs=0.05)


def test_a_turn_sent_back_without_its_reasoning_keeps_all_before_it(mini_path):
    with ScriptedModel(mini_path) as model:
        model.will_say("I should look.\n</think>\n\n" + call("look"), "\n</think>\n\nNothing.")
        messages, tools = opening(model, 300), [{"name": "look"}]
        first = model.chat(messages, tools=tools)
        del first.message["reasoning_content"]
        result = {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": "nothing"}
        second = model.chat([*messages, first.message, result], tools=tools)
        assert first.usage.prompt_tokens - 8 <= second.usage.cached_tokens <= first.usage.prompt_tokens


def test_raw_prompts_learn_where_they_part(mini_path):
    with strata.Model(mini_path, threads=1) as model:
        replies = [model.generate([*range(200), end, end], **BRIEF) for end in (1, 2, 3, 3)]
        assert [fresh(reply) for reply in replies] == [202, 202, 2, 1]


@pytest.mark.parametrize("ram", ["25MiB", "40MiB"])
@pytest.mark.parametrize("pinned", [True, False])
def test_side_requests_do_not_evict_the_main_conversation(mini_path, pinned, ram):
    with strata.Model(mini_path, threads=1, ram=ram) as model:
        messages = opening(model, 1000)
        session = model.session(**BRIEF)
        for turn in range(5):
            reply = (
                session.chat(messages[len(session.messages) :]) if pinned else model.chat(messages, **BRIEF)
            )
            assert turn == 0 or fresh(reply) < TURN
            # Without its reasoning the reply differs from what was generated, so only a snapshot can serve.
            messages += [reply.message if pinned else {"role": "assistant", "content": "Yes"}, user("More")]
            for side in range(6):
                model.chat(opening(model, 20, seed=10 * turn + side + 1), **BRIEF)


@pytest.mark.parametrize("how", ["prefill", "fork", "rewind", "retry"])
def test_a_pin_outlasts_longer_requests(mini_path, how):
    with strata.Model(mini_path, threads=1, ram="30MiB") as model:
        session = model.session(system=prose(model, 200), **BRIEF)
        session.prefill()
        if how != "prefill":
            session.chat("One")
        if how == "fork":
            with session:
                session = session.fork()
        elif how == "retry":
            session.rewind()
            session.chat("One", seed=1, temperature=2)
        elif how == "rewind":
            session.chat("Two")
            session.rewind()
        for seed in range(1, 6):
            model.chat(opening(model, 300, seed), **BRIEF)
        assert fresh(session.chat("Other")) < TURN


def test_only_memory_limits_how_many_sessions_keep_their_state(mini_path):
    with strata.Model(mini_path, threads=1, mtp=None, context=256) as model:
        sessions = [model.session(system=f"You are number {i}.", max_tokens=1) for i in range(300)]
        prompts = [session.chat("One").usage.prompt_tokens for session in sessions]
        reused = [session.chat("Two").usage.cached_tokens for session in sessions]
    assert all(cached > prompt - 10 for cached, prompt in zip(reused, prompts, strict=True))


def test_a_prefix_outlasts_the_questions_that_start_from_it(mini_path):
    with strata.Model(mini_path, threads=1, ram="40MiB", context=1024) as model:
        for seed in (0, 1):  # the second finds the cache full of the first's
            prefix = model.tokenize(prose(model, 500, seed))
            model.generate([*prefix, 5], max_tokens=1)
            for first in range(300, 315):
                assert fresh(model.generate([*prefix, *range(first, first + 70)], max_tokens=1)) == 70


def test_closed_sessions_give_their_memory_back(mini_path):
    with strata.Model(mini_path, device="cpu", threads=1, ram="60MiB") as model:
        sessions = [model.session(system=prose(model, 20, seed), **BRIEF) for seed in range(10)]
        for session in sessions:
            with session:
                session.chat("One")
        settle(model)
        assert model.stats.state_bytes < 15 * 2**20


def test_prefixes_survive_a_restart(mini_path, tmp_path):
    def ask(**options):
        with strata.Model(mini_path, threads=1, cache_dir=tmp_path, **options) as model:
            return model.chat(opening(model, 300), **BRIEF)

    cold, warm = ask(), ask()
    assert (cold.usage.cached_tokens, warm.tokens) == (0, cold.tokens)
    assert fresh(warm) < TURN
    assert ask(kv="f16").usage.cached_tokens == 0

    for path in tmp_path.rglob("*.prefix"):
        data = bytearray(path.read_bytes())
        data[-1] ^= 1
        path.write_bytes(data)
    damaged = ask()
    assert (damaged.usage.cached_tokens, damaged.tokens) == (0, cold.tokens)
    assert fresh(ask()) < TURN


def test_the_folder_keeps_the_newest_within_its_limit(mini_path, tmp_path):
    def ask(seed):
        with strata.Model(mini_path, threads=1, cache_dir=tmp_path, cache_size="5MB") as model:
            return model.chat(opening(model, 200, seed), **BRIEF)

    for seed in range(3):
        ask(seed)
        assert 0 < sum(path.stat().st_size for path in tmp_path.rglob("*.prefix")) <= 5e6
    assert fresh(ask(2)) < TURN
    assert ask(0).usage.cached_tokens == 0
