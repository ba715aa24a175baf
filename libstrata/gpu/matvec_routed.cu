// The product of decode rows and their experts, by dot products of bytes.
//
// A block takes some rows of one expert, for the tokens that share it. Its warps do not wait for each other:
// each copies a few rows into shared memory as the file holds them, multiplies them, and goes on to its next
// turn. A row is cut into slices, of which each has every slices-th group. A lane takes one slice of two
// rows.
#include "gpu/codebook.h"
#include "gpu/expert_inputs.h"
#include "gpu/float_rows.h"
#include "gpu/own_routing.h"
#include "gpu/routed_layout.h"
#include "gpu/routing.h"
#include "gpu/shuffled.h"
#include "quant/decode.h"

namespace strata::gpu {
namespace {

// Where a token's results go.
struct alignas(16) Output {
  float* data;
  float gain;
};

// Adds a lane's slice of two rows to `totals`. A step of whole blocks and words meets the same group at the
// same alignment each time, so the work on addresses leaves the loop.
template <class F, int kTokens>
STRATA_INLINE void dot_slice(const uint8_t* const (&rows)[2], int slice, int slices, int groups,
                             const uint8_t* inputs, int token_pitch, int count, float (&totals)[kTokens][2],
                             const auto&... codebook) {
  using S = ScalingOf<F>;
  constexpr unsigned kGroups = F::kWeights / 32;
  const unsigned first = slice, step = unsigned(slices) / kGroups * F::kBytes;
  const unsigned g = first % kUnitGroups;
  inputs += first / kUnitGroups * sizeof(InputUnit);
  int ahead = 0;
  STRATA_UNROLL_BY(1) for (int left = groups - slice; left > 0; left -= slices) {
    auto unpack_row = [&](int r) {
      return unpack_signed<F>({rows[r] + first / kGroups * F::kBytes, 0, ahead}, first % kGroups,
                              codebook...);
    };
    const Group w[2] = {unpack_row(0), unpack_row(1)};
    STRATA_UNROLL for (int t = 0; t < kTokens; ++t) {
      if (t && t >= count) break;
      const InputUnit& x = *reinterpret_cast<const InputUnit*>(inputs + t * token_pitch);
      const Bytes codes = x.group(g);
      STRATA_UNROLL for (int r = 0; r < 2; ++r) totals[t][r] = add_group<S>(
          totals[t][r], dot_group<S>(w[r].codes, codes), w[r].scale, w[r].minimum, x.scales[g], x.sums[g]);
    }
    ahead += step;
    inputs += slices / kUnitGroups * sizeof(InputUnit);
  }
}

// Warps share the tokens out, and a token's warps its columns. Unless they are rounded already, that is done
// here.
STRATA_INLINE void load_inputs(const Product& p, const RoutedLayout& layout, int own_route, int count) {
  const int eighths = units_of(p.columns) * (kUnit / 8), bytes = layout.token_bytes;
  const int turns = divide_up(p.rounded_rows.data ? bytes / sizeof(Quad) : eighths, 32);
  const int warps = blockDim.x / 32;
  STRATA_UNROLL_BY(1) for (int t = 0, turn = threadIdx.x / 32; t < count;) {
    if (turn >= turns) {
      turn -= turns;
      ++t;
      continue;
    }
    const int token = shuffle(own_route, t), i = 32 * turn + threadIdx.x % 32;
    uint8_t* const to = shared_memory() + layout.inputs_at + t * bytes;
    if (!p.rounded_rows.data) {
      put_eighth(reinterpret_cast<InputUnit*>(to), i, eighths, p.input(p.in[token], 8 * i));
    } else if (16 * i < bytes) {
      copy_to_shared(to + 16 * i, p.rounded_rows[token / p.rounded_rows.repeats] + 16 * i);
    }
    turn += warps;
  }
}

template <class F>
STRATA_INLINE void shuffle_inputs(InputUnit* units, int count) {
  STRATA_UNROLL_BY(1) for (unsigned i = threadIdx.x; int(i) < count * kUnitGroups; i += blockDim.x) {
    InputUnit& unit = units[i / kUnitGroups];
    const Bytes codes = shuffle_group<F>(unit.group(i % kUnitGroups));
    STRATA_UNROLL for (int h = 0; h < 2; ++h) unit.codes[h][i % kUnitGroups] = {
        codes.word[4 * h], codes.word[4 * h + 1], codes.word[4 * h + 2], codes.word[4 * h + 3]};
  }
  __syncthreads();
}

// Adds up two values over each `lanes` neighbouring lanes, a power of two from four on. Even lanes get the
// first sum, and odd ones the second.
STRATA_INLINE float add_two(const float (&values)[2], int lanes) {
  const bool is_odd = threadIdx.x % 2;
  float sum = (is_odd ? values[1] : values[0]) + shuffle_xor(is_odd ? values[0] : values[1], 1);
  sum += shuffle_xor(sum, 2);
  STRATA_UNROLL for (int mask = 4; mask < 32; mask *= 2) {
    if (mask < lanes) sum += shuffle_xor(sum, mask);
  }
  return sum;
}

// Block (rows of one matrix, route, decode row). A shared expert's blocks come first, and may take the places
// of several routes. If the router has scores, the blocks route their row, and one more place follows those.
template <int kTokens>
__global__ void __launch_bounds__(32 * most_warps(kTokens), kLoadsInFlight > 8 ? 2 : 1)
    matvec_routed(Product p, RoutedLayout layout, Router router) {
  __shared__ Output outputs[kTokens];
  __shared__ Route found;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int routed = p.in.per_row - p.shared_route, shared_places = gridDim.y - routed;
  const bool are_routing = kTokens == 1 && router.choice.scores.width;
  float* const chosen = reinterpret_cast<float*>(shared_memory() + layout.weights_at);
  if (are_routing && int(blockIdx.y) == shared_places - 1) return record_routes(router, chosen);
  const bool is_shared = int(blockIdx.y) < shared_places, is_second = int(blockIdx.x) >= layout.blocks;
  const Cut cut = layout.cuts[2 * is_shared + is_second];
  const Matrix& m = cut.m;
  const int block = blockIdx.x - is_second * layout.blocks + (is_shared ? blockIdx.y * layout.blocks : 0);
  if (block >= cut.blocks) return await_inputs(true);
  uint8_t* const inputs = shared_memory() + layout.inputs_at;
  Intake intake;
  // Whichever the block waits for first, the codebook is filled meanwhile.
  const bool fills_early = kTokens == 1 && kStartsEarly;
  if (fills_early) fill_codebook<Shuffled>(m.format, shared_memory(), cut.copy_bits);

  const bool is_known = kTokens == 1 && is_shared;
  const bool routes_itself = are_routing && !is_shared;
  const bool weights_lead = p.routes_settled || (is_known && kStartsEarly);
  const bool inputs_lead = kTokens == 1 && !weights_lead && p.rounded_rows.data;
  if (routes_itself) {
    route_and_round(router, blockIdx.y - shared_places, chosen, found, reinterpret_cast<InputUnit*>(inputs));
  } else if (!weights_lead) {
    await_inputs(true);
  }
  STRATA_UNROLL_BY(1)
  for (int at = 16 * threadIdx.x; inputs_lead && at < layout.token_bytes; at += 16 * blockDim.x)
    copy_to_shared(inputs + at, p.rounded_rows[blockIdx.z] + at);

  // Lane t has the block's t-th route.
  int own_route = blockIdx.z * p.in.per_row + (is_shared ? routed : blockIdx.y - shared_places);
  const uint8_t* start = m.data;
  bool linked = false;
  if (!is_known && !routes_itself) {
    const volatile Route& route = p.routes[own_route];
    start = route.matrices[m.slot];
    linked = route.linked;
    if (kTokens > 1)
      own_route = static_cast<const volatile int*>(p.companies[own_route].routes)[lane % kMostCompany];
  }
  if (kTokens == 1 && !fills_early) fill_codebook<Shuffled>(m.format, shared_memory(), cut.copy_bits);
  if (routes_itself) {
    __syncthreads();
    start = found.matrices[m.slot];
  }
  const int count = kTokens == 1 ? 1 : __popc(warp_vote(own_route >= 0) % (1 << kMostCompany));
  if (!start || !count) {
    await_copies();
    return await_inputs(true);
  }
  if (!quant::is_quantized(m.format))
    return multiply_float_rows(p, m, start, block, count, [&](int t) { return shuffle(own_route, t); });

  const int warp_rows = cut.warp_rows(), stride = blockDim.x / 32 * warp_rows;
  const int end = smaller(m.rows, (block + 1) * cut.block_rows);
  int top = block * cut.block_rows + warp * warp_rows;
  start += size_t(top) * m.row_bytes;
  uint8_t* const raw = shared_memory() + layout.weights_at + warp * layout.warp_bytes + kRowsMargin;
  auto request = [&] {
    if (top < end) intake.request(raw, start, smaller(warp_rows, end - top) * int(m.row_bytes), linked);
  };
  if (weights_lead) request();
  if (!inputs_lead && !routes_itself) {
    await_inputs(true);
    load_inputs(p, layout, own_route, count);
  }
  if (kTokens > 1) fill_codebook<Shuffled>(m.format, shared_memory(), cut.copy_bits);
  if (int(threadIdx.x) < count) outputs[lane] = {p.out[own_route] + m.first_column, p.gain_of(own_route)};
  await_copies();
  __syncthreads();
  quant::with_format(m.format, [&]<class F>(F) {
    if constexpr (IsShuffled<Shuffled<F>>)
      shuffle_inputs<Shuffled<F>>(reinterpret_cast<InputUnit*>(inputs), count * units_of(p.columns));
  });
  // A request returns only when most of those before it have been served, so no barrier should follow it.
  if (!weights_lead) request();

  // Eight neighbouring lanes read two units of inputs, which are in different banks if they are two apart.
  const int slices = 1 << cut.slice_bits, own = lane >> cut.slice_bits;
  const int slice = (slices < 16 ? lane : (lane & 19) | (lane & 4) << 1 | (lane & 8) >> 1) & (slices - 1);
  quant::with_format(m.format, [&]<class Plain>(Plain) {
    if constexpr (quant::IsQuantized<Plain>) {
      using F = Shuffled<Plain>;
      STRATA_UNROLL_BY(1) while (top < end) {
        const uint8_t* const upper = raw + Intake::skew_of(start) + own * m.row_bytes;
        const uint8_t* const rows[2] = {upper, upper + warp_rows / 2 * m.row_bytes};
        float totals[kTokens][2] = {};
        intake.await();
        with_codebook<F>(shared_memory(), cut.copy_bits, [&](const auto&... codebook) {
          dot_slice<F>(rows, slice, slices, p.columns / 32, inputs, layout.token_bytes, count, totals,
                       codebook...);
        });
        warp_sync();
        const int row = top + own + lane % 2 * (warp_rows / 2);
        top += stride;
        start += stride * m.row_bytes;
        request();
        STRATA_UNROLL for (int t = 0; t < kTokens; ++t) {
          if (t && t >= count) break;
          const float sum = add_two(totals[t], slices);
          const Output output = outputs[t];
          if (slice < 2 && row < end) p.emit(output.data + row, output.gain, sum);
        }
      }
    }
  });
  warm(p.ahead);
}

void launch_planned(const Step& step, const RoutedLaunch& plan, const Product& p, const Router& router) {
  step.launch(plan.held == 1 ? matvec_routed<1> : matvec_routed<kMostCompany>, plan.grid, 32 * plan.warps,
              plan.shared_bytes, p, plan.layout, router);
}

}  // namespace

bool multiply_routed(Step& step, Product p) {
  const std::optional<RoutedLaunch> plan = plan_routed(step, p);
  if (plan) launch_planned(step, *plan, p, {});
  return plan.has_value();
}

bool route_and_multiply(Step& step, const Router& router, Product p) {
  const Choice& c = router.choice;
  const bool is_alone = step.rows == 1 && step.decode_rows == 1;
  const bool is_plain = c.scores.width && !c.groups && router.routes.used <= 32;
  if (!is_alone || !is_plain || p.has_floats() || step.gpu.choices.plain_decode) return false;
  // The post of the misses would wait behind the blocks' reads over the link.
  if (router.placement.on_host[0]) return false;
  std::optional<RoutedLaunch> plan = plan_routed(step, p);
  // Each further round of blocks would take the time for routing again.
  if (!plan || !plan->is_one_round || plan->warps < 2) return false;
  plan->shared_bytes = std::max(plan->shared_bytes, plan->layout.weights_at + shared_bytes_for(c));
  if (plan->shared_bytes > step.gpu.dynamic_shared_bytes()) return false;
  ++plan->grid.y;
  p.rounded_rows = {};
  launch_planned(step, *plan, p, router);
  return true;
}

}  // namespace strata::gpu
