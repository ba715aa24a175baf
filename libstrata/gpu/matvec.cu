// The product of a few decode rows and dense matrices, in bytes.
//
// A block copies a few rows of weights into shared memory as the file holds them, and does so before its
// inputs are ready. A thread then takes one unit of two rows, and unpacks it once for all of the block's
// tokens. It multiplies by dot products, or on tensor cores (small_batch.h). The sums are in the order that
// matmul.h gives.
#include "gpu/codebook.h"
#include "gpu/dense_layout.h"
#include "gpu/float_rows.h"
#include "gpu/matmul.h"
#include "gpu/small_batch.h"

namespace strata::gpu {
namespace {

// The block's warps share the copies out.
STRATA_INLINE void request_rows(const Intake& intake, uint8_t* to, const Matrix& m, const uint8_t* from,
                                int rows) {
  const int warp = threadIdx.x / 32, warps = blockDim.x / 32, skew = Intake::skew_of(from);
  const int bytes = skew + rows * m.row_bytes;
  const bool is_padded = pitch_of(m) != int(m.row_bytes);
  constexpr int kStretch = 4 << 10;
  const int each = is_padded ? m.row_bytes : kStretch, pitch = is_padded ? pitch_of(m) : kStretch;
  STRATA_UNROLL_BY(1) for (int i = warp; i * each < bytes; i += warps) {
    intake.request(to + i * pitch, from - skew + i * each, smaller(each, bytes - i * each));
  }
}

STRATA_INLINE void copy_inputs(uint8_t* to, const uint8_t* from, int bytes) {
  STRATA_UNROLL_BY(2) for (int at = 16 * threadIdx.x; at < bytes; at += 16 * blockDim.x) {
    copy_to_shared(to + at, from + at);
  }
}

// The loads of two turns are in flight together.
STRATA_INLINE void round_token(const Product& p, InputPair* inputs) {
  const int eighths = pairs_of(p.columns) * (kPair / 8);
  const float* const token = p.in[0];
  STRATA_UNROLL_BY(1) for (int i = threadIdx.x; i < round_up(eighths, 32); i += 2 * blockDim.x) {
    const bool more = i + int(blockDim.x) < round_up(eighths, 32);
    const Floats x = p.input(token, 8 * i), next = more ? p.input(token, 8 * (i + blockDim.x)) : x;
    put_eighth(inputs, i, eighths, x);
    if (more) put_eighth(inputs, i + blockDim.x, eighths, next);
  }
}

// A thread's unit of two rows. Each has `groups` in all.
template <class F>
struct OwnUnit {
  STRATA_INLINE bool has(unsigned g) const {
    return F::kWeights >= kUnit || int(index * kUnitGroups + g) < groups;
  }

  // Seeing that the groups stay within a unit, the compiler loads what they share only once.
  STRATA_INLINE Group unpack(int row, unsigned g, const auto&... codebook) const {
    constexpr unsigned kUnits = F::kWeights > kUnit ? F::kWeights / kUnit : 1;  // of a block
    const unsigned skipped = index / kUnits * (kUnits * kUnit / F::kWeights * F::kBytes);
    return unpack_signed<F>(rows[row] + skipped, index % kUnits * kUnitGroups | g % kUnitGroups, codebook...);
  }

