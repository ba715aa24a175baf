// The product for decode rows, by dot products of bytes.
//
// A block copies a few rows of weights into shared memory as the file holds them, and does so before its
// inputs are ready. A thread then takes one slice of two rows, and unpacks it once for all of the block's
// tokens.
#include "gpu/float_rows.h"
#include "gpu/matmul.h"

namespace strata::gpu {
namespace {

constexpr int kMostThreads = 512, kUsualThreads = 384, kMostRows = 128, kMostTokens = 8;
constexpr int kFewestForTiles = 5;     // tokens; with fewer, unpacking outweighs what tensor cores save
constexpr int kMargin = 64;            // bytes around the weights, since copies and loads are aligned
constexpr int kStaticBytes = 1 << 10;  // of shared memory, that the runtime and the kernel take besides

struct Layout {
  // A row's slices are its units, which gives the bits of matvec_bytes.cu. No expert needs those, so its
  // slices are a power of two, and each has every slices-th group. Their loads meet in fewer banks.
  int slices;
  int part_size, part_bits;  // a result is the sum of 2^part_bits parts of so many slices
  int row_bits;              // a block has 2^row_bits rows
  // A shared expert's rows may be much longer than the routed ones'. Then 2^spread blocks take the place of
  // one, so that all blocks can be small.
  int spread;
  int weight_bytes;
  int tokens, held;  // of the product, and the most of one block
};

// Rows whose length is an even multiple of 16 bytes would meet in the same banks.
STRATA_EVERYWHERE int pitch_of(const Matrix& m) { return m.row_bytes + (m.row_bytes % 32 ? 0 : 16); }

// Neighbouring tokens, or a route's company.
struct OwnTokens {
  STRATA_INLINE int operator[](int i) const {
    if (!routed) return company.routes[0] + i;
    return i == 0   ? company.routes[0]
           : i == 1 ? company.routes[1]
           : i == 2 ? company.routes[2]
                    : company.routes[3];
  }

