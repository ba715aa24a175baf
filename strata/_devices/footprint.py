"""The memory that a stretch of a program takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, takewhile

from strata._binding.compiling import CompiledProgram
from strata._binding.engine import PAGE_TOKENS, Device, measure_step
from strata._binding.program import Instruction, Program, Weight

MEASURED_ROWS = 4096  # of the step that is measured; so many that what it needs only once does not count


@dataclass(frozen=True, slots=True)
class Footprint:
    """In bytes."""

    dense: int
    experts: int
    widest_layer: int  # of the experts that prompts use
    table: int  # the n-gram table, which stays in its file
    page: int
    recurrent: int  # with the pages of a sliding window, which do not grow either
    row: int  # a GPU's buffers and scratch for one row of a step
    host_row: int  # the host's buffers for it
    output: int  # the logits of one row

    def state(self, tokens: int) -> int:
        """Of one sequence while it takes a step."""
        return -(-tokens // PAGE_TOKENS) * self.page + 2 * self.recurrent


def is_routed(op: Instruction) -> bool:
    return op.kind == "experts" and len(op.inputs) > 1 and op.inputs[1] is not None


def _bytes(weight: Weight | None) -> int:
    return weight.count * weight.rows * weight.format.nbytes(weight.columns) if weight else 0


def _routed(op: Instruction) -> Sequence[Weight | None]:
    """The weights that may be offloaded. Factors and biases stay with the dense ones."""
    return op.weights[:3] if is_routed(op) else ()


def _products(op: Instruction) -> int:
    """Of a weight with an input, for one row."""
    if op.kind not in ("project", "experts"):
        return 0
    routes = op.inputs[1] if is_routed(op) else None
    used = routes.width // 2 if routes else 1
    return used * sum(weight.rows * weight.columns for weight in _routed(op) or op.weights if weight)


class MemoryEstimator:
    """It refuses a program that the engine could not run."""

    def __init__(self, program: Program, gpu: Device | None = None) -> None:
        compiled = CompiledProgram(program)
        self.ops = program.instructions
        self._trunk = program.instructions[: program.draft_begin]
        self._paged, self._recurrent = compiled.state_sizes()
        self._output = 4 * self.ops[-1].out.width if self.ops[-1].out else 0
        self._step = measure_step(compiled, MEASURED_ROWS, gpu)

    def measure(self, begin: int = 0, end: int | None = None) -> Footprint:
        ops = self.ops[begin:end]
        layers = [sum(map(_bytes, _routed(op))) for op in ops]
        tables = {op.weights[0] for op in ops if op.kind == "ngram_embed"}
        dense = {weight for op in ops for weight in op.weights[len(_routed(op)) :]} - tables
        derived = self._step.lasting if end is None else 0  # for the last op, which gives drafts' logits
        return Footprint(
            sum(map(_bytes, dense)) + derived,
            sum(layers),
            max((sum(map(_bytes, _routed(op))) for op in self._trunk[begin:end]), default=0),
            sum(map(_bytes, tables)),
            sum(self._paged[begin:end]),
            sum(self._recurrent[begin:end]),
            row=max(1, self._step.device // MEASURED_ROWS),
            host_row=max(1, self._step.host // MEASURED_ROWS),
            output=self._output,
        )

    def cut(self, share: float) -> int:
        """The op before which lies this share of the weights' bytes, as nearly as layers allow."""
        return self._cut(
            share, [sum(map(_bytes, op.weights)) * (op.kind != "ngram_embed") for op in self.ops]
        )

    def cut_by_work(self, share: float) -> int:
        """The same for a prompt's products. The ops after the gather see only its last row."""
        trunk = takewhile(lambda op: op.kind != "gather", self.ops)
        return self._cut(share, list(map(_products, trunk)))

    def _cut(self, share: float, costs: list[int]) -> int:
        """It reads the residual, so that little else has to cross, and parts no ops that share state."""
        before = [0, *accumulate(costs)]
        last_users = {op.parameters.get("state"): i for i, op in enumerate(self.ops)}
        end = next((i for i, op in enumerate(self.ops) if op.kind == "gather"), 0)
        residual = next((op.out for op in self.ops if op.kind == "embed"), None)
        cuts, shared_until = {}, -1
        for i, op in enumerate(self.ops[:end]):
            if op.kind == "norm" and op.inputs[0] == residual and i > shared_until:
                cuts[i] = abs(before[i] - share * before[-1])
            if op.kind == "multiply" and op.inputs[0] == residual:  # it goes on as another value
                residual = op.out
            if state := op.parameters.get("state"):
                shared_until = max(shared_until, last_users[state])
        return min(cuts, key=cuts.__getitem__, default=0)
