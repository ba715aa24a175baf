"""The same model, batched for training."""

import math
import random

import torch
import torch.nn.functional as F

from recipe.config import (
    ACTIVE,
    BLOCK,
    BUDGET,
    END_OF_TEXT,
    EPS,
    EXPERT_WIDTH,
    EXPERTS,
    GDN_HEAD,
    GDN_K_HEADS,
    GDN_V_HEADS,
    HEAD,
    INDEX_HEAD,
    INDEX_HEADS,
    KV_HEADS,
    LAYERS,
    NGRAM,
    NGRAM_HEADS,
    NGRAMS,
    PLE_LAYER,
    Q_HEADS,
    ROTARY,
    STREAMS,
    TABLE,
    TAPS,
    THETA,
    WIDTH,
)


def rms(x):
    return F.rms_norm(x.float(), x.shape[-1:], eps=EPS)


def delay(x, steps, fill=0):
    """Move a [batch, time, ...] tensor later in time."""
    return F.pad(x, (0, 0) * (x.ndim - 2) + (steps, -steps), value=fill) if steps else x


def causal_conv(x, kernel, dilation=1):
    padded = F.pad(x.transpose(1, 2), ((TAPS - 1) * dilation, 0))
    return (
        F.silu(F.conv1d(padded, kernel, dilation=dilation, groups=len(kernel))).transpose(1, 2).contiguous()
    )


def rotate(x, stride=1):
    """Partial rotary embedding of [batch, time, heads, dim]; row t sits at position t * stride."""
    half = ROTARY // 2
    rates = THETA ** (-torch.arange(half, device=x.device) / half)
    angle = (torch.arange(x.shape[1], device=x.device) * stride)[:, None, None] * rates
    a, b, rest = x.split([half, half, x.shape[-1] - ROTARY], -1)
    return torch.cat([a * angle.cos() - b * angle.sin(), b * angle.cos() + a * angle.sin(), rest], -1)


def delta_rule(q, k, v, log_decay, beta, chunk=128):
    """Gated delta rule on [batch, time, heads, ...] inputs whose length is a multiple of `chunk`."""
    q, k, v, log_decay, beta = (
        x.float().transpose(1, 2).unflatten(2, (-1, chunk)).contiguous() for x in (q, k, v, log_decay, beta)
    )
    total = log_decay.cumsum(-1)[..., None]
    future = torch.ones(chunk, chunk, dtype=torch.bool, device=q.device).triu(1)
    between = (total - total.mT).masked_fill(future, -math.inf).exp()
    beta = beta[..., None]
    targets = beta * torch.cat([v, k * total.exp()], -1)
    solved = torch.linalg.solve_triangular(
        beta * (k @ k.mT) * between, targets, upper=False, unitriangular=True
    )
    end = total[..., -1:, :]
    state = q.new_zeros(*q.shape[:2], GDN_HEAD, GDN_HEAD)
    states, writes = [], []
    per_chunk = (*solved.chunk(2, -1), k * (end - total).exp(), end.exp())
    for fresh, probe, key, keep in zip(*(x.unbind(2) for x in per_chunk)):
        states.append(state)
        writes.append(fresh - probe @ state)
        state = keep * state + key.mT @ writes[-1]
    out = (q * total.exp()) @ torch.stack(states, 2) + ((q @ k.mT) * between) @ torch.stack(writes, 2)
    return out.flatten(2, 3).transpose(1, 2)


