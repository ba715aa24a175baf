"""Backends that let a test count and hold the engine's steps, and put words in the model's mouth."""

import threading
import time
from collections import deque
from contextlib import contextmanager

import numpy as np

import strata

PATIENCE = 60  # seconds after which a wait counts as a hang
MINI_VOCABULARY = 4096


class Probe(strata.backends.Backend):
    """Takes the embedding that begins every step but a draft head's. `steps` has each one's count of rows."""

    def __init__(self):
        self.steps = []
        self.held = threading.Event()
        self._hold_at = None
        self._released = threading.Event()
        self._placed = False

    def prepare(self, op):
        if op.kind != "embed" or self._placed:
            return None
        self._placed = True
        embed = strata.backends.NumpyBackend().prepare(op)

        def kernel(step):
            self.begin(step)
            embed(step)

        return kernel

    def begin(self, step):
        self.steps.append(len(step.out))
        if len(self.steps) == self._hold_at:
            self.held.set()
            self._released.wait(PATIENCE)

    @contextmanager
    def holding(self, step=1):
        """Count steps afresh. That one sets `held`, and goes no further until the block is left."""
        self.steps.clear()
        self.held.clear()
        self._released.clear()
        self._hold_at = step
        try:
            yield
        finally:
            self._hold_at = None
            self._released.set()


class Scripted(Probe):
    """Takes flash-next-mini's last projection too, and gives each request the next of `replies`."""

    def __init__(self):
        super().__init__()
        self.replies = deque()
        self._lengths = []  # of its sequence, after each row of the step
        self._reply = []
        self._start = 0

    def prepare(self, op):
        if op.kind == "project" and op.width == MINI_VOCABULARY:
            return self._speak
        return super().prepare(op)

    def begin(self, step):
        self._lengths = [n + 1 for span in step.spans for n in range(span.position, len(span.tokens))]
        super().begin(step)

    def _speak(self, step):
        lengths = [self._lengths[row] for row in step.output_rows]
        if not step.decode_rows:
            self._reply = self.replies.popleft()
            self._start = lengths[0]
        step.out[:] = 0
        for logits, length in zip(step.out, lengths, strict=True):  # drafts may run past the reply's end
            logits[self._reply[min(length - self._start, len(self._reply) - 1)]] = 100


class ScriptedModel(strata.Model):
    def __init__(self, path, **options):
        self.backend = Scripted()
        super().__init__(path, device=self.backend, threads=1, mtp=None, **options)

    def will_say(self, *replies):
        """Each reply is text, or a list of pieces that are tokenized apart. An end token follows it."""
        settle(self)
        self.backend.replies.clear()
        for reply in replies:
            pieces = [*([reply] if isinstance(reply, str) else reply), "<|im_end|>"]
            self.backend.replies.append([i for piece in pieces for i in self.tokenize(piece, special=True)])


def call(name, **arguments):
    """A tool call as flash-next-mini writes it."""
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def wait_until(condition):
    deadline = time.perf_counter() + PATIENCE
    while not condition():
        assert time.perf_counter() < deadline, "it never happened"
        time.sleep(0.002)


def settle(model):
    """Wait until the model has no request left."""
    wait_until(lambda: (stats := model.stats).running + stats.queued == 0)


def prose(model, tokens, seed=0):
    """Text of about this many tokens, which no other seed's begins like."""
    words = np.random.default_rng(seed).choice(["the", "of", "a", "to", "in", "is", "for", "and"], tokens)
    return model.detokenize(model.tokenize(f"{seed} " + " ".join(words))[:tokens])


def log_softmax(logits):
    logits = np.asarray(logits, np.float64)
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)
