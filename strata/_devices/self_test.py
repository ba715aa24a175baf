"""Finds the fast GPU kernels that are wrong on a GPU, so that plain ones can stand in for them."""

from collections.abc import Iterable
from dataclasses import replace

from strata._devices.conformance import encoders
from strata._devices.conformance.cases import Rows, cases
from strata._devices.conformance.runner import run_checks
from strata._devices.conformance.suite import MODEL, Check, scripted
from strata._devices.discovery import Found
from strata._errors import BackendError

# Products have kernels for one decode row, for a few and for more; and for few prompt rows and for many.
_SCRIPT = (Rows(0, 35),), (Rows(0, 1, True),), (Rows(0, 3, True, keep=2), Rows(1, 1, True))
_LONGER = {
    "project Q4_K, small": (*_SCRIPT, (Rows(0, 6, True),)),
    "experts, quantized": (*_SCRIPT, (Rows(0, 100),)),
}

# Each option of the GPU backend that takes something fast away, and the cases that use that thing.
_PRODUCTS = (
    "project, small floats",
    "project Q4_K, small",
    "project IQ3_S, small",
    "experts, floats",
    "experts, quantized",
)
_FALLBACKS = {
    "no-graphs": ("norm", "convolve"),
    "plain-decode": _PRODUCTS,
    "plain-prompt": _PRODUCTS,
    "plain-attention": (
        "select",
        "attend int8 (10, 2, 96, True)",
        "attend f16 latent (3, 64, 40, False)",
        "attend_all (2, 72)",
    ),
    "plain-delta": ("gated_delta",),
}


def _checks() -> dict[str, Check]:
    every = cases() | encoders.cases()
    chosen = {name: case for name, case in every.items() if any(name in each for each in _FALLBACKS.values())}
    chosen["model"] = MODEL
    short = {name: replace(case, script=_LONGER.get(name, _SCRIPT)) for name, case in chosen.items()}
    return {name: Check(case, scripted(case)) for name, case in short.items()}


def fallbacks_for(gpu: Found) -> list[str]:
    """The fewest options with which the GPU agrees with NumPy."""
    checks = _checks()

    def failures(options: Iterable[str], names: Iterable[str] = checks) -> list[str]:
        device = replace(gpu.device, options=" ".join(options))
        return list(map(str, run_checks(device, {name: checks[name] for name in names}).failures))

    if not failures([]):
        return []
    needed = list(_FALLBACKS)
    for option, names in _FALLBACKS.items():
        others = [each for each in needed if each != option]
        if not failures(others, names):
            needed = others
    if wrong := failures(needed) and failures(needed := list(_FALLBACKS)):
        raise BackendError(
            f"{gpu.label} ({gpu.info.name}) gives wrong results even with plain kernels ({wrong[0]}). "
            "Please report this, with the output of `strata doctor`"
        )
    return needed
