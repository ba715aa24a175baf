// The product of decode rows and dense matrices, by dot products of bytes.
//
// A block copies a few rows of weights into shared memory as the file holds them, and does so before its
// inputs are ready. A thread then takes one unit of two rows, and unpacks it once for all of the block's
// tokens. The sums are in the order that matmul.h gives.
#include "gpu/codebook.h"
#include "gpu/float_rows.h"
#include "gpu/matmul.h"

namespace strata::gpu {
namespace {

constexpr int kMostThreads = 384, kMostRows = 128, kMostTokens = 8;
constexpr int kFewestForTiles = 5;  // tokens; with fewer, unpacking outweighs what tensor cores save
constexpr int kBlocksAtOnce = 3;    // that a processor should have room for
constexpr int kMargin = 64;         // bytes around the weights, since copies and loads are aligned

struct Layout {
  int units;
  int part_size, part_bits;    // a result is the sum of 2^part_bits parts of so many units
  int row_bits;                // a block has 2^row_bits rows
  int codebook_at, inputs_at;  // in shared memory, where the weights come first
  int tokens, held;            // of the product, and the most of one block
};

// Rows whose length is an even multiple of 16 bytes would meet in the same banks.
STRATA_EVERYWHERE int pitch_of(const Matrix& m) { return m.row_bytes + (m.row_bytes % 32 ? 0 : 16); }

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

STRATA_INLINE void load_inputs(const Product& p, const Rounded& given, int first, int count,
                               InputPair* inputs) {
  if (given.data) {
    STRATA_UNROLL_BY(2) for (int at = 16 * threadIdx.x; at < count * given.row_bytes; at += 16 * blockDim.x) {
      copy_to_shared(reinterpret_cast<uint8_t*>(inputs) + at, given[first] + at);
    }
    return;
  }
  // There is one token. The loads of two turns are in flight together.
  const int eighths = pairs_of(p.columns) * (kPair / 8);
  const float* const token = p.in[first];
  STRATA_UNROLL_BY(1) for (int i = threadIdx.x; i < round_up(eighths, 32); i += 2 * blockDim.x) {
    const bool more = i + int(blockDim.x) < round_up(eighths, 32);
    const Floats x = p.input(token, 8 * i), next = more ? p.input(token, 8 * (i + blockDim.x)) : x;
    put_eighth(inputs, i, eighths, x);
    if (more) put_eighth(inputs, i + blockDim.x, eighths, next);
  }
}

// Adds a unit of two rows to each token's totals. A row has `groups`, and a token `pairs`.
template <class F, int kTokens>
STRATA_INLINE void dot_unit(const uint8_t* const (&rows)[2], unsigned unit, int groups,
                            const InputPair* inputs, int pairs, int count, float (&totals)[kTokens][2],
                            const auto&... codebook) {
  using S = ScalingOf<F>;
  constexpr unsigned kUnits = F::kWeights > kUnit ? F::kWeights / kUnit : 1;  // of a block
  const unsigned skipped = unit / kUnits * (kUnits * kUnit / F::kWeights * F::kBytes);
  const unsigned first = unit % kUnits * kUnitGroups;
  inputs += unit * (kUnit / kPair);
  // Seeing that the groups stay within a unit, the compiler loads what they share only once.
  STRATA_UNROLL_BY(1) for (unsigned g = 0; g < kUnitGroups; ++g) {
    if (F::kWeights < kUnit && int(unit * kUnitGroups + g) >= groups) break;
    const Group w[2] = {unpack_signed<F>(rows[0] + skipped, first | g % kUnitGroups, codebook...),
                        unpack_signed<F>(rows[1] + skipped, first | g % kUnitGroups, codebook...)};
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

// Rows that are a multiple of 16 bytes apart leave it to the units to spread the lanes over the banks of each
// 16 bytes. Units that are four apart do so in every format, and their inputs if they are five apart.
STRATA_INLINE int spread_unit(int unit, int units, int pitch) {
  if (pitch % 16 || (unit | 15) >= units) return unit;
  return (unit & ~15) | (unit & 3) << 2 | (((unit >> 2) + unit) & 3);
}

// Block (rows of one matrix, `held` tokens). For one token the bounds are more than a block has, so that
// three fit on a processor.
template <int kTokens>
__global__ void __launch_bounds__(kTokens == 1 ? 512 : kMostThreads,
                                  kTokens <= 4 && kLoadsInFlight > 8 ? 2 : 1)
    matvec(Product p, Rounded given, Layout layout) {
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

  const int half = 1 << (row_bits - 1), own = threadIdx.x & (half - 1);
  const int unit = spread_unit(threadIdx.x >> (row_bits - 1), layout.units, pitch);
  const bool works = unit < layout.units;
  const uint8_t* const weights = shared_memory() + 16 + Intake::skew_of(start);
  const uint8_t* const own_rows[2] = {weights + own * pitch, weights + (own + half) * pitch};
  uint8_t* const codebook = shared_memory() + layout.codebook_at;
  InputPair* const inputs = reinterpret_cast<InputPair*>(shared_memory() + layout.inputs_at);
  if (layout.codebook_at < layout.inputs_at) fill_codebook(m.format, codebook, 0);
  await_inputs(true);

  load_inputs(p, given, first, count, inputs);
  await_copies();
  intake.await();
  __syncthreads();
  float totals[kTokens][2] = {};
  quant::with_format(m.format, [&]<class F>(F) {
    if constexpr (quant::IsQuantized<F>) {
      with_codebook<F>(codebook, 0, [&](const auto&... entries) {
        if (works)
          dot_unit<F>(own_rows, unit, p.columns / 32, inputs, pairs_of(p.columns), count, totals, entries...);
      });
    }
  });

  // The units' sums take the weights' place.
  auto sum_of = [&](int t, int unit, int row) -> float& {
    return reinterpret_cast<float*>(shared_memory())[(t * layout.units + unit) * (2 * half + 1) + row];
  };
  __syncthreads();
  STRATA_UNROLL for (int n = 0; n < 2 * kTokens; ++n) {
    if (works && n / 2 < count) sum_of(n / 2, unit, own + n % 2 * half) = totals[n / 2][n % 2];
  }
  __syncthreads();
  const int parts = 1 << layout.part_bits, results = count << row_bits;
  const int first_unit = (threadIdx.x & (parts - 1)) * layout.part_size;
  const int end_unit = smaller(layout.units, first_unit + layout.part_size);
  STRATA_UNROLL_BY(1) for (int i = threadIdx.x; i < round_up(results * parts, 32); i += blockDim.x) {
    const int result = i >> layout.part_bits, t = smaller(result, results - 1) >> row_bits,
              row = result & (2 * half - 1);
    float sum = 0;
    STRATA_UNROLL_BY(1)
    for (int nth = first_unit; nth < end_unit; nth += 2)
      sum = sum + sum_of(t, nth, row) + (nth + 1 < end_unit ? sum_of(t, nth + 1, row) : 0.0f);
    sum = warp_sum(sum, parts);
    if (first_unit == 0 && result < results && row < rows) p.emit(first + t, m.first_column + top + row, sum);
  }
  warm(p.ahead);
}

struct Launch {
  Layout layout;
  int threads, shared_bytes;

  bool fits(const Gpu& gpu) const {
    return threads <= kMostThreads && shared_bytes <= gpu.dynamic_shared_bytes();
  }
};

Launch launch_of(const Gpu& gpu, const Product& p, int tokens, int held, int row_bits) {
  const int units = units_of(p.columns), part = part_size(gpu, p);
  int weight_bytes = held * units * ((1 << row_bits) + 1) * sizeof(float), codebook_bytes = 0;
  for (const Matrix& m : p.own()) {
    if (quant::is_quantized(m.format))
      weight_bytes = std::max(weight_bytes, (pitch_of(m) << row_bits) + kMargin);
    codebook_bytes = std::max(codebook_bytes, quant::grid_bytes(m.format));
  }
  const int codebook_at = round_up(weight_bytes, 16), inputs_at = codebook_at + codebook_bytes;
  const int part_bits = std::bit_width(unsigned(divide_up(units, part) - 1));
  return {{units, part, part_bits, row_bits, codebook_at, inputs_at, tokens, held},
          round_up(units << (row_bits - 1), 32),
          inputs_at + held * pairs_of(p.columns) * int(sizeof(InputPair))};
}

// Smaller blocks fill more of the GPU, and leave more of them to hide each other's waits.
Launch plan_launch(const Gpu& gpu, const Product& p, int tokens, int held) {
  if (!p.has_quantized()) return {{1, 1, 0, 1, 0, 0, tokens, held}, 256, 0};
  const int most_threads = gpu.choices.decode_threads ? gpu.choices.decode_threads : kMostThreads;
  for (int row_bits = std::countr_zero(unsigned(kMostRows));; --row_bits) {
    const Launch launch = launch_of(gpu, p, tokens, held, row_bits);
    const int blocks = (p.rows() >> row_bits) * divide_up(tokens, held);
    const bool are_few = blocks < gpu.processors && launch.threads >= 128;
    const bool are_large = blocks > kBlocksAtOnce * gpu.processors && launch.threads >= 256 &&
                           kBlocksAtOnce * launch.shared_bytes > gpu.dynamic_shared_bytes();
    if (row_bits == 1 || (launch.fits(gpu) && launch.threads <= most_threads && !are_few && !are_large))
      return launch;
  }
}

// Returns false if the rows are too long for shared memory.
bool multiply_dense(Step& step, Product p, int tokens) {
  const Gpu& gpu = step.gpu;
  if (!plan_launch(gpu, p, 1, 1).fits(gpu)) return false;
  if (tokens >= kFewestForTiles && fits_few_bytes(gpu, p)) {
    multiply_few_bytes(step, p, round_to_bytes(step, p, 0, tokens));
    return true;
  }
  int held = std::min(tokens, kMostTokens);
  const size_t token_bytes = pairs_of(p.columns) * sizeof(InputPair);
  while (held > 1 &&
         (held * token_bytes > gpu.shared_bytes / 2 || !plan_launch(gpu, p, tokens, held).fits(gpu)))
    held = divide_up(held, 2);
  const auto [layout, threads, shared_bytes] = plan_launch(gpu, p, tokens, held);
  const int blocks = p.deal_blocks_by([&, bits = layout.row_bits, count = threads](const Matrix& m) {
    return quant::is_quantized(m.format) ? divide_up(m.rows, 1 << bits) : float_blocks(m, held, count);
  });
  // Each block rounds a single token itself, in less time than another launch takes.
  const Rounded given = tokens > 1 && p.has_quantized() ? round_to_bytes(step, p, 0, tokens) : Rounded{};
  step.launch(held == 1   ? matvec<1>
              : held <= 4 ? matvec<4>
                          : matvec<kMostTokens>,
              dim3(blocks, divide_up(tokens, held)), threads, shared_bytes, p, given, layout);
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
