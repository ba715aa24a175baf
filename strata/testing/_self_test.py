"""Finds the fast GPU kernels that are wrong on a card, so that plain ones can stand in for them."""

from collections.abc import Iterable
from dataclasses import replace

from strata._devices import Found
from strata._errors import BackendError
from strata.testing._conformance import choose, run_checks

# Each option of the GPU backend that takes something fast away, and the checks that use that thing.
_PRODUCTS = ("op/project, mixed formats", "op/project BF16", "op/experts, quantized", "model/logits")
_STAND_INS = {
    "no-graphs": ("op/norm", "op/convolve"),
    "plain-decode": _PRODUCTS,
    "plain-prompt": _PRODUCTS,
    "plain-attention": (
        "op/select",
        "op/attend int8 (10, 2, 96, True)",
        "op/attend f16 latent (3, 64, 40, False)",
    ),
    "plain-delta": ("op/gated_delta",),
}


def stand_ins_for(card: Found) -> list[str]:
    """The fewest options with which the card agrees with NumPy."""
    checks = choose([name for names in _STAND_INS.values() for name in names])

    def failures(options: Iterable[str], names: Iterable[str] = checks) -> list[str]:
        device = replace(card.device, options=" ".join(options))
        return list(map(str, run_checks(device, {name: checks[name] for name in names}).failures))

    if not failures([]):
        return []
    needed = list(_STAND_INS)
    if wrong := failures(needed):
        raise BackendError(
            f"{card.label} ({card.info.name}) gives wrong results even with plain kernels ({wrong[0]}). "
            "Please report this, with the output of `strata doctor`"
        )
    for option, names in _STAND_INS.items():
        others = [each for each in needed if each != option]
        if not failures(others, names):
            needed = others
    return needed
