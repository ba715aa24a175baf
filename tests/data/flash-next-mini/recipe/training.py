"""The optimizers, the losses and the training loop."""

import random
import time

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from recipe.config import TABLE
from recipe.network import Network
from recipe.weights import save_half


class Muon:
    """Momentum with orthogonalised updates; matrices of one shape are processed as one batch."""

    def __init__(self, params):
        self.groups = {}
        for p in params:
            self.groups.setdefault(p.shape, []).append(p)
        self.momentum = {shape: torch.zeros_like(torch.stack(ps)) for shape, ps in self.groups.items()}

    @torch.no_grad()
    def step(self, rate, decay):
        for shape, params in self.groups.items():
            grad = torch.stack([p.grad for p in params])
            x = grad.lerp(self.momentum[shape].lerp_(grad, 0.05), 0.95)
            tall = shape[-2] > shape[-1]
            x = x.mT if tall else x
            x = x / (x.norm(dim=(-2, -1), keepdim=True) + 1e-12)
            for _ in range(5):
                gram = x @ x.mT
                x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
            for p, update in zip(params, x.mT if tall else x):
                p.mul_(1 - rate * decay).sub_(update, alpha=rate * 0.2 * max(shape[-2:]) ** 0.5)


def training_losses(net, window):
    ids, targets = window[:, :-1], window[:, 1:].flatten()
    logits, residual = net.trunk(ids)
    logits = logits.flatten(0, 1)
    teacher = logits.detach().softmax(-1)
    first, drafted = net.mtp(ids, residual)
    # Later draft steps read the head's own residual, so a second pass feeds it that at half of the positions.
    own = torch.rand(*ids.shape, 1, 1, device=ids.device) < 0.5
    second, _ = net.mtp(ids, torch.where(own, drafted, residual.detach()))
    first, second = first.flatten(0, 1), second.flatten(0, 1)
    return {
        "next": (1.0, F.cross_entropy(logits, targets)),
        "draft": (0.1, F.cross_entropy(first, targets)),
        "draft_to_trunk": (0.2, F.cross_entropy(first, teacher)),
        "chained_to_trunk": (0.15, F.cross_entropy(second, teacher)),
        "indexer": (0.1, torch.stack(net.index_losses).mean()),
        "balance": (0.02, torch.stack(net.balance_losses).mean()),
    }


@torch.no_grad()
def evaluate(weights, stream, length, sparse):
    """Held-out loss, and how often the MTP head's first choice is the trunk's."""
    results = []
    for window in stream.unfold(0, length + 1, length).split(8):
        net = Network(weights, sparse)
        logits, residual = net.trunk(window[:, :-1])
        draft, _ = net.mtp(window[:, :-1], residual)
        loss = F.cross_entropy(logits.mT, window[:, 1:], reduction="none").mean(1)
        results.append(torch.stack([loss, (draft.argmax(-1) == logits.argmax(-1)).float().mean(1)], 1))
    return [round(x, 4) for x in torch.cat(results).mean(0).tolist()]


def fit(args):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.set_float32_matmul_precision("high")
    torch.manual_seed(0)
    random.seed(0)
    streams = {
        k: torch.from_numpy(v.astype(np.int64)).to(device)
        for k, v in np.load(args.work / "tokens.npz").items()
    }
    held_out = streams["held_out"][: 32 * args.length + 1]
    windows = streams["train"].unfold(0, args.length + 1, 1)
    weights = {k: v.to(device) for k, v in load_file(args.work / "initial.safetensors").items()}
    weights = {k: v.float().requires_grad_() if v.is_floating_point() else v for k, v in weights.items()}
    tables, matrices, others = [], [], []
    for name, w in weights.items():
        if name in (TABLE, "model.embed_tokens.weight"):
            tables.append(w)
        elif w.ndim > 1 and min(w.shape[-2:]) >= 32 and name != "lm_head.weight":
            matrices.append(w)
        elif w.requires_grad:
            others.append(w)
    muon = Muon(matrices)
    adam = torch.optim.AdamW([{"params": tables}, {"params": others}], betas=(0.9, 0.95), weight_decay=0.02)

    step, progress, start = 0, 0.0, time.monotonic()
    while progress < 1:
        rate = args.rate * min((step + 1) / 40, 1, 0.01 + (1 - progress) / 0.6)
        adam.param_groups[0]["lr"], adam.param_groups[1]["lr"] = 3 * rate, 0.6 * rate
        sparse = progress > 0.35
        batch = windows[torch.randint(len(windows), (args.batch,), device=device)]
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            losses = training_losses(Network(weights, sparse, dropout=0.1), batch)
        sum(scale * value for scale, value in losses.values()).backward()
        torch.nn.utils.clip_grad_norm_(tables + matrices + others, 1.0, error_if_nonfinite=True)
        muon.step(rate, decay=0.2)
        adam.step()
        for w in weights.values():
            w.grad = None
        step += 1
        elapsed = time.monotonic() - start
        progress = max(step / args.steps, elapsed / args.seconds)
        if step % 100 == 0 or step in (1, 10) or progress >= 1:
            print(
                step, f"{elapsed:.0f}s", {k: round(v.item(), 3) for k, (_, v) in losses.items()}, flush=True
            )
        if step % 200 == 0 or progress >= 1:
            save_half(weights, args.work / "trained.safetensors")
            print(
                "  held-out loss, draft agreement:",
                evaluate(weights, held_out, args.length, sparse),
                flush=True,
            )
