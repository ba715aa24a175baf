// PROJECT, and what other ops need to describe their products.
#include "gpu/sketch.h"
#include "quant/decode.h"

namespace strata::gpu {
namespace {

constexpr size_t kWarmedBytes = 8 << 20;

Tokens parts_of(const strata_view& view, int parts) {
  return {view.data, parts, int(view.stride), int(view.width) / parts};
}

// Each part of a row is a token, whose expert is that part's matrix.
__global__ void route_parts(Product p, int tokens, Route* routes) {
  await_inputs();
  const int token = blockIdx.x * blockDim.x + threadIdx.x, part = token % p.experts;
  const Matrix& m = p.matrices[0];
  if (token < tokens) routes[token] = {{m.data + size_t(part) * m.rows * m.row_bytes}, part, 1, false};
}

Runner prepare_grouped(Product grouped) {
  grouped.experts = grouped.in.per_row;
  grouped.matrices[0].rows /= grouped.experts;
  return [grouped](Step& step) {
    Product p = grouped;
    const int tokens = step.rows * p.experts;
    Route* routes = step.allocate<Route>(tokens);
    step.launch(route_parts, divide_up(tokens, 256), 256, 0, p, tokens, routes);
    p.routes = routes;
    multiply_decode(step, p);
    if (step.decode_rows < step.rows) multiply_prompt(step, p, schedule_experts(step, p));
  };
}

}  // namespace

Product product_of(const strata_op& op, int first, int last) {
  Product p{};
  p.columns = op.weights[first].columns;
  p.scale = 1;
  for (int i = first, column = 0; i <= last; ++i) {
    const strata_weight& w = op.weights[i];
    if (!w.count) continue;
    const auto row_bytes = uint32_t(quant::geometry(w.format).bytes_of(w.columns));
    p.matrices[p.matrix_count++] = {
        static_cast<const uint8_t*>(w.data), w.format, row_bytes, int(w.rows), i, column, 0};
    column += w.rows;
  }
  return p;
}

Product product_of(const strata_op& op) {
  Product p = product_of(op, 0, 3);
  p.in = parts_of(op.in[0], op.heads);
  p.out = parts_of(op.out, op.heads);
  p.scale = op.scale;
  p.accumulate = op.flags & STRATA_ACCUMULATE;
  return p;
}

Ahead look_ahead(const Gpu& gpu, std::span<const strata_op> following) {
  Ahead ahead{};
  const auto op = std::ranges::find_if(following, [](const strata_op& o) {
    return o.kind == STRATA_OP_PROJECT || o.kind == STRATA_OP_EXPERTS;
  });
  if (op == following.end() || op->offload) return ahead;
  const Product next = product_of(*op, 0, 1);
  size_t left = std::min<size_t>(kWarmedBytes, gpu.cache_bytes / 2);
  for (int i = 0; i < next.matrix_count; ++i) {
    const Matrix& m = next.matrices[i];
    ahead.stretches[i] = {m.data, uint32_t(std::min(size_t(m.rows) * m.row_bytes, left))};
    left -= ahead.stretches[i].bytes;
  }
  return ahead;
}

Runner prepare_project(const strata_op& op, const Loader& loader) {
  Product p = product_of(op);
  if (op.flags & STRATA_GROUPED) return prepare_grouped(p);
  p.ahead = look_ahead(loader.gpu, loader.following);
  return [p, sketch = prepare_sketch(op, loader)](Step& step) {
    if (guess(step, p, sketch)) return;
    multiply_decode(step, p);
    multiply_prompt(step, p);
  };
}

}  // namespace strata::gpu
