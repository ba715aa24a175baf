"""Drafts never change an answer, whoever makes them and whatever else the request asks for."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
from helpers import kl
from helpers.rewrite import Rewrite
from helpers.scripted import PATIENCE, Probe, prose, wait_until

import strata
from strata import DraftStats, SpeculativeDecoder

# Replies cross position 128, where a page ends and the indexer starts to drop blocks.
PROMPT = kl.texts("mini")["medium"].ids[:115].tolist()
GREEDY = {"temperature": 0, "max_tokens": 32}
SEEDED = {"temperature": 0.8, "seed": 3, "max_tokens": 32}
VOCABULARY = 4096


class Oracle:
    """Knows whole texts, and is wrong at the drafted rows that `wrong(position, row)` picks."""

    def __init__(self, *texts, wrong=lambda position, row: False):
        self.texts = texts
        self.wrong = wrong

    def propose(self, tokens, limit):
        at = len(tokens)
        text = next(text for text in self.texts if text[:at] == tokens)
        return [(id + self.wrong(at + row, row)) % VOCABULARY for row, id in enumerate(text[at : at + limit])]


class Calling:
    def __init__(self, function):
        self.function = function
        self.calls = 0

    def propose(self, tokens, limit):
        self.calls += 1
        return self.function()


@pytest.fixture(scope="module")
def opened(mini_path):
    return lambda **options: strata.Model(mini_path, threads=1, **options)


@pytest.fixture(scope="module")
def model(opened):
    with opened() as model:
        model.generate(PROMPT, max_tokens=1)  # so that every reply starts from the same cached state
        yield model


@pytest.fixture(scope="module")
def small(opened):
    with opened(mtp=None, kv="f16") as model:
        yield model


@pytest.fixture(scope="module")
def plain(model):
    return cache(lambda **options: model.generate(PROMPT, decoder=None, **options))


def knowing(reply, drafts=7, **options):
    return SpeculativeDecoder(Oracle(PROMPT + reply.tokens, **options), drafts=drafts)


def said(reply):
    return reply.tokens, reply.text, reply.finish_reason, reply.logprobs, reply.parsed


@pytest.mark.parametrize("drafts", [None, *range(1, 8)])
@pytest.mark.parametrize("drafter", ["auto", "mtp", "lookup", "model", "custom"])
@pytest.mark.parametrize("options", [GREEDY, SEEDED], ids=["greedy", "seeded"])
def test_every_drafter_and_width_gives_the_plain_reply(model, small, plain, options, drafter, drafts):
    expected = plain(logprobs=3, **options)
    half_right = Oracle(PROMPT + expected.tokens, wrong=lambda position, row: position % 4 < 2)
    decoder = SpeculativeDecoder({"model": small, "custom": half_right}.get(drafter, drafter), drafts=drafts)
    reply = model.generate(PROMPT, decoder=decoder, logprobs=3, **options)
    assert said(reply) == said(expected)
    assert reply.usage.accepted_tokens > 0 or drafts is None  # that choice depends on the machine's speed


@pytest.mark.parametrize("rejected", range(7))
@pytest.mark.parametrize("options", [GREEDY, SEEDED], ids=["greedy", "seeded"])
def test_a_rejection_at_every_row(model, plain, options, rejected):
    expected = plain(logprobs=3, **options)
    decoder = knowing(expected, wrong=lambda position, row: row == rejected)
    assert said(model.generate(PROMPT, decoder=decoder, logprobs=3, **options)) == said(expected)
    assert decoder.stats.windows == -(-31 // (rejected + 1))


def converse(model, path, decoder):
    """Turns that start from the state which drafts leave: next, forked, rewound and saved."""
    session = model.session(system=prose(model, 90), decoder=decoder, think=False, logprobs=2, **SEEDED)
    replies = [session.chat("Write a loop", max_tokens=13)]
    fork = session.fork()
    replies += [session.chat("And another", max_tokens=10), fork.chat("Why?", max_tokens=10)]
    session.save(path)
    session.rewind()
    replies.append(session.chat("Shorter", max_tokens=10))
    prompt = PROMPT + model.generate(PROMPT, decoder=decoder, **GREEDY).tokens
    replies.append(model.generate([*prompt, 5, 6], decoder=decoder, logprobs=2, **GREEDY))
    return replies


@pytest.fixture(scope="module")
def conversation(opened, tmp_path_factory):
    def conversation(decoder):
        path = tmp_path_factory.mktemp("sessions") / "a.strata"
        with opened() as model:
            replies = converse(model, path, decoder)
        with opened() as model:
            replies.append(model.load_session(path, decoder=decoder).chat("Go on", max_tokens=10))
        assert min(reply.usage.cached_tokens for reply in replies[1:]) > 90
        return [(said(reply), reply.usage.cached_tokens) for reply in replies]

    return cache(conversation)


@pytest.mark.parametrize(
    "drafter", ["mtp", "lookup", Calling(lambda: [7] * 7)], ids=["mtp", "lookup", "wrong"]
)
def test_later_turns_forks_and_saved_sessions(conversation, drafter):
    decoder = SpeculativeDecoder(drafter, drafts=5)
    assert conversation(decoder) == conversation(None)
    assert decoder.stats.drafted > decoder.stats.accepted


def test_sequences_with_different_drafters_share_their_steps(opened):
    probe = Probe()
    shared = SpeculativeDecoder("mtp", drafts=3)
    decoders = [shared, shared, SpeculativeDecoder("lookup", drafts=7), "auto", None]
    requests = [SEEDED | {"seed": seed} for seed in range(len(decoders))]
    with opened(device=probe) as model, ThreadPoolExecutor(len(decoders)) as pool:
        model.generate(PROMPT, max_tokens=1)
        expected = [model.generate(PROMPT, decoder=None, **options).tokens for options in requests]
        with probe.holding():
            futures = [
                pool.submit(model.generate, PROMPT, decoder=decoder, **options)
                for decoder, options in zip(decoders, requests, strict=True)
            ]
            wait_until(lambda: (stats := model.stats).running + stats.queued == len(decoders))
        replies = [future.result(PATIENCE) for future in futures]
    assert [reply.tokens for reply in replies] == expected
    assert max(probe.steps) >= 11  # the head's two verification batches, and a row of each other request
    assert shared.stats.accepted == sum(reply.usage.accepted_tokens for reply in replies[:2]) > 0


@pytest.mark.parametrize(
    "options",
    [
        {"presence_penalty": 1.5, "frequency_penalty": 0.5},
        {"repetition_penalty": 1.3},
        {"top_k": 5, "top_p": 0.9, "min_p": 0.05},
        {"regex": r"[a-z]{3}( [a-z]{2,6}){8}\."},
        {"schema": {"type": "array", "items": {"type": "integer"}, "minItems": 5, "maxItems": 5}},
    ],
    ids=lambda options: next(iter(options)),
)
def test_penalties_filters_and_constraints_apply_to_every_row(model, options):
    expected = model.generate(PROMPT, decoder=None, **SEEDED | options)
    sometimes = knowing(expected, wrong=lambda position, row: position % 5 == 0)
    for decoder in (sometimes, SpeculativeDecoder("mtp", drafts=4)):
        assert said(model.generate(PROMPT, decoder=decoder, **SEEDED | options)) == said(expected)
    assert sometimes.stats.accepted > 0


@pytest.mark.parametrize("length", range(9, 18))
def test_max_tokens_or_a_stop_string_ends_a_verification_batch_at_any_row(model, plain, length):
    whole = plain(**SEEDED)
    stop = model.detokenize(whole.tokens[length - 3 : length])
    for options in (SEEDED | {"max_tokens": length}, SEEDED | {"stop": stop}):
        reply = model.generate(PROMPT, decoder=knowing(whole), **options)
        assert said(reply) == said(plain(**options))
        assert reply.usage.accepted_tokens <= reply.usage.drafted_tokens


def test_an_end_token_ends_a_verification_batch(model):
    options = {"regex": "one two three", "temperature": 0}
    expected = model.generate(PROMPT, decoder=None, **options)
    beyond = SpeculativeDecoder(Oracle(PROMPT + expected.tokens + [5] * 7), drafts=7)
    assert said(model.generate(PROMPT, decoder=beyond, **options)) == said(expected)
    assert (expected.finish_reason, beyond.stats.accepted) == ("stop", len(expected.tokens) - 1)


@pytest.mark.parametrize("room", [2, 5, 13])
def test_the_contexts_end_inside_a_verification_batch(opened, room):
    with opened(context=len(PROMPT) + room) as model:
        expected = model.generate(PROMPT, decoder=None, temperature=0)
        assert (len(expected.tokens), expected.finish_reason) == (room, "length")
        for decoder in (knowing(expected), SpeculativeDecoder("mtp", drafts=7)):
            assert said(model.generate(PROMPT, decoder=decoder, temperature=0)) == said(expected)


def test_stats_and_usage_count_the_drafts(model, plain):
    options = GREEDY | {"max_tokens": 17}
    decoder = knowing(plain(**options), drafts=3)
    assert decoder.stats.tokens_per_window == 0
    for _ in range(2):
        usage = model.generate(PROMPT, decoder=decoder, **options).usage
        assert (usage.drafted_tokens, usage.accepted_tokens) == (12, 12)
    assert decoder.stats == DraftStats(windows=8, drafted=24, accepted=24, tokens=32)
    assert decoder.stats.tokens_per_window == 4
    assert plain(**options).usage.drafted_tokens == 0


def test_a_draft_model_draws_with_the_requests_seed_and_keeps_little(model, opened):
    with opened() as twin:
        decoder = SpeculativeDecoder(twin, drafts=1)
        # The twin reads prompt rows, which round differently, so a share takes many draws to show.
        model.generate(PROMPT, decoder=decoder, **SEEDED | {"max_tokens": 200})
        assert decoder.stats.accepted >= 0.9 * decoder.stats.drafted > 0
        assert len(twin._runtime.scheduler._prefixes) <= 3


def test_a_drafter_that_is_always_wrong_is_soon_left_alone(model, plain):
    options = GREEDY | {"max_tokens": 200}
    decoder = knowing(plain(**options), drafts=None, wrong=lambda position, row: True)
    assert model.generate(PROMPT, decoder=decoder, **options).tokens == plain(**options).tokens
    assert decoder.stats.drafted < decoder.stats.windows


@pytest.mark.parametrize(
    "proposal",
    [
        lambda: 1 / 0,
        lambda: [VOCABULARY],
        lambda: [-1],
        lambda: [2**40],
        lambda: [1.0],
        lambda: "a",
        lambda: None,
    ],
)
def test_a_faulty_drafter_is_dropped_for_that_request(model, plain, caplog, proposal):
    drafter = Calling(proposal)
    for request in (1, 2):
        reply = model.generate(PROMPT, decoder=SpeculativeDecoder(drafter, drafts=3), **GREEDY)
        assert reply.tokens == plain(**GREEDY).tokens
        assert drafter.calls == caplog.text.count("Calling is dropped") == request


def test_drafts_past_the_limit_are_ignored(model, plain):
    decoder = SpeculativeDecoder(Calling(lambda: range(10**9)), drafts=2)
    assert model.generate(PROMPT, decoder=decoder, **GREEDY).tokens == plain(**GREEDY).tokens
    assert 0 < decoder.stats.drafted <= 2 * decoder.stats.windows


@pytest.mark.parametrize(
    "call", [lambda m: m.generate([1]), lambda m: m.logits([1]), lambda m: m.session().fork()]
)
def test_a_drafter_cannot_call_its_own_model(model, plain, caplog, call):
    decoder = SpeculativeDecoder(Calling(lambda: call(model)), drafts=3)
    assert (
        model.generate(PROMPT, decoder=decoder, timeout=PATIENCE, **GREEDY).tokens == plain(**GREEDY).tokens
    )
    assert "BusyError" in caplog.text


def test_a_draft_model_that_is_closed_or_full_is_dropped(model, opened, plain, caplog):
    with opened(context=len(PROMPT) + 10) as short:
        decoder = SpeculativeDecoder(short, drafts=4)
        assert model.generate(PROMPT, decoder=decoder, **GREEDY).tokens == plain(**GREEDY).tokens
    assert model.generate(PROMPT, decoder=decoder, **GREEDY).tokens == plain(**GREEDY).tokens
    assert [record.exc_info[0] for record in caplog.records] == [
        strata.ContextOverflowError,
        strata.ClosedError,
    ]


def test_a_masker_that_fails_ends_only_its_request(model, plain, monkeypatch):
    def stuck(masker, token):
        raise strata.SchemaError("stuck")

    monkeypatch.setattr("strata._chat.masker.LogitMasker.advance", stuck)
    with model.stream(PROMPT, **GREEDY | {"max_tokens": 200}) as other:
        with pytest.raises(strata.SchemaError, match="stuck"):
            model.generate(PROMPT, regex="[a-z ]{40}")
        assert list(other)[-1].reply.tokens == plain(**GREEDY | {"max_tokens": 200}).tokens


def test_an_unfit_decoder_is_refused_when_a_model_is_given_it(model, small, mini_path, tmp_path):
    other = Rewrite(mini_path, tmp_path)
    tokens = other.keys["tokenizer.ggml.tokens"]
    tokens[40], tokens[41] = tokens[41], tokens[40]
    with strata.Model(other.write(), threads=1) as stranger:
        for target, drafter, cause in (
            (model, stranger, "another vocabulary"),
            (model, model, "for itself"),
            (small, "mtp", 'without an MTP head.*mtp="unsloth/'),
        ):
            with pytest.raises(ValueError, match=cause):
                target.session(decoder=SpeculativeDecoder(drafter))
            with pytest.raises(ValueError, match=cause):
                target.generate(PROMPT, decoder=SpeculativeDecoder(drafter))


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda model: SpeculativeDecoder("ngram"), ValueError),
        (lambda model: SpeculativeDecoder(None), TypeError),
        (lambda model: SpeculativeDecoder(drafts=0), ValueError),
        (lambda model: SpeculativeDecoder(drafts=8), ValueError),
        (lambda model: model.session(decoder="ngram"), ValueError),
        (lambda model: model.generate(PROMPT, decoder=True), TypeError),
    ],
)
def test_wrong_arguments(model, make, error):
    with pytest.raises(error, match=r"draft|decoder"):
        make(model)


def test_only_a_decoders_name_is_saved(model, small, tmp_path):
    def reloaded(decoder, into):
        model.session(decoder=decoder).save(tmp_path / "a")
        return into.load_session(tmp_path / "a")._history.options.get("decoder", "auto")

    assert [reloaded(name, model) for name in ("mtp", "lookup", None)] == ["mtp", "lookup", None]
    assert reloaded(SpeculativeDecoder("lookup"), model) == reloaded("mtp", small) == "auto"