  Company company;
  int count;
  bool routed;
};
static_assert(kMostCompany == 4);

STRATA_INLINE void load_inputs(const Product& p, const Rounded& given, const OwnTokens& tokens,
                               InputPair* inputs) {
  const int pairs = pairs_of(p.columns), eighths = pairs * (kPair / 8);
  STRATA_UNROLL_BY(1) for (int t = 0; t < tokens.count; ++t, inputs += pairs) {
    if (given.data) {
      const uint8_t* const from = given[p.routes ? tokens[t] / given.repeats : tokens[t]];
      STRATA_UNROLL_BY(1)
      for (int at = 16 * threadIdx.x; at < given.row_bytes; at += 16 * blockDim.x)
        copy_to_shared(reinterpret_cast<uint8_t*>(inputs) + at, from + at);
      continue;
    }
    // The loads of two turns are in flight together.
    const float* const token = p.in[tokens[t]];
    STRATA_UNROLL_BY(1) for (int i = threadIdx.x; i < round_up(eighths, 32); i += 2 * blockDim.x) {
      const bool more = i + int(blockDim.x) < round_up(eighths, 32);
      const Floats x = p.input(token, 8 * i), next = more ? p.input(token, 8 * (i + blockDim.x)) : x;
      put_eighth(inputs, i, eighths, x);
      if (more) put_eighth(inputs, i + blockDim.x, eighths, next);
    }
  }
}

// Entries at random places come sooner from shared memory than through the cache. They lie just below
// `inputs`.
STRATA_INLINE void load_grid(uint32_t format, InputPair* inputs) {
  const Quad* grid = nullptr;
  int bytes = 0;
  quant::with_format(format, [&]<class F>(F) {
    if constexpr (quant::HasGrid<F>) {
      grid = reinterpret_cast<const Quad*>(F::own_grid());
      bytes = sizeof(typename F::Grid);
    }
  });
  const int quads = bytes / sizeof(Quad);
  STRATA_UNROLL_BY(1)
  for (int i = threadIdx.x; i < quads; i += blockDim.x)
    copy_to_shared(reinterpret_cast<Quad*>(inputs) - quads + i, grid + i);
}

template <class F>
STRATA_INLINE Group unpack_own(Address row, unsigned group, const InputPair* inputs) {
  if constexpr (quant::HasGrid<F>) {
    return unpack_signed<F>(row, group, reinterpret_cast<typename F::Grid*>(inputs)[-1]);
  } else {
    return unpack_signed<F>(row, group);
  }
}

// Adds a group of two rows, which is the `nth` of `pair` for the first token.
template <class F, int kTokens>
STRATA_INLINE void dot_group(const Group (&w)[2], const InputPair* pair, unsigned nth, int pairs, int count,
                             float (&totals)[kTokens][2]) {
  using S = ScalingOf<F>;
  STRATA_UNROLL for (int t = 0; t < kTokens; ++t, pair += pairs) {
    if (t && t >= count) break;
    uint64_t words[4];
    STRATA_UNROLL for (int c = 0; c < 4; ++c) words[c] =
        reinterpret_cast<const uint64_t*>(pair->codes + c)[nth];
    STRATA_UNROLL for (int r = 0; r < 2; ++r) {
      Dots dots{{kBiasBits, kBiasBits}, kBiasBits};
      STRATA_UNROLL for (int n = 0; n < 8; ++n) {
        const uint32_t codes = uint32_t(words[n % 4] >> n / 4 * 32);
        int& dot = dots.of[S::kHalves ? n / 4 : 0];
        dot = dot4(w[r].codes.word[n], codes, dot);
        if (S::kHalves && S::kMinimum && n < 4) dots.first = dot4(kEachByte, codes, dots.first);
      }
      totals[t][r] =
          add_group<S>(totals[t][r], dots, w[r].scale, w[r].minimum, pair->scales[nth], pair->sums[nth]);
    }
  }
}

template <class F, int kTokens>
STRATA_INLINE void dot_slice(const uint8_t* const (&rows)[2], int begin, int end, int step,
                             const InputPair* inputs, int pairs, int count, float (&totals)[kTokens][2]) {
  // Experts in these formats are bound by instructions. A step of two blocks meets the same group at the same
  // alignment each time, so the work on addresses leaves the loop.
  if constexpr (quant::HasGrid<F>) {
    constexpr unsigned kGroups = F::kWeights / 32, kStep = 2 * kGroups;
    if (step == kStep) {
      const unsigned first = begin, skipped = first / kGroups * F::kBytes;
      STRATA_UNROLL_BY(1) for (unsigned i = 0; int(first + i * kStep) < end; ++i) {
        auto unpack_row = [&](int r) {
          return unpack_own<F>({rows[r] + skipped, int(2 * i * F::kBytes)}, first % kGroups, inputs);
        };
        const Group w[2] = {unpack_row(0), unpack_row(1)};
        dot_group<F>(w, inputs + first / 2 + i * kGroups, first % 2, pairs, count, totals);
      }
      return;
    }
  }
  STRATA_UNROLL_BY(1) for (unsigned g = begin; int(g) < end; g += step) {
    const Group w[2] = {unpack_own<F>(rows[0], g, inputs), unpack_own<F>(rows[1], g, inputs)};
    dot_group<F>(w, inputs + g / 2, g % 2, pairs, count, totals);
  }
}

// Block (rows of one matrix, `held` tokens), or (rows, route, token).
template <int kTokens>
__global__ void __launch_bounds__(kMostThreads, kTokens <= kMostCompany && kLoadsInFlight > 8 ? 2 : 1)
    matvec(Product p, Rounded given, Layout layout) {
  const int piece =
      p.shared_route ? int(blockIdx.y) - (p.in.per_row - 1) : -1;  // of the shared expert's rows
  const Matrix m = p.matrix_of(blockIdx.x, piece >= 0);
  const int first =
      p.routes ? blockIdx.z * p.in.per_row + smaller(blockIdx.y, p.in.per_row - 1) : blockIdx.y * layout.held;
  OwnTokens tokens{{first}, smaller(layout.held, layout.tokens - first), kTokens > 1 && p.routes};
  const uint8_t* matrix = m.data;
  bool linked = false;
  if (p.routes && (piece < 0 || kTokens > 1)) {
    if (!p.routes_settled) await_inputs(true);
    const volatile Route& route = p.routes[first];
    matrix = route.matrices[m.slot];
    linked = route.linked;
    if (kTokens > 1) {
      const volatile Company& company = p.companies[first];
      tokens.count = 0;
      STRATA_UNROLL for (int i = 0; i < kMostCompany; ++i) tokens.count +=
          (tokens.company.routes[i] = company.routes[i]) >= 0;
    }
    if (!matrix || !tokens.count) return await_inputs(true);
  }
  if (kTokens == 1) tokens.count = 1;
  if (!quant::is_quantized(m.format))
    return multiply_float_rows(p, m, matrix, blockIdx.x, tokens.count, [&](int i) { return tokens[i]; });

  const int row_bits = layout.row_bits - (piece < 0 ? 0 : layout.spread), pitch = pitch_of(m);
  const int top = ((blockIdx.x - m.first_block) << layout.row_bits) + (piece < 0 ? 0 : piece << row_bits);
  const int rows = smaller(1 << row_bits, m.rows - top);
  if (rows <= 0) return await_inputs(true);
  const uint8_t* const start = matrix + size_t(top) * m.row_bytes;
  const Intake intake(linked);
  if (intake.takes_part()) intake.request(shared_memory() + 16, pitch, start, m.row_bytes, rows);

  const int half = 1 << (row_bits - 1);
  const int own = p.routes ? threadIdx.x >> __popc(layout.slices - 1) : threadIdx.x & (half - 1);
  const int slice = p.routes ? threadIdx.x & (layout.slices - 1) : threadIdx.x >> (row_bits - 1);
  const bool works = own < half && slice < layout.slices;
  const uint8_t* const weights = shared_memory() + 16 + Intake::skew_of(start);
  const uint8_t* const own_rows[2] = {weights + smaller(own, rows - 1) * pitch,
                                      weights + smaller(own + half, rows - 1) * pitch};
  const int begin = p.routes ? slice : slice * kUnitGroups, step = p.routes ? layout.slices : 1;
  const int end = p.routes ? p.columns / 32 : smaller(p.columns / 32, begin + kUnitGroups);
  InputPair* const inputs = reinterpret_cast<InputPair*>(shared_memory() + layout.weight_bytes);
  load_grid(m.format, inputs);
  await_inputs(true);

  load_inputs(p, given, tokens, inputs);
  await_copies();
  __syncthreads();
  intake.await();
  float totals[kTokens][2] = {};
  quant::with_format(m.format, [&]<class F>(F) {
    if constexpr (quant::IsQuantized<F>) {
      if (works) dot_slice<F>(own_rows, begin, end, step, inputs, pairs_of(p.columns), tokens.count, totals);
    }
  });

  // The slices' sums take the weights' place.
  auto sum_of = [&](int t, int slice, int row) -> float& {
    return reinterpret_cast<float*>(shared_memory())[(t * layout.slices + slice) * (2 * half + 1) + row];
  };
  __syncthreads();
  STRATA_UNROLL for (int n = 0; n < 2 * kTokens; ++n) {
    if (works && n / 2 < tokens.count) sum_of(n / 2, slice, own + n % 2 * half) = totals[n / 2][n % 2];
  }
  __syncthreads();
  const int parts = 1 << layout.part_bits, results = tokens.count << row_bits;
  const int first_slice = (threadIdx.x & (parts - 1)) * layout.part_size;
  const int end_slice = smaller(layout.slices, first_slice + layout.part_size);
  STRATA_UNROLL_BY(1) for (int i = threadIdx.x; i < round_up(results * parts, 32); i += blockDim.x) {
    const int result = i >> layout.part_bits, t = smaller(result, results - 1) >> row_bits,
              row = result & (2 * half - 1);
    float sum = 0;
    STRATA_UNROLL_BY(1)
    for (int nth = first_slice; nth < end_slice; nth += 2)
      sum = sum + sum_of(t, nth, row) + (nth + 1 < end_slice ? sum_of(t, nth + 1, row) : 0.0f);
    sum = warp_sum(sum, parts);
    if (first_slice == 0 && result < results && row < rows)
      p.emit(tokens[t], m.first_column + top + row, sum);
  }
  warm(p.ahead);
}

struct Launch {
  Layout layout;
  int threads;
  size_t shared_bytes;