  const uint8_t* rows[2];
  unsigned index;
  int groups;
};

// Adds the unit to each token's totals. A token has `pairs`.
template <class F, int kTokens>
STRATA_INLINE void dot_unit(const OwnUnit<F>& unit, const InputPair* inputs, int pairs, int count,
                            float (&totals)[kTokens][2], const auto&... codebook) {
  using S = ScalingOf<F>;
  inputs += unit.index * (kUnit / kPair);
  STRATA_UNROLL_BY(1) for (unsigned g = 0; g < kUnitGroups && unit.has(g); ++g) {
    const Group w[2] = {unit.unpack(0, g, codebook...), unit.unpack(1, g, codebook...)};
    const InputPair* pair = inputs + g / 2;
    STRATA_UNROLL for (int t = 0; t < kTokens; ++t, pair += pairs) {
      if (t && t >= count) break;
      uint64_t words[4];
      STRATA_UNROLL for (int c = 0; c < 4; ++c) words[c] =
          reinterpret_cast<const uint64_t*>(pair->codes + c)[g % 2];
      const Bytes codes = Bytes::of([&](int n) { return uint32_t(words[n % 4] >> n / 4 * 32); });
      STRATA_UNROLL for (int r = 0; r < 2; ++r) totals[t][r] =
          add_group<S>(totals[t][r], dot_group<S>(w[r].codes, codes), w[r].scale, w[r].minimum,
                       pair->scales[g % 2], pair->sums[g % 2]);
    }
  }
}

// The same on tensor cores, which need every lane. Inputs past a row's end are zeros, so any group serves
// there.
template <class F, int kTokens>
STRATA_INLINE void multiply_unit(const OwnUnit<F>& unit, const BatchUnit<kTokens>* inputs,
                                 float (&totals)[kTokens][2], const auto&... codebook) {
  BatchOperands<kTokens> x(inputs[unit.index]);
  STRATA_UNROLL_BY(1) for (unsigned g = 0; g < kUnitGroups; ++g) {
    x.load_next();
    const unsigned real = unit.has(g) ? g : 0;
    const Group w[2] = {unit.unpack(0, real, codebook...), unit.unpack(1, real, codebook...)};
    x.template multiply<ScalingOf<F>>(w, totals);
  }
}

// Rows that are a multiple of 16 bytes apart leave it to the units to spread the lanes over the banks of each
// 16 bytes. Units that are four apart do so in every format, and their inputs if they are five apart.
STRATA_INLINE int spread_unit(int unit, int units, int pitch) {
  if (pitch % 16 || (unit | 15) >= units) return unit;
  return (unit & ~15) | (unit & 3) << 2 | (((unit >> 2) + unit) & 3);
}

// Adds up each row's units, which lie `pitch` apart, and calls emit(token, row, sum). A thread takes one part
// of a row for all tokens.
template <int kTokens>
STRATA_INLINE void add_units(const DenseLayout& layout, const Packed<kTokens>* sums, int pitch, int rows,
                             int count, auto emit) {
  using Sums = Packed<kTokens>;
  const int parts = 1 << layout.part_bits, part = threadIdx.x & (parts - 1);
  const int first = part * layout.part_size, end = smaller(layout.units, first + layout.part_size);
  STRATA_UNROLL_BY(1) for (int i = threadIdx.x; i < round_up(rows * parts, 32); i += blockDim.x) {
    const int row = i >> layout.part_bits;
    const Sums* from = sums + first * pitch + smaller(row, rows - 1);
    Sums total = {};
    STRATA_UNROLL_BY(1) for (int unit = first; unit < end; unit += 2, from += 2 * pitch) {
      const Sums even = *from, odd = unit + 1 < end ? from[pitch] : Sums{};
      STRATA_UNROLL for (int t = 0; t < kTokens; ++t) total.at[t] = total.at[t] + even.at[t] + odd.at[t];
    }
    STRATA_UNROLL for (int mask = kMostParts / 2; mask; mask /= 2) {
      if (mask >= parts) continue;
      STRATA_UNROLL for (float& sum : total.at) sum += shuffle_xor(sum, mask);
    }
    if (row >= rows) continue;
    STRATA_UNROLL_BY(1) for (int t = part; t < count; t += parts) {
      float sum = total.at[0];  // indexing would go through memory
      STRATA_UNROLL for (int n = 1; n < kTokens; ++n) sum = t == n ? total.at[n] : sum;
      emit(t, row, sum);
    }
  }
}

// Block (rows of one matrix, `held` tokens). For one token the bounds are more than a block has, so that
// three fit on a processor.
template <int kTokens, bool kIsBatch = false>
__global__ void __launch_bounds__(kTokens == 1 ? 512 : kMostDenseThreads,
                                  kTokens <= 4 && kLoadsInFlight > 8 ? 2 : 1)
    matvec(Product p, Rounded given, DenseLayout layout) {
  const Matrix m = p.matrix_of(blockIdx.x);
  const int block = blockIdx.x - m.first_block, first = blockIdx.y * layout.held;
  const int count = kTokens == 1 ? 1 : smaller(layout.held, layout.tokens - first);
  if (!quant::is_quantized(m.format))
    return multiply_float_rows(p, m, m.data, block, count, [&](int i) { return first + i; });

  const int row_bits = layout.row_bits, pitch = pitch_of(m);
  const int top = block << row_bits, rows = smaller(1 << row_bits, m.rows - top);
  const uint8_t* const start = m.data + size_t(top) * m.row_bytes;
  Intake intake;
  request_rows(intake, shared_memory() + 16, m, start, rows);

  const unsigned thread = kIsBatch ? batch_thread(row_bits - 1) : threadIdx.x;
  const int half = 1 << (row_bits - 1), own = thread & (half - 1);
  const int unit = spread_unit(thread >> (row_bits - 1), layout.units, pitch);
  const bool works = unit < layout.units;
  const uint8_t* const upper = shared_memory() + 16 + Intake::skew_of(start) + own * pitch;
  uint8_t* const codebook = shared_memory() + layout.codebook_at;
  uint8_t* const inputs = shared_memory() + layout.inputs_at;
  if (layout.codebook_at < layout.inputs_at) fill_codebook(m.format, codebook, 0);
  await_inputs(true);

  if (kTokens > 1 || given.data) {
    copy_inputs(inputs, given[first], (kIsBatch ? 1 : count) * given.row_bytes);
  } else {
    round_token(p, reinterpret_cast<InputPair*>(inputs));
  }
  await_copies();
  intake.await();
  __syncthreads();
  float totals[kTokens][2] = {};
  quant::with_format(m.format, [&]<class F>(F) {
    if constexpr (quant::IsQuantized<F>) {
      const unsigned index = kIsBatch && !works ? 0 : unit;
      const OwnUnit<F> weights{{upper, upper + half * pitch}, index, p.columns / 32};
      with_codebook<F>(codebook, 0, [&](const auto&... entries) {
        if constexpr (kIsBatch) {
          multiply_unit(weights, reinterpret_cast<const BatchUnit<kTokens>*>(inputs), totals, entries...);
        } else if (works) {
          dot_unit(weights, reinterpret_cast<const InputPair*>(inputs), pairs_of(p.columns), count, totals,
                   entries...);
        }
      });
    }
  });

  // The units' sums take the weights' place.
  auto* const sums = reinterpret_cast<Packed<kTokens>*>(shared_memory());
  const int sums_pitch = 2 * half + 1;
  __syncthreads();
  STRATA_UNROLL for (int r = 0; r < 2; ++r) {
    Packed<kTokens> of_row;
    STRATA_UNROLL for (int t = 0; t < kTokens; ++t) of_row.at[t] = totals[t][r];
    if (works) sums[unit * sums_pitch + r * half + own] = of_row;
  }
  __syncthreads();
  add_units(layout, sums, sums_pitch, rows, count,
            [&](int t, int row, float sum) { p.emit(first + t, m.first_column + top + row, sum); });
  warm(p.ahead);
}

auto* kernel_of(const DenseLaunch& plan) {
#if defined(STRATA_BYTE_TILES)
  if (plan.is_batch) return plan.room == 2 ? matvec<2, true> : matvec<kMostInBatch, true>;
#endif
  return plan.room == 1 ? matvec<1> : plan.room == 4 ? matvec<4> : matvec<kMostDenseTokens>;
}

// Returns false if the rows are too long for shared memory.
bool multiply_dense(Step& step, Product p, int tokens) {
  const std::optional<DenseLaunch> plan = plan_dense(step.gpu, p, tokens);
  if (!plan) return false;
  if (tokens > kMostInBatch && fits_few_bytes(step.gpu, p)) {
    multiply_few_bytes(step, p, round_to_bytes(step, p, 0, tokens));
    return true;
  }
  const DenseLayout& layout = plan->layout;
  const int blocks = p.deal_blocks_by([&](const Matrix& m) {
    return quant::is_quantized(m.format) ? divide_up(m.rows, 1 << layout.row_bits)
                                         : float_blocks(m, layout.held, plan->threads);
  });
  // Each block rounds a single token itself, in less time than another launch takes.
  Rounded given;
  if (tokens > 1 && p.has_quantized())
    given = plan->is_batch ? round_to_batch(step, p, tokens) : round_to_bytes(step, p, 0, tokens);
  step.launch(kernel_of(*plan), dim3(blocks, divide_up(tokens, layout.held)), plan->threads,
              plan->shared_bytes, p, given, layout);
  return true;
}

}  // namespace

void multiply_decode(Step& step, Product p) {
  const int tokens = step.decode_rows * p.in.per_row;
  if (tokens == 0) return;
  const bool done =
      !step.gpu.choices.plain_decode &&
      (p.routes ? multiply_routed(step, p) : multiply_in_tiles(step, p) || multiply_dense(step, p, tokens));
  if (!done) multiply_plainly(step, p, 0, tokens);
}

}  // namespace strata::gpu
