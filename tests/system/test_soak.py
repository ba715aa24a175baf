"""Sixteen clients chat, fork, cancel and disconnect: for a few seconds, or with --slow for ten minutes."""

import gc
import http.client
import itertools
import json
import os
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pytest
from helpers.kl import reported_kl
from helpers.scripted import PATIENCE, log_softmax, prose, settle
from helpers.serving import CHAT, serving
from helpers.systems import WINDOWS

import strata

CLIENTS = 16
ROUNDS = 10
KL_LIMIT = 0.02  # for one reply; rounding gives a thousandth, and another conversation's state gives nats
OPTIONS = {"temperature": 0.8, "max_tokens": 8}


class Oracle:
    """Has one thread, since malloc would keep megabytes of its logits in each client's own arena."""

    def __init__(self, model, thread):
        self.model = model
        self.thread = thread

    def _rows(self, messages, tokens):
        # Asking for every row's logits leaves no prefix to reuse.
        return log_softmax(self.model.logits(self.model.render(messages) + tokens[:-1])[-len(tokens) :])

    def divergence(self, messages, reply):
        rows = self.thread.submit(self._rows, messages, reply.tokens).result()
        return np.mean([reported_kl(*pair) for pair in zip(rows, reply.logprobs, strict=True)])


class Client:
    def __init__(self, model, oracle, port, seed):
        self.model = model
        self.oracle = oracle
        self.port = port
        self.random = random.Random(seed)
        self.counts = Counter()
        self.worst = 0
        self.begin()

    def text(self):
        return prose(self.model, self.random.choice([3, 30, 100]), self.random.randrange(50))

    def begin(self):
        self.session = self.model.session(system=self.text(), logprobs=20, **OPTIONS)

    def chat(self):
        messages = [*self.session.messages, {"role": "user", "content": self.text()}]
        reply = self.session.chat(messages[-1])
        assert self.session.messages == [*messages, reply.message]
        self.worst = max(self.worst, self.oracle.divergence(messages, reply))
        assert self.worst < KL_LIMIT
        if len(messages) > 5:
            self.begin()

    def fork(self):
        self.session = self.session.fork()
        self.chat()

    def cancel(self):
        before = self.session.messages
        with self.session.stream(self.text(), max_tokens=200) as stream:
            list(itertools.islice(stream, self.random.randrange(4)))
            stream.cancel()
        self.session.rewind()
        assert self.session.messages == before

    def time_out(self):
        before = self.session.messages
        with suppress(TimeoutError):
            self.session.chat(self.text(), timeout=self.random.uniform(0.001, 0.05))
            self.session.rewind()
        assert self.session.messages == before

    def disconnect(self):
        messages = [*self.session.messages, {"role": "user", "content": self.text()}]
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)) as connection:
            connection.request("POST", CHAT, json.dumps({"messages": messages, "stream": True}))
            if lines := self.random.randrange(8):
                with connection.getresponse() as response:
                    assert response.status == 200
                    list(itertools.islice(response, lines))

    def run(self, seconds):
        deadline = time.perf_counter() + seconds
        while time.perf_counter() < deadline:
            action = self.random.choice([self.chat, self.fork, self.cancel, self.time_out, self.disconnect])
            action()
            self.counts[action.__name__] += 1


def footprint(model):
    """Megabytes beside mapped weights and cached state, which has a budget; threads; and descriptors."""
    gc.collect()
    _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
    megabytes = ((resident - shared) * os.sysconf("SC_PAGE_SIZE") - model.stats.state_bytes) >> 20
    return megabytes, len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))


def soak(mini_path, rounds, seconds):
    """The clients check their answers. Returns the footprint after each round."""
    with (
        strata.Model(mini_path, threads=2, ram="80MiB") as model,
        strata.Model(mini_path, threads=1, ram="40MiB") as cold,
        serving(strata.openai.app(model)) as port,
        ThreadPoolExecutor(1) as thread,
    ):
        clients = [Client(model, Oracle(cold, thread), port, seed) for seed in range(CLIENTS)]
        footprints = []
        for _ in range(rounds):
            with ThreadPoolExecutor(CLIENTS) as pool:
                list(pool.map(Client.run, clients, itertools.repeat(seconds)))
            settle(model)
            footprints += [] if WINDOWS else [footprint(model)]
    counts = sum((c.counts for c in clients), Counter())
    worst = max(c.worst for c in clients)
    print(f"{dict(counts)}; worst KL {worst:.1e}; MB, threads and descriptors: {footprints}")
    assert len(counts) == 5
    return footprints


def test_answers_stay_right_and_the_footprint_level(mini_path, slow):
    footprints = soak(mini_path, *(ROUNDS, 60) if slow else (2, 2))
    if WINDOWS:
        pytest.skip("the answers were right, and the footprint is read from /proc")
    early = footprints[: len(footprints) // 2]
    late = footprints[len(footprints) // 2 :]
    # The event loop keeps a thread for each client that waited at once, for ten seconds.
    megabytes, threads, descriptors = np.max(late, 0) - np.max(early, 0)
    assert threads <= CLIENTS
    assert descriptors <= 2
    if "libtsan" not in Path("/proc/self/maps").read_text():  # it keeps megabytes for each thread it has seen
        assert megabytes <= (20 if slow else 100)
