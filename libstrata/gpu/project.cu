// PROJECT and EXPERTS, as products.
#include <initializer_list>

#include "gpu/product.h"
#include "quant/decode.h"

namespace strata::gpu {
namespace {

// Of the op's weights `first` to `last`, with their results side by side.
Product product_of(const strata_op& op, int first, int last) {
  Product p{};
  p.columns = op.weights[first].columns, p.scale = 1;
  for (int i = first, column = 0; i <= last; ++i) {
    const strata_weight& w = op.weights[i];
    if (!w.count) continue;
    const auto row_bytes = uint32_t(quant::geometry(w.format).bytes_of(w.columns));
    p.matrices[p.matrix_count++] = {
        static_cast<const uint8_t*>(w.data), w.format, row_bytes, int(w.rows), i, column, 0, 0, 0};
    column += w.rows;
  }
  return p;
}

Tokens parts_of(const strata_view& view, int parts) {
  return {view.data, parts, int(view.stride), int(view.width) / parts};
}

void write_to_output(Product& p, const strata_op& op, int parts) {
  p.out = parts_of(op.out, parts), p.scale = op.scale, p.accumulate = op.flags & STRATA_ACCUMULATE;
}

void multiply(Step& step, const Product& p, const Schedule& schedule = {}) {
  multiply_decode(step, p);
  multiply_prompt(step, p, schedule);
}

// Adds up each row's routes, in their order.
__global__ void combine(Product down, View out, float scale, bool accumulate) {
  await_inputs();
  const int row = blockIdx.x, column = blockIdx.y * blockDim.x + threadIdx.x, used = down.routes.per_row;
  if (column >= out.width) return;
  const float *routes = down.routes[row * used], *results = down.out[row * used] + column;
  float total = 0;
  STRATA_UNROLL_BY(5) for (int i = 0; i < used; ++i) {
    const float result = results[i * out.width], share = routes[used + i];
    if (routes[i] >= 0 && routes[i] < float(down.experts)) total = fmaf(share, result, total);
  }
  out[row][column] = fmaf(scale, total, accumulate ? out[row][column] : 0.0f);
}

}  // namespace

Runner prepare_project(const strata_op& op, Loader& loader) {
  Product p = product_of(op, 0, 3);
  p.in = parts_of(op.in[0], op.heads);
  write_to_output(p, op, op.heads);
  const strata_op* next = loader.next_if(STRATA_OP_SILU);
  if (next && op.heads == 1 && same_start(next->in[0], op.out) && next->out.width <= op.out.width &&
      next->out.buffer != op.in[0].buffer) {
    p.silu_out = next->out;
    loader.absorb();
  }
  return [p](Step& step) { multiply(step, p); };
}

Runner prepare_experts(const strata_op& op, Loader&) {
  return [&op](Step& step) {
    const int used = std::max(1u, op.in[1].width / 2), hidden = op.weights[0].rows, width = op.out.width;
    Product up = product_of(op, 0, 1), down = product_of(op, 2, 2);
    up.in = {op.in[0].data, used, int(op.in[0].stride), 0};
    down.in = up.out = {step.allocate<float>(size_t(step.rows) * used * 2 * hidden), used, used * 2 * hidden,
                        2 * hidden};
    down.swiglu = true;
    if (!op.offload) {
      write_to_output(down, op, 1);
      down.gate = op.in[2];
      multiply(step, up);
      return multiply(step, down);
    }
    for (Product* p : {&up, &down}) {
      p->routes = {op.in[1].data, used, int(op.in[1].stride), 1};
      p->slots = reinterpret_cast<const uint8_t* const*>(op.offload->slots);
      p->experts = op.weights[0].count;
    }
    down.out = {step.allocate<float>(size_t(step.rows) * used * width), used, used * width, width};
    const Schedule schedule = schedule_experts(step, up);
    multiply(step, up, schedule);
    multiply(step, down, schedule);
    step.launch(combine, dim3(step.rows, divide_up(width, 256)), 256, 0, down, op.out, op.scale,
                op.flags & STRATA_ACCUMULATE);
  };
}

}  // namespace strata::gpu
