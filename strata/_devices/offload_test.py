"""Runs a small model with offload, pinned and not, and finds the parts of offload that fail on a GPU."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from strata._binding.engine import Device, Engine, Pinning
from strata._binding.program import Program, Weight
from strata._devices.conformance.cases import Rows
from strata._devices.conformance.suite import MODEL, scripted
from strata._devices.discovery import Found
from strata._devices.footprint import MemoryEstimator, is_routed
from strata._errors import BackendError

# Options of the GPU backend, each of which gives up a part of offload. The cheapest comes first.
FALLBACKS = ("one-queue", "no-pinning", "no-waiting")
_CASE = replace(MODEL, script=((Rows(0, 20),), *[(Rows(0, 1, True),)] * 3))
_RESIDENT = 0.3
_LATE_STEPS = 3  # of those that decode. A busy machine can make one of them late, but hardly all.


class Outcome(NamedTuple):
    pinning: Pinning
    problem: str | None


def _with_experts_in(path: Path) -> Program:
    """Only experts that lie in a file are pinned."""
    program = _CASE.program()
    with path.open("wb") as file:

        def stored(weight: Weight | None) -> Weight | None:
            if weight is None:
                return None
            assert isinstance(weight.source, bytes)
            offset = file.tell() + weight.offset
            file.write(weight.source)
            return replace(weight, source=path, offset=offset)

        program.instructions = [
            replace(op, weights=list(map(stored, op.weights))) if is_routed(op) else op
            for op in program.instructions
        ]
    return program


def _problem_of(engine: Engine, measure: Callable[[Engine], float]) -> str | None:
    error = measure(engine)
    if not error <= _CASE.tolerance:
        return f"the logits are off by {error:.2g}"
    if engine.describe().repeated_steps >= _LATE_STEPS:
        return "a running kernel does not see the CPU's results"
    return None


def try_offload(device: Device) -> Outcome:
    measure, pinning = scripted(_CASE), Pinning.NONE
    with TemporaryDirectory() as folder:
        program = _with_experts_in(Path(folder, "experts"))
        room = int(_RESIDENT * MemoryEstimator(program).measure().experts)
        devices = [replace(device, expert_limit=room)]
        # A repeatable run reads every missing expert over the link. The other may pin none.
        for name, options in (("pinned", {"repeatable": True}), ("not pinned", {"expert_pinned": 1})):
            try:
                with _CASE.open(program, devices=devices, threads=2, **options) as engine:
                    pinning = max(pinning, engine.pinning)
                    problem = _problem_of(engine, measure)
            except BackendError as error:
                problem = str(error)
            if problem:
                return Outcome(pinning, f"with experts {name}, {problem}")
    return Outcome(pinning, None)


def fallbacks_for(gpu: Found, kernel_fallbacks: Sequence[str]) -> list[str]:
    """The fewest further options with which offload agrees with NumPy."""
    for count in range(len(FALLBACKS) + 1):
        for chosen in combinations(FALLBACKS, count):
            problem = try_offload(replace(gpu.device, options=" ".join([*kernel_fallbacks, *chosen]))).problem
            if not problem:
                return list(chosen)
    raise BackendError(
        f"{gpu.label} ({gpu.info.name}) fails at offload even in its safest form ({problem}). "
        "Please report this, with the output of `strata doctor`"
    )
