"""How a Model's speed on a GPU is measured, for models with random weights."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from common import timed

import strata

RNG = np.random.default_rng(0)
SAMPLING = {"temperature": 1.0, "top_k": 40, "top_p": 0.95}


def random_ids(count: int) -> list[int]:
    """Ordinary tokens in every synthetic model."""
    return RNG.integers(1000, 200_000, count).tolist()


def prefill_rate(model: strata.Model, length: int) -> float:
    prompt = random_ids(length)
    return length / timed(lambda: model.generate(prompt, max_tokens=1, decoder=None))


def endless(model: strata.Model, tokens: int) -> dict[str, Any]:
    """Options for exactly this many tokens, without drafts, which random weights would never accept."""
    return {"max_tokens": tokens, "logit_bias": dict.fromkeys(model.end_tokens, -np.inf), "decoder": None}


def varied(model: strata.Model, tokens: int) -> dict[str, Any]:
    """Options under which all tokens are as likely. A random model's own would loop, and flatter a cache."""
    return endless(model, tokens) | {"temperature": 1000}


def decode_rate(model: strata.Model, options: dict[str, Any], after: list[int] | None = None) -> float:
    return model.generate(after or random_ids(1), **options).timings.decode_rate


def total_rate(model: strata.Model, streams: int, tokens: int) -> float:
    """Of several replies at once."""
    options = endless(model, tokens) | SAMPLING
    with ThreadPoolExecutor(streams) as pool:
        replies = (pool.submit(model.generate, random_ids(1), **options) for _ in range(streams))
        return streams * tokens / timed(lambda: [reply.result() for reply in list(replies)])


def verification_ms(model: strata.Model, drafts: int) -> float:
    """Drafts from the MTP head, and the step that checks them."""
    decoder = strata.SpeculativeDecoder("mtp", drafts=drafts)
    reply = model.generate(random_ids(1), **endless(model, 65) | SAMPLING | {"decoder": decoder})
    assert decoder.stats.drafted > 14 / 15 * drafts * decoder.stats.windows
    return 1000 * (len(reply.tokens) - 1) / reply.timings.decode_rate / decoder.stats.windows


class Routes(NamedTuple):
    """What became of the routes in each round between two readings of `Model.stats`."""

    routes: float
    missed_routes: float
    cpu_routes: float
    cpu_expert_seconds: float
    bytes_to_device: float
    link_seconds: float

    @classmethod
    def between(cls, before: strata.Stats, after: strata.Stats, rounds: int) -> "Routes":
        return cls(*((getattr(after, name) - getattr(before, name)) / rounds for name in cls._fields))

    @property
    def hit_rate(self) -> float:
        return 1 - self.missed_routes / max(self.routes, 1)

    def __str__(self) -> str:
        _, missed, cpu, seconds, moved, waited = self
        text = f"{self.hit_rate:.0%} hits" if missed else ""
        if cpu:
            text += f"; the CPU took {cpu / missed:.0%} of misses, {1e6 * seconds / cpu:.0f} us each"
        if moved:
            text += f"; {moved / 1e9:.2f} GB moved, awaited for {1000 * waited:.0f} ms"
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

    def bandwidth(self) -> float:
        """The memory's, in bytes a second: two transfers in each cycle."""
        megahertz = self._nvml.nvmlDeviceGetMaxClockInfo(self._gpu, self._nvml.NVML_CLOCK_MEM)
        return float(2e6 * megahertz * self._nvml.nvmlDeviceGetMemoryBusWidth(self._gpu) / 8)

    def busy(self) -> int:
        """The percentage of the last moment in which a kernel ran."""
        return int(self._nvml.nvmlDeviceGetUtilizationRates(self._gpu).gpu)