  bool fits(const Gpu& gpu) const {
    return threads <= kMostThreads && shared_bytes + kStaticBytes <= gpu.shared_bytes;
  }
};

Launch launch_of(const Product& p, int tokens, int held, int row_bits) {
  auto bytes_of = [](std::span<const Matrix> matrices, int bits) {
    int bytes = 0;
    for (const Matrix& m : matrices) {
      if (quant::is_quantized(m.format))
        bytes = std::max(bytes, round_up((pitch_of(m) << bits) + kMargin, 16) + quant::grid_bytes(m.format));
    }
    return bytes;
  };
  const std::span shared(p.matrices + 2, p.shared_route ? p.matrix_count : 0);
  constexpr int kMostGroups = 6;  // of an expert's slice
  const int slices =
      p.routes ? std::bit_ceil(unsigned(divide_up(p.columns, 32 * kMostGroups))) : units_of(p.columns);
  const int part = p.routes && slices <= 4 ? slices : part_size(slices);
  const int spread = row_bits > 1 && bytes_of(shared, row_bits) > bytes_of(p.own(), row_bits) * 5 / 4;
  const int sum_bytes = round_up(held * slices * ((1 << row_bits) + 1) * sizeof(float), 16);
  const int weight_bytes =
      std::max({bytes_of(p.own(), row_bits), bytes_of(shared, row_bits - spread), sum_bytes});
  const int part_bits = std::bit_width(unsigned(divide_up(slices, part) - 1));
  return {{slices, part, part_bits, row_bits, spread, weight_bytes, tokens, held},
          round_up(slices << (row_bits - 1), 32),
          weight_bytes + held * pairs_of(p.columns) * sizeof(InputPair)};
}

// Smaller blocks fill more of the GPU, and leave more of them to hide each other's waits.
Launch plan_launch(const Gpu& gpu, const Product& p, int tokens, int held) {
  if (!p.has_quantized()) return {{1, 1, 0, 1, 0, 0, tokens, held}, 256, 0};
  const int visits = p.routes ? tokens : divide_up(tokens, held);
  const int most_threads = gpu.choices.decode_threads ? gpu.choices.decode_threads : kUsualThreads;
  for (int row_bits = std::countr_zero(unsigned(kMostRows));; --row_bits) {
    const Launch launch = launch_of(p, tokens, held, row_bits);
    const bool few = (p.rows() >> row_bits) * visits < gpu.processors;
    const bool large = launch.shared_bytes + kStaticBytes > gpu.shared_bytes / 2;
    if (row_bits == 1 ||
        (launch.fits(gpu) && launch.threads <= most_threads && (launch.threads < 128 || !(few || large))))
      return launch;
  }
}

}  // namespace

void multiply_decode(Step& step, Product p) {
  const Gpu& gpu = step.gpu;
  const int tokens = step.decode_rows * p.in.per_row;
  if (tokens == 0 || (!gpu.choices.plain_decode && multiply_in_tiles(step, p))) return;
  if (gpu.choices.plain_decode || !plan_launch(gpu, p, 1, 1).fits(gpu))
    return multiply_plainly(step, p, 0, tokens);
  if (!p.routes && tokens >= kFewestForTiles && fits_few_bytes(gpu, p))
    return multiply_few_bytes(step, p, round_to_bytes(step, p, 0, tokens));

  int held = !p.routes ? std::min(tokens, kMostTokens) : p.companies && p.has_quantized() ? kMostCompany : 1;
  const size_t token_bytes = pairs_of(p.columns) * sizeof(InputPair);
  while (held > 1 &&
         (held * token_bytes > gpu.shared_bytes / 2 || !plan_launch(gpu, p, tokens, held).fits(gpu)))
    held = p.routes ? 1 : divide_up(held, 2);
  const auto [layout, threads, shared_bytes] = plan_launch(gpu, p, tokens, held);
  const int blocks = p.deal_blocks_by([&, bits = layout.row_bits, count = threads](const Matrix& m) {
    return quant::is_quantized(m.format) ? divide_up(m.rows, 1 << bits) : float_blocks(m, held, count);
  });
  const dim3 grid = p.routes ? dim3(blocks, p.in.per_row + layout.spread, step.decode_rows)
                             : dim3(blocks, divide_up(tokens, held));
  // Each block rounds a single token itself, in less time than another launch takes.
  const bool rounds = !p.routes && tokens > 1 && p.has_quantized();
  const Rounded given = rounds ? round_to_bytes(step, p, 0, tokens) : p.rounded_rows;
  step.launch(held == 1              ? matvec<1>
              : held <= kMostCompany ? matvec<kMostCompany>
                                     : matvec<kMostTokens>,
              grid, threads, shared_bytes, p, given, layout);
}

}  // namespace strata::gpu
