"""Every check of a backend, by name."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from strata._binding.engine import Device, Engine
from strata._binding.program import Program
from strata._devices.conformance import encoders, flash_next, scenarios
from strata._devices.conformance.cases import Case, play
from strata._devices.conformance.cases import cases as op_cases
from strata._devices.conformance.small_model import build_small_model
from strata.backends import NumpyBackend
from strata.backends._table import Table

# Rounding a product's two factors to 8 significant bits moves it by at most this share.
ROUNDED_PRODUCT = 2 * 2**-8
_PRODUCTS_IN_A_ROW = {"project": 1, "attend": 2, "attend_all": 2, "gated_delta": 2, "experts": 2}
_STATEFUL = (
    "convolve",
    "convolve, dilated",
    "select",
    "gated_delta, grouped",
    "attend int8 (9, 3, 64, False)",
    "attend f16 (10, 2, 96, True)",
    "attend in a window",
)
# The CPU backend, whose activations have 8 bits in products with quantized weights, comes to a third of this.
MODEL = Case(build_small_model, 0.06, "int8")


@dataclass(frozen=True)
class Check:
    """`measure` gives the error of an engine that runs the case's program."""

    case: Case
    measure: Callable[[Engine], float]
    exact: bool = False
    expert_share: float = 1  # of their bytes, that a device with its own memory may hold
    timeable: bool = False

    @property
    def is_of_a_model(self) -> bool:
        return self.case is MODEL

    def limit(self, program: Program, reduced_precision: bool) -> float:
        if self.exact:
            return 0
        products = max(_PRODUCTS_IN_A_ROW.get(op.kind, 0) for op in program.instructions)
        return max(self.case.tolerance, reduced_precision * products * ROUNDED_PRODUCT)


def _against_numpy(
    case: Case, scenario: scenarios.Scenario, reference: scenarios.Scenario | None = None
) -> Callable[[Engine], float]:
    @cache
    def expected() -> np.ndarray:
        with case.open(case.program(), devices=[Device(Table(NumpyBackend()))]) as engine:
            return (reference or scenario)(engine)

    return lambda engine: case.error(scenario(engine), expected())


def scripted(case: Case) -> Callable[[Engine], float]:
    return _against_numpy(case, lambda engine: play(engine, case.steps(), case.joining))


def _invariance(case: Case, engine: Engine) -> float:
    alone = scenarios.token_by_token(engine)
    others = scenarios.through_verification, scenarios.beside_a_fork
    return float(np.max([case.error(scenario(engine), alone) for scenario in others]))


def _shortfall(engine: Engine, **drafters: int) -> float:
    """How far below the best logit the engine's greedy picks lie by NumPy's count, in standard deviations."""
    reply = scenarios.greedy_reply(engine, **drafters)
    with MODEL.open(MODEL.program(), devices=[Device(Table(NumpyBackend()))]) as oracle:
        logits = scenarios.results_along(oracle, reply)
    return float(np.max((logits.max(1) - logits[np.arange(len(reply)), reply]) / logits.std(1)))


def _model_checks() -> Iterator[tuple[str, Check]]:
    whole = scripted(MODEL)
    yield "logits", Check(MODEL, whole, timeable=True)
    yield "offloaded experts", Check(MODEL, whole, expert_share=0.4)
    yield "draft head", Check(MODEL, _against_numpy(MODEL, scenarios.of_the_draft_head))
    yield "decoding", Check(MODEL, _shortfall)
    yield "decoding with drafts", Check(MODEL, partial(_shortfall, head=True, draft_count=3))


def suite() -> dict[str, Check]:
    """Each check keeps NumPy's results, for the next backend."""
    cases = op_cases()
    found = {f"op/{name}": Check(case, scripted(case), timeable=True) for name, case in cases.items()}
    found |= {f"op/{name}": Check(case, scripted(case)) for name, case in encoders.cases().items()}
    for operation, scenario in scenarios.STATE.items():
        for name, case in [*((name, cases[name]) for name in _STATEFUL), ("model", MODEL)]:
            found[f"state/{operation}/{name}"] = Check(
                case, _against_numpy(case, scenario, scenarios.in_one_step)
            )
    found |= {f"model/{name}": check for name, check in _model_checks()}
    for name, case in (cases | {"model": MODEL}).items():
        found[f"invariance/{name}"] = Check(case, partial(_invariance, case), exact=True)
    for name, case in flash_next.cases().items():
        found[f"flash-next/{name}"] = Check(case, scripted(case), timeable=True)
    return found
