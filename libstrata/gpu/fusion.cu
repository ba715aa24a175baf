// Each rule also makes sure that the group writes to no buffer that it has yet to read.
#include "gpu/fusion.h"
#include "gpu/streams.h"
#include "quant/decode.h"

namespace strata::gpu {
namespace {

using Ops = std::span<const strata_op>;

bool same_start(const strata_view& a, const strata_view& b) {
  return a.buffer == b.buffer && a.offset == b.offset;
}

bool same_view(const strata_view& a, const strata_view& b) { return same_start(a, b) && a.width == b.width; }

bool is_dense_block(const strata_op& op) { return op.kind == STRATA_OP_EXPERTS && !op.offload; }

bool is_aligned(const strata_view& view) { return (view.offset | view.stride) % 4 == 0; }

bool reads(const strata_op& op, const strata_view& view) {
  return std::ranges::any_of(op.in,
                             [&](const strata_view& in) { return in.width && in.buffer == view.buffer; });
}

bool is_plain_product(const strata_op& op, const strata_view& in) {
  return op.kind == STRATA_OP_PROJECT && op.heads == 1 &&
         !(op.flags & (STRATA_ACCUMULATE | STRATA_GROUPED)) && same_view(op.in[0], in);
}

// From its NORM on.
bool is_hyper_connection(Ops ops, const Gpu& gpu) {
  if (ops.size() < 5 || gpu.choices.plain_decode || gpu.choices.plain_prompt) return false;
  const strata_op &norm = ops[0], &down = ops[1], &silu = ops[2], &up = ops[3], &mix = ops[4];
  const bool chained =
      norm.kind == STRATA_OP_NORM && is_plain_product(down, norm.out) && silu.kind == STRATA_OP_SILU &&
      !(silu.flags & STRATA_GELU) && same_start(silu.in[0], down.out) && is_plain_product(up, silu.out) &&
      mix.kind == STRATA_OP_HYPER_MIX && same_view(mix.in[0], norm.out) && same_view(mix.in[1], up.out);
  if (!chained || !(silu.flags & up.flags & STRATA_FLEETING) || !(mix.flags & STRATA_LAST_READ)) return false;
  const uint32_t width = mix.out.width, rank = silu.out.width;
  const bool shaped = norm.heads == kStreams && norm.out.width == kStreams * width && width % 128 == 0 &&
                      width <= kWidestStream && rank % 32 == 0 && rank <= kMostRank &&
                      rank <= down.out.width && up.weights[0].rows == up.out.width;
  const uint32_t buffers[] = {norm.in[0].buffer, norm.out.buffer, down.out.buffer};
  const bool apart = buffers[0] != buffers[1] && buffers[0] != buffers[2] && buffers[1] != buffers[2] &&
                     mix.out.buffer != buffers[0] && mix.out.buffer != buffers[1];
  return shaped && apart && is_aligned(norm.in[0]) && is_aligned(norm.out) && is_aligned(mix.out);
}

// An op that would store this result as its keys, a warp for each head.
bool stores_keys(const strata_op& attend, const strata_op& rotate) {
  return attend.kind == STRATA_OP_ATTEND && same_view(attend.in[1], rotate.out) &&
         attend.key_heads == rotate.heads && rotate.out.width <= rotate.heads * kWidestHead &&
         attend.in[2].width;
}

// How many ops follow ROTATE in its group.
size_t rotations_after(const strata_op& op, Ops next) {
  const bool two = next[0].kind == STRATA_OP_ROTATE && !reads(next[0], op.out) && !reads(op, next[0].out) &&
                   op.out.buffer != next[0].out.buffer;
  if (next.size() == two) return two;
  const strata_op& attend = next[two];
  const bool makes_values =
      attend.in[2].buffer == op.out.buffer || (two && attend.in[2].buffer == next[0].out.buffer);
  return two + (!makes_values && (stores_keys(attend, op) || (two && stores_keys(attend, next[0]))));
}

bool convolves_into_delta(const strata_op& op, const strata_op& delta) {
  return delta.kind == STRATA_OP_GATED_DELTA && same_view(delta.in[0], op.out) &&
         !(op.flags & STRATA_ACCUMULATE) && delta.in[1].buffer != op.out.buffer &&
         delta.in[2].buffer != op.out.buffer && !reads(op, delta.out);
}

bool writes_into_norm(const strata_op& op, const strata_op& norm) {
  return norm.kind == STRATA_OP_NORM && same_view(norm.in[0], op.out) && norm.heads == op.in[1].width &&
         norm.out.buffer != op.in[0].buffer && norm.out.buffer != op.in[1].buffer;
}

// How many ops follow ROUTE in its group.
size_t experts_after(const strata_op& route, Ops next) {
  const size_t dense = is_dense_block(next[0]);
  if (next.size() == dense) return 0;
  const strata_op& routed = next[dense];
  if (!routed.offload || !same_view(routed.in[1], route.out)) return 0;
  return dense && next[0].out.buffer == routed.in[0].buffer ? 0 : dense + 1;
}

// How many of `next`, which is not empty, join `op`.
size_t joining(const strata_op& op, Ops next, const Gpu& gpu) {
  switch (op.kind) {
    case STRATA_OP_NORM:
      return is_hyper_connection({&op, 1 + next.size()}, gpu) ? 4 : 0;
    case STRATA_OP_HYPER_WRITE:
      if (!writes_into_norm(op, next[0])) return 0;
      return is_aligned(op.in[0]) && is_hyper_connection(next, gpu) ? 5 : 1;
    case STRATA_OP_ROTATE:
      return rotations_after(op, next);
    case STRATA_OP_CONVOLVE:
      return convolves_into_delta(op, next[0]);
    case STRATA_OP_ROUTE:
      return experts_after(op, next);
    case STRATA_OP_EXPERTS:
      return is_dense_block(op) && next[0].offload && is_shared_expert(op, next[0]);
    default:
      return 0;
  }
}

}  // namespace

bool is_shared_expert(const strata_op& dense, const strata_op& routed) {
  for (int m = 0; m < 3; ++m) {
    const strata_weight &a = dense.weights[m], &b = routed.weights[m];
    if (a.rows != b.rows || !quant::is_quantized(a.format) || !quant::is_quantized(b.format)) return false;
  }
  if ((dense.flags ^ routed.flags) & (STRATA_GELU | STRATA_CLAMPED) || dense.limit != routed.limit)
    return false;
  return same_view(dense.in[0], routed.in[0]) && same_view(dense.out, routed.out) &&
         (routed.flags & STRATA_ACCUMULATE);
}

std::vector<Ops> fuse(Ops ops, const Gpu& gpu) {
  std::vector<Ops> groups;
  while (!ops.empty()) {
    const size_t count = ops.size() > 1 ? 1 + joining(ops[0], ops.subspan(1), gpu) : 1;
    groups.push_back(ops.first(count));
    ops = ops.subspan(count);
  }
  return groups;
}

}  // namespace strata::gpu
