"""Pieces that several architectures share."""

from strata._binding.program import Program, Value, Weight
from strata.architectures._file import ModelFile


def swiglu(
    file: ModelFile, prefix: str, suffix: str, hidden: int, *count: int
) -> tuple[Weight, Weight, Weight]:
    """The gate, up and down weights of one feed-forward block, or of `count` experts."""
    down = file.weight(f"{prefix}ffn_down{suffix}", *count, file.width, hidden)
    if f"{prefix}ffn_gate_up{suffix}" in file:
        gate, up = file.weight(f"{prefix}ffn_gate_up{suffix}", *count, 2 * hidden, file.width).halves()
    else:
        gate = file.weight(f"{prefix}ffn_gate{suffix}", *count, hidden, file.width)
        up = file.weight(f"{prefix}ffn_up{suffix}", *count, hidden, file.width)
    return gate, up, down


def gated_mixture(file: ModelFile, p: Program, layer: str, x: Value, into: Value | None = None) -> Value:
    """Routed experts, and a shared one that has a gate of its own."""
    experts = file.size("expert_count")
    routers = (
        file.weight(layer + "ffn_gate_inp", experts, file.width),
        file.weight(layer + "ffn_gate_inp_shexp", file.width),
    )
    scores, gate = p.project(x, *routers).split(experts, 1)
    routes = p.route(scores, used=file.size("expert_used_count"))
    shared = swiglu(file, layer, "_shexp", file.size("expert_shared_feed_forward_length"))
    routed = swiglu(file, layer, "_exps", file.size("expert_feed_forward_length"), experts)
    return p.experts(x, routed, routes=routes, into=p.experts(x, shared, gate=gate, into=into))


def logits(file: ModelFile, p: Program, x: Value, embedding: Weight, scale: float = 1.0) -> None:
    output = file.weight("output", embedding.rows, file.width) if "output" in file else embedding
    p.project(x, output, scale=scale)
