"""How a Model's speed on a GPU is measured, for models with random weights."""

import threading
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from common import timed

import strata
from strata._binding.engine import Work

RNG = np.random.default_rng(0)
SAMPLING = {"temperature": 1.0, "top_k": 40, "top_p": 0.95}


def random_ids(model: strata.Model, count: int) -> list[int]:
    return RNG.integers(1000, model._runtime.engine.vocabulary - 1000, count).tolist()


def prefill_rate(model: strata.Model, length: int) -> float:
    prompt = random_ids(model, length)
    return length / timed(lambda: model.generate(prompt, max_tokens=1, decoder=None))


def forced_rate(
    model: strata.Model, steps: int = 128, streams: int = 1, after: list[int] | None = None
) -> float:
    """Each step samples a token and then takes a random one instead, since a random model's own would loop.

    `after` is a prompt that the Model has read.
    """
    engine = model._runtime.engine
    tokens = np.int32(random_ids(model, (steps + 2) * streams)).reshape(-1, streams, 1)

    def decode(prefixes: strata._scheduling.PrefixCache) -> float:
        start = prefixes.find(np.int32(after), ())[0] if after else engine.sequence()
        assert start is not None
        assert len(start) >= len(after or ()) - 1
        each = [
            (start.fork(), engine.sampler(max_tokens=len(tokens) + 1, **SAMPLING)) for _ in range(streams)
        ]
        for step, row in enumerate(tokens):
            if step == 2:  # the graph is captured
                started = time.perf_counter()
            engine.step([Work(q, token, s, decode=True) for (q, s), token in zip(each, row, strict=True)])
            if step % 16 == 15:
                for _, sampler in each:
                    sampler.read(0)
        return steps * streams / (time.perf_counter() - started)

    return model._runtime.call(decode, None)


def sampled(model: strata.Model, tokens: int, decoder: strata.SpeculativeDecoder | None) -> strata.Reply:
    banned = dict.fromkeys(model.end_tokens, float("-inf"))
    return model.generate(
        random_ids(model, 1), max_tokens=tokens, logit_bias=banned, decoder=decoder, **SAMPLING
    )


def verification_ms(model: strata.Model) -> float:
    """Three drafts from the MTP head, and the step of four rows that checks them."""
    decoder = strata.SpeculativeDecoder("mtp", drafts=3)
    reply = sampled(model, 65, decoder)
    assert decoder.stats.drafted > 2.8 * decoder.stats.windows
    return 1000 * (len(reply.tokens) - 1) / reply.timings.decode_rate / decoder.stats.windows


class Routes(NamedTuple):
    """What became of the routes between two readings of `Model.stats`."""

    routes: int
    missed_routes: int
    cpu_routes: int
    cpu_expert_seconds: float

    @classmethod
    def between(cls, before: strata.Stats, after: strata.Stats) -> "Routes":
        return cls(*(getattr(after, name) - getattr(before, name) for name in cls._fields))

    @property
    def hit_rate(self) -> float:
        return 1 - self.missed_routes / max(self.routes, 1)

    def __str__(self) -> str:
        _, missed, cpu, seconds = self
        text = f"{self.hit_rate:.0%} hits" if missed else ""
        if cpu:
            text += f"; the CPU took {cpu / missed:.0%} of misses, {1e6 * seconds / cpu:.0f} us each"
        return text


def host_memory() -> float:
    """GiB that are resident now, mapped files included."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmRSS")) / 2**20


class Watch(threading.Thread):
    """The peaks of the GPU's memory, as NVML sees it, and of the process's, in GiB."""

    def __init__(self) -> None:
        import pynvml

        super().__init__(daemon=True)
        pynvml.nvmlInit()
        self._nvml, self._gpu = pynvml, pynvml.nvmlDeviceGetHandleByIndex(0)
        self.name = pynvml.nvmlDeviceGetName(self._gpu)
        self.paused = threading.Lock()
        self.reset()
        self.start()

    def reset(self) -> None:
        self.gpu = self.host = 0.0

    def run(self) -> None:
        while not time.sleep(0.05):
            with self.paused:
                used = self._nvml.nvmlDeviceGetMemoryInfo(self._gpu, self._nvml.nvmlMemory_v2).used
            self.gpu, self.host = max(self.gpu, used / 2**30), max(self.host, host_memory())

    def busy(self) -> int:
        """The percentage of the last moment in which a kernel ran."""
        return int(self._nvml.nvmlDeviceGetUtilizationRates(self._gpu).gpu)
