"""Times the GPU backend's launch shapes on a GPU. No result depends on them."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from time import perf_counter

import numpy as np

from strata._binding.engine import Device, Engine, Work
from strata._binding.program import Program
from strata._devices.conformance.cases import TOKENS, Maker
from strata._errors import OutOfMemoryError
from strata._gguf import FORMATS

WIDTH, PROMPT_ROWS, ROUNDS = 2560, 1024, 5
_LAYERS, _EXPERTS = 4, 16
_WORTH_IT = 0.97  # of the time that the backend's own rule takes


def _program(routed: bool) -> Program:
    m = Maker("f16")
    x, hidden = m.input(WIDTH), WIDTH // 4
    routes = m.p.route(m.input(_EXPERTS), used=2)
    for _ in range(_LAYERS):
        if routed:
            ups = [m.matrix(FORMATS["IQ3_S"], hidden, WIDTH, _EXPERTS) for _ in range(2)]
            down = m.matrix(FORMATS["IQ4_NL"], WIDTH, hidden, _EXPERTS)
            out = m.p.experts(x, (ups[0], ups[1], down), routes=routes)
        else:
            out = m.p.project(x, m.matrix(FORMATS["Q4_K"], 2 * WIDTH, WIDTH))
    m.p.gather(out.split(32)[0])
    return m.p


def _seconds(engine: Engine, rows: int) -> float:
    tokens, logits = np.arange(rows, dtype=np.int32) % TOKENS, np.empty((1, engine.vocabulary), np.float32)
    work, start = Work(engine.sequence(), tokens, logits=logits, decode=rows == 1), perf_counter()
    engine.step([work])
    return perf_counter() - start


def _race(device: Device, program: Program, rows: int, shapes: Sequence[str]) -> list[str]:
    """The shapes take turns, because a GPU's clock rises as it works."""
    opener = partial(Engine, program, context=rows, max_rows=rows, max_outputs=1, threads=1)
    with ExitStack() as stack:
        engines = [
            stack.enter_context(closing(opener(devices=[replace(device, options=options.strip())])))
            for options in (f"{device.options} {shape}" for shape in ("", *shapes))
        ]
        by_rule, *times = np.min([[_seconds(each, rows) for each in engines] for _ in range(ROUNDS)], axis=0)
    return [shapes[int(np.argmin(times))]] if min(times) < _WORTH_IT * by_rule else []


def fastest_shapes(device: Device, fallbacks: Sequence[str]) -> list[str]:
    """The options that beat the backend's own rule."""
    device, dense, teams = replace(device, options=" ".join(fallbacks)), _program(False), (4, 8, 16)
    shapes = []
    try:
        if "plain-decode" not in fallbacks:
            shapes += _race(device, dense, 1, [f"decode-threads={count}" for count in (128, 256)])
        if "plain-prompt" not in fallbacks:
            shapes += _race(device, dense, PROMPT_ROWS, [f"dense-teams={count}" for count in teams])
            shapes += _race(device, _program(True), PROMPT_ROWS, [f"expert-teams={count}" for count in teams])
    except OutOfMemoryError:
        pass  # the rule serves
    return shapes
