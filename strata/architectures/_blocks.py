"""Pieces that several architectures share."""

from strata._binding.program import Program, Value, Weight
from strata.architectures._file import ModelFile

SIGMOID = 2  # as `expert_gating_func` names it; 0 is "not set"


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


def sigmoid_routes(file: ModelFile, p: Program, layer: str, scores: Value) -> Value:
    bias = layer + "exp_probs_b.bias"
    groups = file.size("expert_group_count", 0)
    return p.route(
        scores,
        used=file.size("expert_used_count"),
        scale=file.number("expert_weights_scale", 1.0),
        sigmoid=True,
        bias=file.weight(bias, scores.width) if bias in file else None,
        groups=groups,
        groups_used=file.size("expert_group_used_count") if groups > 1 else groups,
    )


def windows(file: ModelFile, period: int) -> list[int]:
    """Each layer's sliding window, or 0. Unless the file says otherwise, the last of each period has none."""
    key = "attention.sliding_window_pattern"
    if isinstance(file.value(key, period), list):
        slides = file.integers(key, least=file.layers)
    else:
        slides = [(index + 1) % file.size(key, period) for index in range(file.layers)]
    window = file.size("attention.sliding_window", 0)
    return [window if each else 0 for each in slides]


def logits(file: ModelFile, p: Program, x: Value, embedding: Weight, scale: float = 1.0) -> Value:
    output = file.weight("output", embedding.rows, file.width) if "output" in file else embedding
    return p.project(x, output, scale=scale)
