// EXPERTS, as two products. For decode rows, a shared expert that comes before a routed op joins its
// launches.
#include "gpu/fusion.h"
#include "gpu/routing.h"

namespace strata::gpu {
namespace {

struct Mixture {
  Routes routes;
  const float *decoded, *prompted;  // a result for each route
  View out, shared_gate;
  float scale, shared_scale;
  bool accumulate, shared_accumulates;
  strata_mailbox* mailbox;
  const float* from_host;
};

// Adds up each row's routes, in their order, and then the host's share. A thread takes kColumns columns.
template <int kColumns>
__global__ void combine(Mixture m, Batch batch) {
  constexpr int kTogether = 12 / kColumns;
  await_inputs();
  const int row = blockIdx.x, first = blockIdx.y * blockDim.x * kColumns + threadIdx.x, width = m.out.width;
  const int used = m.routes.used, count = m.routes.count(row);
  const Route* routes = m.routes.of(row);
  const float* results = (row < m.routes.decode_rows ? m.decoded : m.prompted) + size_t(row) * count * width;
  auto column = [&](int c) { return smaller(first + c * blockDim.x, width - 1); };
  float bases[kColumns], shareds[kColumns], totals[kColumns] = {};
  STRATA_UNROLL for (int c = 0; c < kColumns; ++c) {
    shareds[c] = count > used ? results[used * width + column(c)] : 0.0f;
    bases[c] = (count > used ? m.shared_accumulates : m.accumulate) ? m.out[row][column(c)] : 0.0f;
  }
  const float gate = m.shared_gate.width ? *m.shared_gate[row] : INFINITY;
  bool posted = false;
  for (int begin = 0; begin < used; begin += kTogether) {
    float values[kTogether][kColumns], weights[kTogether];
    int experts[kTogether];
    STRATA_UNROLL for (int n = 0; n < kTogether; ++n) {
      const int i = smaller(begin + n, used - 1);
      experts[n] = begin + n < used ? routes[i].expert : kNowhere;
      weights[n] = routes[i].weight;
      STRATA_UNROLL for (int c = 0; c < kColumns; ++c) values[n][c] = results[i * width + column(c)];
    }
    STRATA_UNROLL for (int n = 0; n < kTogether * kColumns; ++n) {
      posted |= experts[n / kColumns] == kOnHost;
      if (experts[n / kColumns] >= 0)
        totals[n % kColumns] =
            fmaf(weights[n / kColumns], values[n / kColumns][n % kColumns], totals[n % kColumns]);
    }
  }
  if (posted) posted = await_host(batch, m.mailbox);
  const float gain = count == used         ? 1
                     : m.shared_gate.width ? m.shared_scale * sigmoid(gate)
                                           : m.shared_scale;
  STRATA_UNROLL for (int c = 0; c < kColumns; ++c) {
    const float hosts =
        posted ? *static_cast<const volatile float*>(m.from_host + size_t(row) * width + column(c)) : 0.0f;
    if (first + c * int(blockDim.x) < width)
      m.out[row][column(c)] = fmaf(m.scale, totals[c], fmaf(gain, shareds[c], bases[c])) + hosts;
  }
}

struct SwiGlu {
  // With scratch for `rows` rows of `per_row` tokens.
  SwiGlu(Step& step, const strata_op& op, int rows, int per_row, const Route* routes)
      : up(product_of(op, 0, 1)), down(product_of(op, 2, 2)) {
    auto scratch = [&](int width) {
      return Tokens{step.allocate<float>(size_t(rows) * per_row * width), per_row, per_row * width, width};
    };
    up.in = {op.in[0].data, per_row, int(op.in[0].stride), 0};
    down.in = up.out = scratch(2 * op.weights[0].rows);
    down.swiglu = true;
    up.routes = down.routes = routes;
    up.experts = op.weights[0].count;
    if (op.offload) {
      down.out = scratch(op.out.width);
    } else {
      down.out = {op.out.data, 1, int(op.out.stride), 0};
      down.scale = op.scale;
      down.accumulate = op.flags & STRATA_ACCUMULATE;
      down.gate = op.in[2];
    }
  }
  Product up, down;
};

void run_dense(Step& step, const strata_op& op, bool decodes) {
  const SwiGlu dense(step, op, step.rows, 1, nullptr);
  for (const Product& p : {dense.up, dense.down}) {
    if (decodes) multiply_decode(step, p);
    multiply_prompt(step, p);
  }
}

// `route` and `before` are absent, or the ops that precede `op`.
void run_routed(Step& step, const Chooser& route, const strata_op* before, const strata_op& op) {
  const strata_op* shared = before && is_shared_expert(*before, op) ? before : nullptr;
  const Routes routes = find_routes(step, route, op, shared);
  if (before) run_dense(step, *before, !shared);

  SwiGlu decode(step, op, step.decode_rows, routes.used + routes.shared, routes.decode);
  decode.up.quantized_rows = routes.inputs;
  decode.down.routes_settled = true;
  for (auto [p, first] : {std::pair(&decode.up, 0), {&decode.down, 2}}) {
    if ((p->shared_route = shared))
      std::copy_n(product_of(*shared, first, first + !first).matrices, 2, p->matrices + 2);
    multiply_decode(step, *p);
  }
  Mixture mixture{routes,
                  decode.down.out.data,
                  nullptr,
                  op.out,
                  shared ? shared->in[2] : View{},
                  op.scale,
                  shared ? shared->scale : 0,
                  (op.flags & STRATA_ACCUMULATE) != 0,
                  shared && (shared->flags & STRATA_ACCUMULATE),
                  op.offload->mailbox,
                  op.offload->mailbox->output};
  if (step.rows == step.decode_rows) {
    return step.launch(combine<1>, dim3(step.rows, divide_up(op.out.width, 256)), 256, 0, mixture,
                       step.batch);
  }
  const SwiGlu prompt(step, op, step.rows, routes.used, routes.prompt);
  const Schedule schedule = schedule_experts(step, prompt.up);
  multiply_prompt(step, prompt.up, schedule);
  multiply_prompt(step, prompt.down, schedule);
  mixture.prompted = prompt.down.out.data;
  step.launch(combine<2>, dim3(step.rows, divide_up(op.out.width, 512)), 256, 0, mixture, step.batch);
}

}  // namespace

Runner prepare_experts(const strata_op& op, const Loader& loader) {
  if (op.offload) return [&op](Step& step) { run_routed(step, {}, nullptr, op); };
  if (loader.fused.empty()) return [&op](Step& step) { run_dense(step, op, true); };
  return [&op, &routed = loader.fused[0]](Step& step) { run_routed(step, {}, &op, routed); };
}

Runner prepare_route(const strata_op& op, const Loader& loader) {
  const float* bias = loader.widen(op.weights[0]);
  if (loader.fused.empty()) return [&op, bias](Step& step) { launch_route(step, op, bias); };
  const strata_op* before = loader.fused.size() > 1 ? &loader.fused[0] : nullptr;
  return [&op, bias, before, &routed = loader.fused.back()](Step& step) {
    run_routed(step, {&op, bias}, before, routed);
  };
}

}  // namespace strata::gpu
