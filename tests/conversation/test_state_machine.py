"""Whatever happens to Sessions, each next token has the odds that a cold run gives it."""

import itertools

import numpy as np
from helpers.kl import reported_kl
from helpers.scripted import log_softmax, prose
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, rule, run_state_machine_as_test

import strata

KL_LIMIT = 2e-3
OPTIONS = {"temperature": 0, "max_tokens": 6, "logprobs": 20}
TEXTS = st.tuples(st.sampled_from([3, 40, 90]), st.integers(0, 2))


def test_every_state_equals_a_cold_run(mini_path, tmp_path):
    cold = strata.Model(mini_path, threads=1, ram="20MiB")
    seeds = itertools.count(10)

    class Sessions(RuleBasedStateMachine):
        sessions = Bundle("sessions")  # each with the messages that it should have

        def __init__(self):
            super().__init__()
            self.model = strata.Model(mini_path, threads=1, ram="30MiB")

        def teardown(self):
            self.model.close()

        def question(self, text):
            return {"role": "user", "content": prose(self.model, *text)}

        def check(self, session, messages, question, reply):
            ids = cold.render([*messages, question]) + reply.tokens[:-1]
            # Asking for every row's logits leaves no prefix to reuse.
            rows = log_softmax(cold.logits(ids)[-len(reply.tokens) :])
            assert np.mean([reported_kl(*pair) for pair in zip(rows, reply.logprobs, strict=True)]) < KL_LIMIT
            messages += [question, reply.message]
            assert session.messages == messages

        @rule(target=sessions, text=TEXTS)
        def begin(self, text):
            session = self.model.session(system=prose(self.model, *text), **OPTIONS)
            return session, session.messages

        @rule(pair=sessions, text=TEXTS)
        def chat(self, pair, text):
            self.check(*pair, self.question(text), pair[0].chat(self.question(text)))

        @rule(pair=sessions, text=TEXTS, events=st.integers(0, 3))
        def abandon(self, pair, text, events):
            with pair[0].stream(self.question(text), max_tokens=100, logit_bias={4082: -np.inf}) as stream:
                list(itertools.islice(stream, events))
            self.chat(pair, text)

        @rule(pair=sessions, text=TEXTS)
        def cancel(self, pair, text):
            with pair[0].stream(self.question(text)) as stream:
                next(stream)
                stream.cancel()
            pair[1].extend([self.question(text), stream.reply.message])
            self.chat(pair, text)

        @rule(target=sessions, pair=sessions)
        def fork(self, pair):
            return pair[0].fork(), pair[1].copy()

        @rule(pair=sessions, text=TEXTS)
        def edit(self, pair, text):
            if len(pair[1]) > 1:
                pair[0].rewind()
                del pair[1][-2:]
            self.chat(pair, text)

        @rule(pair=sessions)
        def prefill(self, pair):
            pair[0].prefill()

        @rule()
        def evict(self):
            for seed in itertools.islice(seeds, 3):
                self.model.session(system=prose(self.model, 5, seed)).chat("Hi", max_tokens=1)

        @rule(target=sessions, pair=sessions, text=TEXTS)
        def save_and_load(self, pair, text):
            pair[0].save(tmp_path / "a.strata")
            with strata.Model(mini_path, threads=1) as restarted:
                self.chat((restarted.load_session(tmp_path / "a.strata"), pair[1].copy()), text)
            return self.model.load_session(tmp_path / "a.strata"), pair[1].copy()

    limits = settings(
        max_examples=12,
        stateful_step_count=14,
        deadline=None,
        derandomize=True,
        suppress_health_check=list(HealthCheck),
    )
    with cold:
        run_state_machine_as_test(Sessions, settings=limits)
