// The product of decode rows and their experts, by dot products of bytes.
//
// A block takes some rows of one expert, for the tokens that share it. Its warps do not wait for each other:
// each copies a few rows into shared memory as the file holds them, multiplies them, and goes on to its next
// turn. A row is cut into slices, of which each has every slices-th group. A lane takes one slice of two
// rows.
#include "gpu/codebook.h"
#include "gpu/expert_inputs.h"
#include "gpu/float_rows.h"
#include "gpu/shuffled.h"
#include "quant/decode.h"

namespace strata::gpu {
namespace {

constexpr int kUsualGroups = 6;  // of a slice
// Of a warp. Long blocks leave processors idle at the end, unless all run at once or there are many rounds.
constexpr int kUsualTurns = 5, kMostTurns = 7, kManyRounds = 2;
constexpr int kFewWarps = 8;
constexpr int kMostCodebookBytes = 32 << 10;
constexpr int kMargin = 16;  // bytes on either side of a warp's rows, since copies and loads are aligned

// Two such blocks fill a processor's registers.
STRATA_EVERYWHERE constexpr int most_warps(int tokens) { return tokens == 1 ? 16 : 12; }

// A matrix, and how it is cut.
struct Cut {
  STRATA_EVERYWHERE int warp_rows() const { return 2 * 32 >> slice_bits; }

