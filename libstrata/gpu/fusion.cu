// Each rule also makes sure that the group writes to no buffer that it has yet to read.
#include "gpu/fusion.h"
#include "gpu/product.h"
#include "quant/decode.h"

namespace strata::gpu {
namespace {

using Ops = std::span<const strata_op>;

bool same_start(const strata_view& a, const strata_view& b) {
  return a.buffer == b.buffer && a.offset == b.offset;
}

bool same_view(const strata_view& a, const strata_view& b) { return same_start(a, b) && a.width == b.width; }

bool is_dense_block(const strata_op& op) { return op.kind == STRATA_OP_EXPERTS && !op.offload; }

bool projects_into_mix(const strata_op& op, const strata_op& mix, const Gpu& gpu) {
  if (mix.kind != STRATA_OP_HYPER_MIX || (op.flags & STRATA_ACCUMULATE) || !(op.flags & STRATA_FLEETING))
    return false;
  const Product product = product_of(op, 0, 3);
  return product.matrix_count == 1 && same_view(mix.in[1], op.out) && mix.out.buffer != op.in[0].buffer &&
         mix.in[0].buffer != op.out.buffer &&
         mixes_streams(gpu, product.matrices[0], product.columns, op.out.width / mix.out.width);
}

bool projects_into_silu(const strata_op& op, const strata_op& silu) {
  return silu.kind == STRATA_OP_SILU && !(silu.flags & STRATA_GELU) && same_start(silu.in[0], op.out) &&
         silu.out.width <= op.out.width && silu.out.buffer != op.in[0].buffer;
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
    case STRATA_OP_PROJECT:
      if (op.heads != 1 || (op.flags & STRATA_GROUPED)) return 0;
      return projects_into_mix(op, next[0], gpu) || projects_into_silu(op, next[0]);
    case STRATA_OP_HYPER_WRITE:
      return writes_into_norm(op, next[0]);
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
