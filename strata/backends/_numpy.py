"""Every op in plain NumPy: the definition of its meaning and its state, and every kernel's oracle."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from strata._binding.blocks import dequantize, quantize
from strata.backends._interface import Backend, Bytes, Floats, Kernel, Op, Span, Step, Weight

PAGE_TOKENS = 64
WIDENED_BYTES = 256 << 20


def sigmoid(x: Floats) -> Floats:
    return np.exp(-np.logaddexp(np.float32(0), -x))


def silu(x: Floats) -> Floats:
    return x * sigmoid(x)


def gelu(x: Floats) -> Floats:
    result: Floats = x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))
    return result


def exact_gelu(x: Floats) -> Floats:
    result: Floats = x / 2 * np.vectorize(math.erfc, [np.float32])(-x / 2**0.5)
    return result


def activate(op: Op, gate: Floats, up: Floats) -> Floats:
    if op.clamped:
        gate = np.minimum(gate, np.float32(op.limit))
        result: Floats = gate * sigmoid(np.float32(1.702) * gate) * (up.clip(-op.limit, op.limit) + 1)
        return result
    return (gelu(gate) if op.gelu else silu(gate)) * up


def softmax(x: Floats) -> Floats:
    weights: Floats = np.exp(x - x.max(-1, keepdims=True))
    weights /= np.sum(weights, -1, keepdims=True)
    return weights


def rms(x: Floats, epsilon: float) -> Floats:
    normed: Floats = x / np.sqrt(np.square(x).mean(-1, keepdims=True) + epsilon)
    return normed


def by_head(x: Floats, heads: int) -> Floats:
    return x.reshape(len(x), heads, -1)


def positions(span: Span) -> range:
    return range(span.position, len(span.tokens))


def to_cells(x: Floats, format: str) -> Bytes:
    """Vectors as paged state holds them: padded with zeros to a multiple of 32."""
    padded = np.zeros((*x.shape[:-1], -(-x.shape[-1] // 32) * 32), np.float32)
    padded[..., : x.shape[-1]] = x
    if format == "Q8_0":
        return quantize(padded, format)
    return (padded.clip(-65504, 65504).astype(np.float16) if format == "F16" else padded).view(np.uint8)


class NumpyBackend(Backend):
    """Runs every op in float32, slowly. Each method returns the result of the op that it is named after."""

    ops_version = (1, 2)

    def __init__(self) -> None:
        self._widened: dict[tuple[Weight, int], Floats] = {}
        self._room = WIDENED_BYTES

    def prepare(self, op: Op) -> Kernel:
        compute: Callable[[Step], Floats] = partial(getattr(self, f"_{op.kind}"), op)

        def kernel(step: Step) -> None:
            with np.errstate(all="ignore"):  # the engine reports logits that are not finite
                result = compute(step)
                if op.width:
                    result = result.reshape(-1, op.width)
                    step.out[:] = step.out + result if op.accumulate else result

        return kernel

    def _floats(self, weight: Weight | None, expert: int = 0) -> Floats:
        """Small models keep their widened weights; large ones would not fit."""
        assert weight
        floats = self._widened.get((weight, expert))
        if floats is None:
            floats = weight.floats(expert)
            if floats.nbytes <= self._room:
                self._widened[weight, expert] = floats
                self._room -= floats.nbytes
        return floats

    def _embed(self, op: Op, step: Step) -> Floats:
        table = op.weights[0]
        assert table
        tokens = np.concatenate([span.tokens[span.position :] for span in step.spans])
        return np.tile(op.scale * dequantize(table.data[0, tokens], table.format), op.width // table.columns)

    def _input(self, op: Op, step: Step) -> Floats:
        return np.vstack([values for span in step.spans for values in span.values.values()])

    def _replace(self, op: Op, step: Step) -> Floats:
        out = step.out.copy()
        for span in step.spans:
            for row, values in span.values.items():
                out[row] = np.tile(values, op.heads)
        return out

    def _ngram_embed(self, op: Op, step: Step) -> Floats:
        table, first, second, _ = op.weights
        assert table and first and second  # noqa: PT018
        (multipliers,), (offsets, sizes) = (w.data[0].view(np.uint64).tolist() for w in (first, second))
        heads_each = len(sizes) // (len(multipliers) - 1)
        rows = []
        for span in step.spans:
            for t in positions(span):
                token, hashes = -1, [int(span.tokens[t]) * multipliers[0]]
                for back, multiplier in enumerate(multipliers[1:], 1):
                    token = op.boundary if back > t or token == op.boundary else int(span.tokens[t - back])
                    hashes.append((hashes[-1] ^ token * multiplier) % 2**64)
                rows += [offsets[h] + hashes[1 + h // heads_each] % sizes[h] for h in range(len(sizes))]
        return dequantize(table.data[0, rows], table.format)

    def _angles(self, op: Op, step: Step) -> Floats:
        times = np.array([t - op.step for span in step.spans for t in positions(span)], np.float32)
        turns = times[:, None]
        if op.weights[1]:
            places = [span.places[PAGE_TOKENS - op.step :][: len(positions(span))] for span in step.spans]
            turns = np.vstack(places)[:, self._floats(op.weights[1]).ravel().astype(int)].astype(np.float32)
        angles = turns * self._floats(op.weights[0]).ravel()
        periods = (times[:, None] + op.step) // (op.window or np.inf)
        scales = op.scale * (1 + op.growth * np.log1p(periods))
        return np.hstack([scales * np.cos(angles), scales * np.sin(angles)], dtype=np.float32)

    def _norm(self, op: Op, step: Step) -> Floats:
        x = by_head(step.inputs[0], op.heads)
        return rms(x, op.epsilon) * self._floats(op.weights[0]).reshape(-1, x.shape[-1])

    def _layer_norm(self, op: Op, step: Step) -> Floats:
        x = step.inputs[0]
        normed = rms(x - x.mean(-1, keepdims=True), op.epsilon)
        return normed * self._floats(op.weights[0]).ravel() + self._floats(op.weights[1]).ravel()

    def _project(self, op: Op, step: Step) -> Floats:
        if op.grouped:
            matrices = self._floats(op.weights[0]).reshape(op.heads, op.width // op.heads, -1)
            parts = by_head(step.inputs[0], op.heads).swapaxes(0, 1) @ matrices.swapaxes(1, 2)
            return np.float32(op.scale) * parts.swapaxes(0, 1)
        x = step.inputs[0].reshape(len(step.out) * op.heads, -1)
        return np.float32(op.scale) * np.hstack([x @ self._floats(w).T for w in op.weights if w])

    def _join(self, op: Op, step: Step) -> Floats:
        if op.weights[0]:
            return np.hstack(step.inputs[:2])[:, self._floats(op.weights[0]).ravel().astype(int)]
        return np.dstack([step.inputs[0][:, None].repeat(op.heads, 1), by_head(step.inputs[1], op.heads)])

    def _add(self, op: Op, step: Step) -> Floats:
        return self._floats(op.weights[0]) if op.weights[0] else step.inputs[0]

    def _silu(self, op: Op, step: Step) -> Floats:
        return (gelu if op.gelu else silu)(step.inputs[0])

    def _gelu(self, op: Op, step: Step) -> Floats:
        return (gelu if op.tanh else exact_gelu)(step.inputs[0] + self._floats(op.weights[0]).ravel())

    def _multiply(self, op: Op, step: Step) -> Floats:
        return step.inputs[0] * (self._floats(op.weights[0]).ravel() if op.weights[0] else step.inputs[1])

    def _softcap(self, op: Op, step: Step) -> Floats:
        capped: Floats = op.limit * np.tanh(step.inputs[0] / op.limit)
        return capped

    def _rotate(self, op: Op, step: Step) -> Floats:
        x = by_head(step.inputs[0], op.heads)[..., : op.width // op.heads].copy()
        if op.weights[0]:
            x = rms(x, op.epsilon) * self._floats(op.weights[0]).ravel()
        cos, sin = np.split(step.inputs[1][:, None], 2, -1)
        pairs = np.arange(cos.shape[-1])
        a, b = (2 * pairs, 2 * pairs + 1) if op.adjacent else (pairs, pairs + len(pairs))
        x[..., a], x[..., b] = x[..., a] * cos - x[..., b] * sin, x[..., b] * cos + x[..., a] * sin
        return x

    def _convolve(self, op: Op, step: Step) -> Floats:
        """The state is the last inputs, and then those of a tentative verification batch."""
        taps = self._floats(op.weights[0]).T
        history = (len(taps) - 1) * op.step
        out = np.zeros_like(step.inputs[0])
        for span in step.spans:
            before = span.state_in.reshape(-1, op.width)[span.replay :][:history]
            x = np.vstack([before, step.inputs[0][span.rows]])
            for k, tap in enumerate(taps):
                out[span.rows] += tap * x[k * op.step :][: len(x) - history]
            kept = x if span.tentative else x[len(x) - history :]
            span.state_out[: kept.size] = kept.ravel()
        return silu(out) if op.silu else out

    def _select(self, op: Op, step: Step) -> Floats:
        """A page holds a cell for each block that ends in it."""
        keys, shares = step.inputs[1:3]
        queries = step.inputs[0].reshape(len(keys), op.heads, keys.shape[1])
        out = np.full((len(keys), op.width), -1, np.float32)
        for span in step.spans:
            pages = [page.reshape(PAGE_TOKENS // op.step, -1) for page in span.pages]
            for row, t in enumerate(positions(span), span.rows.start):
                if (t + 1) % op.step == 0:
                    pages[t // PAGE_TOKENS][t % PAGE_TOKENS // op.step] = to_cells(keys[row], op.cache)
            blocks = dequantize(np.vstack(pages), op.cache)[:, : keys.shape[1]]
            for row, t in enumerate(positions(span), span.rows.start):
                matches = np.maximum(blocks[: (t + 1) // op.step] @ queries[row].T, 0)
                scores = (matches * shares[row] if shares.size else matches).sum(-1)
                best = np.sort(np.argsort(-scores, kind="stable")[: op.width])
                out[row, : len(best)] = best
        return out

    def _attend(self, op: Op, step: Step) -> Floats:
        """A page is [key heads, keys then values, positions] of cells. Latent attention keeps keys alone."""
        q, k, v, selection, gate = step.inputs
        width = k.shape[1] // op.key_heads
        queries = q.reshape(len(q), op.key_heads, op.heads // op.key_heads, width)
        cells = to_cells(np.stack([by_head(x, op.key_heads) for x in (k, v) if x.size], 2), op.cache)
        value_width = op.width // max(op.heads, 1)
        out = np.empty((*queries.shape[:-1], value_width), np.float32)
        for span in step.spans:
            shape = (*cells.shape[1:3], PAGE_TOKENS, cells.shape[3])
            pages = [page.reshape(shape) if page.size else np.zeros(shape, np.uint8) for page in span.pages]
            for row, t in enumerate(positions(span), span.rows.start):
                pages[t // PAGE_TOKENS][:, :, t % PAGE_TOKENS] = cells[row]
            stored = np.concatenate(pages, 2)
            widened = dequantize(stored, op.cache) if len(positions(span)) > 1 else None
            for row, t in enumerate(positions(span), span.rows.start):
                visible: slice | list[int] = slice(max(0, t + 1 - op.window) if op.window else 0, t + 1)
                if selection.size and (t + 1) // op.step > selection.shape[1]:
                    visible = [int(block) * op.step + i for block in selection[row] for i in range(op.step)]
                    visible += range((t + 1) // op.step * op.step, t + 1)
                seen = (
                    dequantize(stored[:, :, visible], op.cache) if widened is None else widened[:, :, visible]
                )
                keys, values = seen[:, 0, :, :width], seen[:, -1, :, :value_width]
                scores = op.scale * queries[row] @ keys.swapaxes(1, 2)
                if op.weights[0]:  # a sink is a further key, whose value is zero
                    sinks = self._floats(op.weights[0]).reshape(op.key_heads, -1, 1)
                    scores = np.concatenate([scores, sinks], -1)
                out[row] = softmax(scores)[..., : values.shape[1]] @ values
        heads = out.reshape(len(q), op.heads, value_width)
        return heads * sigmoid(by_head(gate, op.heads)[..., -value_width:]) if gate.size else heads

    def _attend_all(self, op: Op, step: Step) -> Floats:
        out = np.empty_like(by_head(step.inputs[0], op.heads))
        for span in step.spans:
            q, k, v = (by_head(x[span.rows], op.heads).swapaxes(0, 1) for x in step.inputs[:3])
            out[span.rows] = (softmax(op.scale * q @ k.swapaxes(1, 2)) @ v).swapaxes(0, 1)
        return out

    def _gated_delta(self, op: Op, step: Step) -> Floats:
        """The state is [heads, key, value], and then the first two inputs of each tentative row."""
        rates, biases, norm = (self._floats(weight).ravel() for weight in op.weights[:3])
        width, head, sharing = len(norm), np.arange(op.heads), op.heads // op.key_heads
        key_head = head // sharing if op.grouped else head % op.key_heads
        inputs, size = np.hstack(step.inputs[:2]), op.heads * width * width

        def advance(state: Floats, row: Floats) -> Floats:
            q, k, v = np.split(row[: -2 * op.heads].reshape(-1, width), [op.key_heads, 2 * op.key_heads])
            q, k = ((x / np.sqrt(np.square(x).sum(-1, keepdims=True) + 1e-6))[key_head, None] for x in (q, k))
            gates = row[-2 * op.heads :].reshape(op.key_heads if op.grouped else 1, 2, -1)
            beta, alpha = gates[:, 0].ravel(), gates[:, 1].ravel()
            state *= np.exp(rates * np.logaddexp(np.float32(0), alpha + biases))[:, None, None]
            state += k.swapaxes(1, 2) * (sigmoid(beta)[:, None, None] * (v[:, None] - k @ state))
            out: Floats = (q @ state)[:, 0] / width**0.5
            return out

        out = np.empty((len(inputs), op.heads, width), np.float32)
        for span in step.spans:
            state = span.state_out[:size].reshape(op.heads, width, width)
            state[:] = span.state_in[:size].reshape(state.shape)
            for row in span.state_in[size:].reshape(-1, inputs.shape[1])[: span.replay]:
                advance(state, row)
            if span.tentative:
                span.state_out[size:][: inputs[span.rows].size] = inputs[span.rows].ravel()
                state = state.copy()
            out[span.rows] = [advance(state, row) for row in inputs[span.rows]]
        gate = by_head(step.inputs[2], op.heads)
        return rms(out, op.epsilon) * norm * (silu(gate) if op.silu else sigmoid(gate))

    def _route(self, op: Op, step: Step) -> Floats:
        scores = sigmoid(step.inputs[0]) if op.sigmoid else step.inputs[0]
        ranks = scores + self._floats(op.weights[0]) if op.weights[0] else scores
        if op.in_groups:
            groups = by_head(ranks, op.heads)
            totals = np.sort(groups)[..., -2:].sum(-1)
            places = np.argsort(np.argsort(-totals, kind="stable"))
            ranks = np.where(places[..., None] < op.key_heads, groups, -np.inf).reshape(ranks.shape)
        ids = np.argsort(-ranks, kind="stable")[:, : op.width // 2]
        best = np.take_along_axis(scores, ids, 1)
        shares = best / (best.sum(1, keepdims=True) + 1e-20) if op.sigmoid else softmax(best)
        return np.hstack([ids, op.scale * shares], dtype=np.float32)

    def _experts(self, op: Op, step: Step) -> Floats:
        """A route whose id is -1 is skipped."""
        x, routes, gate = step.inputs[:3]
        ids, shares = np.split(
            routes if routes.size else np.tile(np.array([0, 1], np.float32), (len(x), 1)), 2, 1
        )
        out = np.zeros((len(x), op.width), np.float32)
        for expert in np.unique(ids[ids >= 0]):
            rows, places = np.nonzero(ids == expert)
            product = partial(self._expert_product, op, int(expert))
            hidden = activate(op, product(0, x[rows]), product(1, x[rows]))
            out[rows] += shares[rows, places, None] * product(2, hidden)
        return np.float32(op.scale) * (out * sigmoid(gate) if gate.size else out)

    def _expert_product(self, op: Op, expert: int, matrix: int, x: Floats) -> Floats:
        """An expert's row of w3 is two factors; or three and a spare float, and then any biases."""
        result = x @ self._floats(op.weights[matrix], expert).T
        terms = self._floats(op.weights[3])[expert] if op.weights[3] else np.empty(0, np.float32)
        if matrix < len(terms):
            result *= terms[matrix]
        if op.weights[0] and len(terms) > 4:
            result += terms[4 + matrix * op.weights[0].data.shape[1] :][: result.shape[1]]
        return result

    def _hyper_mix(self, op: Op, step: Step) -> Floats:
        streams, gates = step.inputs[:2]
        mixed: Floats = (streams * sigmoid(gates)).reshape(len(streams), -1, op.width).mean(1)
        return mixed

    def _hyper_write(self, op: Op, step: Step) -> Floats:
        return np.float32(2) * sigmoid(step.inputs[1])[:, :, None] * step.inputs[0][:, None]

    def _match_gate(self, op: Op, step: Step) -> Floats:
        keys, queries, value = step.inputs[:3]
        match = (
            by_head(keys * queries, op.width // value.shape[1]).sum(-1, keepdims=True) / value.shape[1] ** 0.5
        )
        return sigmoid(np.sign(match) * np.sqrt(np.maximum(np.abs(match), op.epsilon))) * value[:, None]

    def _gather(self, op: Op, step: Step) -> Floats:
        joined = op.width // op.input_widths[0]
        return np.take(step.inputs[0], step.output_rows[:, None] + np.arange(1 - joined, 1), 0)
