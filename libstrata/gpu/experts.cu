// EXPERTS, as two products. For decode rows, a shared expert that comes before a routed op joins its
// launches.
#include "gpu/fusion.h"
#include "gpu/routing.h"

namespace strata::gpu {
namespace {

// An op's w3, which may be absent.
struct Terms {
  Terms() = default;
  explicit Terms(const strata_op& op)
      : table(static_cast<const float*>(op.weights[3].data)),
        columns(op.weights[3].columns),
        hidden(op.weights[0].rows) {}

  // A matrix's product, under its factor and its bias.
  STRATA_INLINE float apply(int expert, int matrix, int column, float product) const {
    if (matrix >= columns) return product;
    const float* own = table + size_t(expert) * columns;
    return fmaf(product, own[matrix], columns > kFactors ? own[kFactors + matrix * hidden + column] : 0.0f);
  }

  const float* table = nullptr;
  int columns = 0, hidden = 0;
};

struct Activation {
  Terms terms, shared_terms;
  uint32_t flags;
  float limit;
};

// Only plain SwiGLU is computed by the product that reads it. Any other result takes the place of the gate's
// product. Block x is a token.
__global__ void activate(Activation a, Tokens both, const Route* routes, bool shared_route, int first) {
  await_inputs();
  const int token = first + blockIdx.x, i = blockIdx.y * blockDim.x + threadIdx.x, hidden = a.terms.hidden;
  const int expert = routes ? routes[token].expert : 0;
  if (i >= hidden || expert < 0) return;
  const Terms terms = shared_route && (token + 1) % both.per_row == 0 ? a.shared_terms : a.terms;
  float gate = terms.apply(expert, kGateFactor, i, both[token][i]);
  float up = terms.apply(expert, kUpFactor, i, both[token][hidden + i]);
  if (a.flags & STRATA_CLAMPED) {  // a NaN passes these comparisons by
    gate = gate > a.limit ? a.limit : gate;
    up = up > a.limit ? a.limit : up < -a.limit ? -a.limit : up;
    both[token][i] = gate * sigmoid(kClampedSlope * gate) * (up + 1);
  } else {
    both[token][i] = (a.flags & STRATA_GELU ? gelu(gate) : silu(gate)) * up;
  }
}

struct Mixture {
  Routes routes;
  const float *decoded, *prompted;  // a result for each route
  View out, shared_gate;
  float scale, shared_scale;
  bool accumulate, shared_accumulates;
  strata_mailbox* mailbox;
  const float* from_host;
  Terms terms;
};

// Adds up each row's routes, in their order, and then the host's share. A thread takes kColumns columns.
template <int kColumns, bool kHasTerms>
__global__ void combine(Mixture m, Batch batch) {
  constexpr int kTogether = 12 / kColumns;
  const int row = blockIdx.x, first = blockIdx.y * blockDim.x * kColumns + threadIdx.x, width = m.out.width;
  const int used = m.routes.used, count = m.routes.count(row), lane = threadIdx.x % 32;
  const Route* routes = m.routes.of(row);
  const float* results = (row < m.routes.decode_rows ? m.decoded : m.prompted) + size_t(row) * count * width;
  auto column = [&](int c) { return smaller(first + c * blockDim.x, width - 1); };
  const float* columns[kColumns];
  STRATA_UNROLL for (int c = 0; c < kColumns; ++c) columns[c] = results + column(c);
  await_inputs();
  float bases[kColumns], shareds[kColumns], totals[kColumns] = {};
  STRATA_UNROLL for (int c = 0; c < kColumns; ++c) {
    shareds[c] = count > used ? columns[c][used * width] : 0.0f;
    bases[c] = (count > used ? m.shared_accumulates : m.accumulate) ? m.out[row][column(c)] : 0.0f;
  }
  const float gate = m.shared_gate.width ? *m.shared_gate[row] : INFINITY;
  bool posted = false;
  STRATA_UNROLL_BY(1) for (int begin = 0; begin < used; begin += kTogether) {
    // Lane n has the nth of these routes.
    const bool is_route = lane < kTogether && begin + lane < used;
    const int own_expert = is_route ? routes[begin + lane].expert : kNowhere;
    const float own_weight = is_route ? routes[begin + lane].weight : 0;
    float values[kTogether][kColumns];
    STRATA_UNROLL for (int n = 0; n < kTogether * kColumns; ++n) {
      const float*& at = columns[n % kColumns];
      values[n / kColumns][n % kColumns] = begin + n / kColumns < used ? *at : 0.0f;
      at += width;
    }
    posted |= warp_vote(own_expert == kOnHost) != 0;
    const uint32_t computed = warp_vote(own_expert >= 0);
    STRATA_UNROLL for (int n = 0; n < kTogether; ++n) {
      const float weight = shuffle(own_weight, n);
      const int expert = kHasTerms ? shuffle(own_expert, n) : 0;
      STRATA_UNROLL for (int c = 0; c < kColumns; ++c) {
        if (!(computed >> n & 1)) continue;
        const float value =
            kHasTerms ? m.terms.apply(expert, kDownFactor, column(c), values[n][c]) : values[n][c];
        totals[c] = fmaf(weight, value, totals[c]);
      }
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
  SwiGlu(Step& step, const strata_op& op, int rows, int per_row, const Route* routes,
         const strata_op* shared = nullptr)
      : up(product_of(op, 0, 1)),
        down(product_of(op, 2, 2)),
        activation{Terms(op), shared ? Terms(*shared) : Terms(), op.flags, op.limit} {
    auto scratch = [&](int width) {
      return Tokens{step.allocate<float>(size_t(rows) * per_row * width), per_row, per_row * width, width};
    };
    up.in = {op.in[0].data, per_row, int(op.in[0].stride), 0};
    down.in = up.out = scratch(2 * op.weights[0].rows);
    down.swiglu = !(op.flags & (STRATA_GELU | STRATA_CLAMPED)) && !activation.terms.columns &&
                  !activation.shared_terms.columns;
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

  // What comes between the two products, for these rows.
  void activate_rows(const Step& step, int begin, int end) const {
    if (down.swiglu) return;
    const dim3 grid((end - begin) * up.out.per_row, divide_up(down.columns, 256));
    step.launch(activate, grid, 256, 0, activation, up.out, up.routes, up.shared_route,
                begin * up.out.per_row);
  }

  Product up, down;
  Activation activation;
};

void run_dense(Step& step, const strata_op& op, bool decodes) {
  const SwiGlu dense(step, op, step.rows, 1, nullptr);
  auto multiply = [&](const Product& p) {
    if (decodes) multiply_decode(step, p);
    multiply_prompt(step, p);
  };
  multiply(dense.up);
  dense.activate_rows(step, decodes ? 0 : step.decode_rows, step.rows);
  multiply(dense.down);
}

// `route` and `before` are absent, or the ops that precede `op`.
void run_routed(Step& step, const Chooser& route, const strata_op* before, const strata_op& op,
                const Ahead& ahead) {
  const strata_op* shared = before && is_shared_expert(*before, op) ? before : nullptr;
  const Router router = router_for(step, route, op, shared);
  const Routes& routes = router.routes;
  SwiGlu decode(step, op, step.decode_rows, routes.used + routes.shared, routes.decode, shared);
  decode.up.rounded_rows = routes.inputs;
  decode.down.routes_settled = true;
  decode.down.ahead = ahead;
  for (auto [p, first] : {std::pair(&decode.up, 0), std::pair(&decode.down, 2)}) {
    if ((p->shared_route = shared))
      std::copy_n(product_of(*shared, first, first + !first).matrices, 2, p->matrices + 2);
  }
  if (before != shared || !route_and_multiply(step, router, decode.up)) {
    find_routes(step, router);
    if (before) run_dense(step, *before, !shared);
    decode.up.companies = decode.down.companies = find_companies(step, routes);
    multiply_decode(step, decode.up);
  }
  decode.activate_rows(step, 0, step.decode_rows);
  multiply_decode(step, decode.down);
  const bool has_terms = op.weights[3].count;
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
                  op.offload->mailbox->output,
                  Terms(op)};
  if (step.rows == step.decode_rows) {
    return step.launch(has_terms ? combine<1, true> : combine<1, false>,
                       dim3(step.rows, divide_up(op.out.width, 256)), 256, 0, mixture, step.batch);
  }
  const SwiGlu prompt(step, op, step.rows, routes.used, routes.prompt);
  const Schedule schedule = schedule_experts(step, prompt.up, &prompt.down);
  multiply_prompt(step, prompt.up, schedule);
  prompt.activate_rows(step, step.decode_rows, step.rows);
  multiply_prompt(step, prompt.down, schedule);
  mixture.prompted = prompt.down.out.data;
  step.launch(has_terms ? combine<2, true> : combine<2, false>, dim3(step.rows, divide_up(op.out.width, 512)),
              256, 0, mixture, step.batch);
}

}  // namespace

Runner prepare_experts(const strata_op& op, const Loader& loader) {
  const Ahead ahead = look_ahead(loader.gpu, loader.following);
  if (op.offload) return [&op, ahead](Step& step) { run_routed(step, {}, nullptr, op, ahead); };
  if (loader.fused.empty()) return [&op](Step& step) { run_dense(step, op, true); };
  return [&op, &routed = loader.fused[0], ahead](Step& step) { run_routed(step, {}, &op, routed, ahead); };
}

Runner prepare_route(const strata_op& op, const Loader& loader) {
  const float* bias = loader.widen(op.weights[0]);
  if (loader.fused.empty()) return [&op, bias](Step& step) { launch_route(step, op, bias); };
  const strata_op* before = loader.fused.size() > 1 ? &loader.fused[0] : nullptr;
  const Ahead ahead = look_ahead(loader.gpu, loader.following);
  return [&op, bias, before, ahead, &routed = loader.fused.back()](Step& step) {
    run_routed(step, {&op, bias}, before, routed, ahead);
  };
}

}  // namespace strata::gpu