class Network:
    """One forward pass over weights keyed by checkpoint name. Residuals are [batch, time, stream, width]."""

    def __init__(self, weights, sparse=True, dropout=0.0):
        self.w, self.sparse, self.dropout = weights, sparse, dropout
        self.index_losses, self.balance_losses = [], []

    def linear(self, name, x):
        return F.linear(x, self.w[name + ".weight"])

    def norm(self, name, x):
        gain = 1 + self.w[name + ".weight"]
        return rms(x) * (gain if len(gain) == x.shape[-1] else gain.view(STREAMS, WIDTH))

    def mix(self, p, residual):
        normed = self.norm(p + "hc_norm", residual)
        low = F.silu(self.linear(p + "input_mix_weight_down", normed.flatten(2)) / STREAMS)
        gate = self.linear(p + "input_mix_weight_up", low).sigmoid()
        return (gate.view_as(normed) * normed).mean(2), normed.flatten(2)

    def connect(self, p, residual, block, block_prefix):
        x, normed = self.mix(p, residual)
        share = 2 * (self.linear(p + "block_inject_weight", normed).float() / STREAMS).sigmoid()
        out = F.dropout(block(block_prefix, x).float(), self.dropout)
        return residual + share[..., None] * out[:, :, None]

    def gdn(self, p, x):
        qkv = causal_conv(self.linear(p + "in_proj_qkv", x), self.w[p + "conv1d.weight"]).unflatten(
            -1, (-1, GDN_HEAD)
        )
        q, k, v = qkv.float().split([GDN_K_HEADS, GDN_K_HEADS, GDN_V_HEADS], 2)
        q, k = (t * (t.square().sum(-1, keepdim=True) + EPS).rsqrt() for t in (q, k))
        q, k = (t.repeat_interleave(GDN_V_HEADS // GDN_K_HEADS, 2) for t in (q, k))
        log_decay = -self.w[p + "A_log"].exp() * F.softplus(
            self.linear(p + "in_proj_a", x) + self.w[p + "dt_bias"]
        )
        beta = self.linear(p + "in_proj_b", x).float().sigmoid()
        with torch.autocast(x.device.type, enabled=False):
            out = delta_rule(q * GDN_HEAD**-0.5, k, v, log_decay, beta)
        out = (rms(out) * self.w[p + "norm.weight"]).flatten(2) * self.linear(p + "in_proj_z", x).sigmoid()
        return self.linear(p + "out_proj", out)

    def index_scores(self, p, x):
        """Per-head scores of every block for every query, before the ReLU: [batch, time, head, block]."""
        q, k = self.linear(p + "index_qk_proj", x).unflatten(-1, (-1, INDEX_HEAD)).split([INDEX_HEADS, 1], 2)
        q = rotate(self.norm(p + "q_layernorm", q))
        k = rotate(self.norm(p + "k_layernorm", k.unflatten(1, (-1, BLOCK)).mean(2)), stride=BLOCK)
        with torch.autocast(x.device.type, enabled=False):
            return torch.einsum("bthd,bnd->bthn", q * INDEX_HEAD**-0.5, k[:, :, 0])

    def qsa(self, p, x):
        t = torch.arange(x.shape[1], device=x.device)
        q, gate = self.linear(p + "q_proj", x).unflatten(-1, (Q_HEADS, 2, HEAD)).unbind(3)
        k, v = (self.linear(p + name, x).unflatten(-1, (KV_HEADS, HEAD)) for name in ("k_proj", "v_proj"))
        q, k = rotate(self.norm(p + "q_norm", q)), rotate(self.norm(p + "k_norm", k))
        k, v = (u.repeat_interleave(Q_HEADS // KV_HEADS, 2).transpose(1, 2) for u in (k, v))
        logits = (q.transpose(1, 2) * HEAD**-0.5) @ k.mT
        causal = t[:, None] >= t
        complete = t[:, None] >= t[BLOCK - 1 :: BLOCK]
        per_head = self.index_scores(p + "indexer.", x.detach())

        if torch.is_grad_enabled():
            # On a sample of queries, the indexer learns where dense attention would put its weight.
            rows = slice(2 * BLOCK + random.randrange(7), None, 7)
            seen, raw = complete[rows], per_head[:, rows]
            dense = logits.detach()[:, :, rows].masked_fill(~seen.repeat_interleave(BLOCK, 1), -math.inf)
            wanted = dense.float().softmax(-1).mean(1).unflatten(-1, (-1, BLOCK)).sum(-1)
            guess = raw.relu().sum(2).masked_fill(~seen, -1e4).log_softmax(-1)
            divergence = (torch.xlogy(wanted, wanted) - wanted * guess).sum(-1).mean()
            # Blocks that score exactly zero tie, and top-k implementations break ties differently.
            floor = ((0.5 - raw.amax(2)).relu() * seen).sum(-1) / seen.sum(-1)
            self.index_losses.append(divergence + floor.mean())

        allowed = causal
        if self.sparse:
            scores = per_head.detach().relu().sum(2).masked_fill(~complete, -math.inf)
            best = scores.topk(BUDGET // BLOCK, sorted=False).indices
            chosen = torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, best, True)
            allowed = ((chosen | ~complete).repeat_interleave(BLOCK, -1) & causal)[:, None]
        out = torch.where(allowed, logits, -math.inf).softmax(-1, dtype=v.dtype) @ v
        return self.linear(p + "o_proj", (out.transpose(1, 2) * gate.sigmoid()).flatten(2))

    def moe(self, p, x):
        """Every expert runs and the unrouted ones get weight zero, which is the fast way at this size."""
        with torch.autocast(x.device.type, enabled=False):
            probs = self.linear(p + "gate", x).softmax(-1)
        routed = torch.zeros_like(probs).scatter_(-1, probs.topk(ACTIVE).indices, 1.0)
        self.balance_losses.append((routed.mean((0, 1)) * probs.mean((0, 1))).sum() * EXPERTS / ACTIVE)
        weight = F.normalize(probs * routed, p=1, dim=-1)
        both = F.linear(x, self.w[p + "experts.gate_up_proj"].flatten(0, 1))
        gate, up = both.unflatten(-1, (EXPERTS, 2, EXPERT_WIDTH)).unbind(3)
        hidden = F.silu(gate) * up * weight[..., None].to(up.dtype)
        out = hidden.flatten(2) @ self.w[p + "experts.down_proj"].mT.flatten(0, 1)
        shared = F.silu(self.linear(p + "shared_expert.gate_proj", x)) * self.linear(
            p + "shared_expert.up_proj", x
        )
        shared = self.linear(p + "shared_expert.down_proj", shared)
        return out + shared * self.linear(p + "shared_expert_gate", x).sigmoid()

    def ple(self, p, residual, ids):
        multipliers = self.w[NGRAMS + "layer_multipliers"]
        earlier, code, codes = ids, ids * multipliers[0], []
        for back in range(1, NGRAM):
            ended = earlier == END_OF_TEXT
            earlier = delay(ids, back, END_OF_TEXT)
            if back > 1:
                earlier = earlier.masked_fill(ended, END_OF_TEXT)
            code = code ^ (earlier * multipliers[back])
            codes += [code] * NGRAM_HEADS
        sizes, offsets = self.w[NGRAMS + "ngram_heads_vocab_sizes"], self.w[NGRAMS + "ngram_heads_offsets"]
        rows = torch.stack(codes, -1) % sizes + offsets
        features = F.dropout(F.embedding(rows, self.w[TABLE]).flatten(2), self.dropout)
        key = self.norm(p + "norm_key", self.linear(p + "key_proj", features).view_as(residual))
        match = (key * self.norm(p + "norm_query", residual)).sum(-1, keepdim=True) * WIDTH**-0.5
        gate = (match.sign() * match.abs().clamp_min(1e-6).sqrt()).sigmoid()
        value = gate * self.linear(p + "value_proj", features)[:, :, None]
        local = causal_conv(self.norm(p + "norm_conv", value).flatten(2), self.w[p + "conv1d.weight"], NGRAM)
        return residual + value + local.view_as(value)

    def layer(self, p, residual):
        mixer = (
            (self.gdn, p + "linear_attn.")
            if p + "linear_attn.A_log" in self.w
            else (self.qsa, p + "self_attn.")
        )
        residual = self.connect(p + "attn_hyper_connection.", residual, *mixer)
        return self.connect(p + "mlp_hyper_connection.", residual, self.moe, p + "mlp.")

    def logits(self, p, residual):
        return self.linear("lm_head", self.mix(p + "hyper_connection_mixer.", residual)[0]).float()

    def trunk(self, ids):
        residual = F.embedding(ids, self.w["model.embed_tokens.weight"])[:, :, None].repeat(1, 1, STREAMS, 1)
        for i in range(LAYERS):
            if i == PLE_LAYER:
                residual = self.ple(f"model.layers.{i}.ple.", residual, ids)
            residual = self.layer(f"model.layers.{i}.", residual)
        return self.logits("model.", residual), residual

    def mtp(self, ids, residual):
        """Slot t joins token t with the residual of position t - 1 (zeros at t = 0) and predicts token t + 1."""
        token = self.norm("mtp.pre_fc_norm_embedding", F.embedding(ids, self.w["model.embed_tokens.weight"]))
        hidden = self.norm("mtp.pre_fc_norm_hidden", delay(residual, 1))
        joined = (
            self.linear("mtp.fc_hidden", hidden).float() + self.linear("mtp.fc_embedding", token)[:, :, None]
        )
        residual = self.layer("mtp.layers.0.", joined)
        return self.logits("mtp.", residual), residual