  Matrix m;
  int slice_bits, copy_bits;
  int blocks, block_rows;
};

// Places in shared memory are in bytes.
struct Layout {
  Cut cuts[4];                            // of the product's matrices
  int blocks;                             // of a routed matrix
  int inputs_at, weights_at, warp_bytes;  // the codebook comes first
  int token_bytes;
};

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
STRATA_INLINE void load_inputs(const Product& p, const Layout& layout, int own_route, int count) {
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
// of several routes.
template <int kTokens>
__global__ void __launch_bounds__(32 * most_warps(kTokens), kLoadsInFlight > 8 ? 2 : 1)
    matvec_routed(Product p, Layout layout) {
  __shared__ Output outputs[kTokens];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int routed = p.in.per_row - p.shared_route, shared_places = gridDim.y - routed;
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
  const bool weights_lead = p.routes_settled || (is_known && kStartsEarly);
  const bool inputs_lead = kTokens == 1 && !weights_lead && p.rounded_rows.data;
  if (!weights_lead) await_inputs(true);
  STRATA_UNROLL_BY(1)
  for (int at = 16 * threadIdx.x; inputs_lead && at < layout.token_bytes; at += 16 * blockDim.x)
    copy_to_shared(inputs + at, p.rounded_rows[blockIdx.z] + at);

  // Lane t has the block's t-th route.
  int own_route = blockIdx.z * p.in.per_row + (is_shared ? routed : blockIdx.y - shared_places);
  const uint8_t* start = m.data;
  bool linked = false;
  if (!is_known) {
    const volatile Route& route = p.routes[own_route];
    start = route.matrices[m.slot];
    linked = route.linked;
    if (kTokens > 1)
      own_route = static_cast<const volatile int*>(p.companies[own_route].routes)[lane % kMostCompany];
  }
  if (kTokens == 1 && !fills_early) fill_codebook<Shuffled>(m.format, shared_memory(), cut.copy_bits);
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
  uint8_t* const raw = shared_memory() + layout.weights_at + warp * layout.warp_bytes + kMargin;
  auto request = [&] {
    if (top < end) intake.request(raw, start, smaller(warp_rows, end - top) * int(m.row_bytes), linked);
  };
  if (weights_lead) request();
  if (!inputs_lead) {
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

// The fewest slices that give short loops, and steps of whole blocks and words.
int slice_bits_of(const Matrix& m, int columns) {
  const quant::Geometry block = quant::geometry(m.format);
  auto serves = [&](int slices) {
    return slices * 32 % block.weights == 0 && block.bytes_of(slices * 32) % 4 == 0 &&
           slices * 32 * kUsualGroups >= columns;
  };
  int bits = std::countr_zero(unsigned(kUnitGroups));
  while (bits < 5 && !serves(1 << bits)) ++bits;
  return bits;
}

// With 128 bytes for each entry no lanes meet in a bank, and with less than half of that hardly fewer than
// with one copy.
int copy_bits_of(uint32_t format, int most_bytes) {
  int entry_bytes = 0;
  if (format == quant::IQ3_XXS::kId || format == quant::IQ3_S::kId) entry_bytes = sizeof(uint32_t);
  if (format == quant::IQ2_XXS::kId) entry_bytes = sizeof(uint64_t);
  const int copies = entry_bytes ? std::min(128 / entry_bytes, most_bytes / quant::grid_bytes(format)) : 0;
  return copies * entry_bytes >= 64 ? std::bit_width(unsigned(copies)) - 1 : 0;
}

// All but the blocks. The slices set the order of the sums, so they depend on the matrices alone.
Layout layout_of(const Gpu& gpu, const Product& p, int held) {
  Layout layout{};
  int routed_bytes = 0, most_bytes = 0;
  for (int i = 0; i < 4; ++i) {
    const bool is_shared = i >= 2;
    if (i % 2 >= p.matrix_count || (is_shared && !p.shared_route)) continue;
    Cut& cut = layout.cuts[i];
    const Matrix& m = cut.m = p.matrices[i];
    if (!quant::is_quantized(m.format)) continue;
    cut.slice_bits = slice_bits_of(m, p.columns);
    auto bytes = [&] { return cut.warp_rows() * int(m.row_bytes); };
    // A shared expert's rows may be much longer than the routed ones'.
    if (is_shared && cut.slice_bits < 5 && bytes() > routed_bytes * 5 / 4) ++cut.slice_bits;
    if (!is_shared) routed_bytes = std::max(routed_bytes, bytes());
    most_bytes = std::max(most_bytes, bytes());
    cut.copy_bits = copy_bits_of(m.format, std::min(kMostCodebookBytes, gpu.dynamic_shared_bytes() / 3));
    layout.inputs_at = std::max(layout.inputs_at, quant::grid_bytes(m.format) << cut.copy_bits);
  }
  if (!most_bytes) return layout;
  layout.token_bytes = rounded_bytes(p.columns);
  layout.weights_at = layout.inputs_at + held * layout.token_bytes;
  layout.warp_bytes = round_up(most_bytes, 16) + 3 * kMargin;
  return layout;
}

// Gives each matrix the `wanted` blocks, or if those would be too long, blocks of `usual_turns`. Returns the
// places that a shared expert takes.
int deal_blocks(Layout& layout, int held, int warps, int wanted, int usual_turns) {
  int shared_places = 0;
  for (int i = 0; i < 4; ++i) {
    Cut& cut = layout.cuts[i];
    if (!cut.m.rows) continue;
    const bool is_shared = i >= 2;
    const int turns = divide_up(cut.m.rows, cut.warp_rows());
    if (!quant::is_quantized(cut.m.format)) {
      cut.blocks = float_blocks(cut.m, held, 32 * warps);
    } else if (is_shared) {
      cut.blocks = divide_up(turns, layout.cuts[0].block_rows / layout.cuts[0].warp_rows());
    } else {
      auto blocks_of = [&](int warp_turns) { return divide_up(turns, warps * warp_turns); };
      cut.blocks = wanted >= blocks_of(kMostTurns) ? std::min(wanted, blocks_of(1)) : blocks_of(usual_turns);
    }
    cut.block_rows = divide_up(turns, cut.blocks) * cut.warp_rows();
    if (is_shared) {
      shared_places = std::max(shared_places, divide_up(cut.blocks, layout.blocks));
    } else {
      layout.blocks = std::max(layout.blocks, cut.blocks);
    }
  }
  return shared_places;
}

}  // namespace

bool multiply_routed(Step& step, Product p) {
  const Gpu& gpu = step.gpu;
  const bool has_room = 2 * kMostCompany * rounded_bytes(p.columns) <= gpu.dynamic_shared_bytes();
  const int held = p.companies && p.has_quantized() && has_room ? kMostCompany : 1;
  Layout layout = layout_of(gpu, p, held);
  // Large blocks share their inputs and codebook. Where there is little to share, small ones start sooner.
  int warps = layout.weights_at > layout.warp_bytes ? most_warps(held) : kFewWarps;
  auto shared_bytes = [&] { return layout.weights_at + warps * layout.warp_bytes; };
  while (warps && shared_bytes() > gpu.dynamic_shared_bytes()) --warps;
  if (!warps) return false;

  // All blocks should run at once. Routes in another's company take none, and even unrelated rows have about
  // a ninth of those.
  const int at_once = gpu.processors * (2 * most_warps(held) / warps);
  const int matrices = step.decode_rows * p.in.per_row * p.matrix_count;
  const int wanted = held > 1 ? 9 * at_once / (8 * matrices) : at_once / matrices;
  const int usual_turns = matrices >= kManyRounds * at_once ? kMostTurns : kUsualTurns;
  const int places = p.in.per_row - p.shared_route + deal_blocks(layout, held, warps, wanted, usual_turns);
  step.launch(held == 1 ? matvec_routed<1> : matvec_routed<kMostCompany>,
              dim3(layout.blocks * p.matrix_count, places, step.decode_rows), 32 * warps, shared_bytes(), p,
              layout);
  return true;
}

}  // namespace strata::gpu
