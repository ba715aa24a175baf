"""`check_backend`: puts a device through the suite."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Literal

import numpy as np

from strata._binding.engine import Device, Engine, Work
from strata._binding.program import Program
from strata._devices.conformance.cases import TOKENS
from strata._devices.conformance.report import BackendReport, CheckResult
from strata._devices.conformance.suite import Check, suite
from strata._devices.discovery import DeviceChoice, Found, find_devices
from strata._devices.footprint import MemoryEstimator
from strata._errors import StrataError

_REPEATS, _PROMPT_ROWS = 5, 128


def check_backend(
    backend: DeviceChoice,
    *,
    checks: str | Sequence[str] = ("op/*", "state/*", "model/*"),
    precision: Literal["full", "reduced"] | None = None,
    timed: bool = False,
    raises: bool = True,
) -> BackendReport:
    """Compare a backend with NumPy: each op that it takes, the operations on state, and a small model.

    Args:
        backend: anything that `Model` takes as its `device`.
        checks: shell patterns for the names of checks. Beside the default groups there are "invariance/*" (a
            decode row's bits do not depend on its company) and "flash-next/*" (ops at full size).
        precision: "reduced" lets the factors of matrix products be rounded to as few as 8 bits. None:
            "reduced" for a device with its own memory, and else "full".
        timed: time the ops and the model too, on this backend and on the CPU.
        raises: raise `AssertionError` if a check fails, or if the backend takes no part in any.
    """
    if precision not in (None, "full", "reduced"):
        raise ValueError(f'precision must be "full", "reduced" or None, not {precision!r}')
    report = run_checks(backend, choose(checks), precision, timed)
    if raises and (report.failures or all(result.status == "declined" for result in report.results)):
        raise AssertionError("\n".join([report.summary, *map(str, report.failures)]))
    return report


def choose(patterns: str | Sequence[str]) -> dict[str, Check]:
    every, patterns = suite(), [patterns] if isinstance(patterns, str) else patterns
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in every):
            groups = ", ".join(dict.fromkeys(f"{name.partition('/')[0]}/*" for name in every))
            raise ValueError(f"no check is named like {pattern!r}; the groups are {groups}")
    return {name: check for name, check in every.items() if any(fnmatchcase(name, each) for each in patterns)}


def run_checks(
    backend: DeviceChoice | Device,
    checks: Mapping[str, Check],
    precision: str | None = None,
    timed: bool = False,
) -> BackendReport:
    devices, cpu = find_devices(backend)
    own_memory = any(found.info.available for found in devices)
    reduced = precision == "reduced" if precision else own_memory
    results = [
        _run(name + suffix, check, [found.device for found in some], cpu, reduced, timed)
        if own_memory or check.expert_share == 1
        else CheckResult(name=name, status="declined")
        for name, check in checks.items()
        for suffix, some in _groups(check, devices)
    ]
    label = " and ".join(found.label for found in devices) or "cpu" + (f":{cpu}" if cpu else "")
    return BackendReport(device=label, results=results)


def _groups(check: Check, devices: list[Found]) -> Iterator[tuple[str, list[Found]]]:
    """Two devices share a model, and each runs every op."""
    if len(devices) < 2 or check.is_of_a_model:
        yield "", devices
    else:
        yield from ((f" on {found.label}", [found]) for found in devices)


def _share_out(program: Program, check: Check, devices: list[Device]) -> list[Device]:
    if not check.is_of_a_model:
        return devices
    estimator = MemoryEstimator(program)
    limit = int(check.expert_share % 1 * estimator.measure().experts / max(1, len(devices)))
    return [
        replace(device, first_op=first_op, expert_limit=limit)
        for device, first_op in zip(devices, (0, estimator.cut(0.5)), strict=False)
    ]


def _run(
    name: str, check: Check, devices: list[Device], cpu: str | None, reduced: bool, timed: bool
) -> CheckResult:
    program = check.case.program()
    limit = check.limit(program, reduced)
    try:
        with check.case.open(program, devices=_share_out(program, check, devices), cpu=cpu) as engine:
            # An op's case ends with that op and a gather.
            if devices and not (any(engine.places) if check.is_of_a_model else engine.places[-2]):
                return CheckResult(name=name, status="declined")
            error = check.measure(engine)
            result = CheckResult(
                name=name, status="passed" if error <= limit else "failed", error=error, limit=limit
            )
            if not (timed and check.timeable):
                return result
            seconds = _time(engine)
        with check.case.open(program) as engine:
            return replace(result, seconds=seconds, cpu_seconds=_time(engine))
    except StrataError as failure:
        return CheckResult(name=name, status="failed", error=np.inf, limit=limit, message=str(failure))


def _time(engine: Engine) -> tuple[float, float]:
    """The best of a few steps, which include the lookup of the op's inputs and one row of its results."""
    tokens, sequence = np.arange(_PROMPT_ROWS, dtype=np.int32) % TOKENS, engine.sequence()
    engine.step([Work(sequence, tokens)])

    def once(rows: int) -> float:
        logits = np.empty((1, engine.vocabulary), np.float32)
        work, start = (
            Work(sequence.fork(), tokens[:rows], logits=logits, decode=rows == 1),
            time.perf_counter(),
        )
        engine.step([work])
        return time.perf_counter() - start

    return min(once(1) for _ in range(_REPEATS)), min(once(_PROMPT_ROWS) for _ in range(_REPEATS))
