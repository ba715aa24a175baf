"""Matrix products and experts in PyTorch: `device="torch"`, or "torch:cuda:0" for any device that it has."""

from collections.abc import Callable

import torch
from torch.nn.functional import linear, silu

from strata.backends import Backend, Kernel, Op, Step, Weight


class TorchBackend(Backend):
    def __init__(self, device: str = "cpu") -> None:
        self.device = torch.device(device)

    def prepare(self, op: Op) -> Kernel | None:
        if op.kind == "project" and not op.grouped:
            compute = self.project(op)
        elif op.kind == "experts":
            compute = self.experts(op)
        else:
            return None  # the CPU backend runs it

        def kernel(step: Step) -> None:
            inputs = (torch.from_numpy(view).to(self.device) for view in step.inputs)
            result = (op.scale * compute(*inputs)).cpu().numpy()
            step.out[:] = step.out + result if op.accumulate else result

        return kernel

    def upload(self, weight: Weight) -> list[torch.Tensor]:
        """One matrix for each expert, widened to float32 whatever its format."""
        return [torch.from_numpy(weight.floats(expert)).to(self.device) for expert in range(len(weight.data))]

    def project(self, op: Op) -> Callable[..., torch.Tensor]:
        matrix = torch.cat([self.upload(weight)[0] for weight in op.weights if weight])
        return lambda x, *_: linear(x.unflatten(1, (op.heads, -1)), matrix).flatten(1)

    def experts(self, op: Op) -> Callable[..., torch.Tensor]:
        gates, ups, downs = (self.upload(weight) for weight in op.weights if weight)

        def swiglu(x: torch.Tensor, expert: int) -> torch.Tensor:
            return linear(silu(linear(x, gates[expert])) * linear(x, ups[expert]), downs[expert])

        def dense(x: torch.Tensor, _: torch.Tensor, gate: torch.Tensor, *__: torch.Tensor) -> torch.Tensor:
            return swiglu(x, 0) * (gate.sigmoid() if op.input_widths[2] else 1)

        def routed(x: torch.Tensor, routes: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
            ids, shares = routes.chunk(2, dim=1)
            out = x.new_zeros(len(x), op.width)
            for expert in ids[ids >= 0].unique().tolist():
                rows, places = torch.nonzero(ids == expert, as_tuple=True)
                out.index_add_(0, rows, shares[rows, places, None] * swiglu(x[rows], int(expert)))
            return out

        return routed if op.input_widths[1] else dense
