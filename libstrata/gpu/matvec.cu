// The product for decode rows, which is bound by memory and by latency.
//
// A block copies a few rows of weights into shared memory in aligned pieces, whatever their format, and does
// so before its inputs are ready. Then `lanes` threads share each two rows, and each takes every lanes-th
// group. The order of a row's sum depends on `lanes` alone, and that on the matrix and the GPU.
#include "gpu/product.h"
#include "gpu/vendor/intake.h"

namespace strata::gpu {
namespace {

constexpr int kMostThreads = 256, kFewestThreads = 128, kRows = 2;
constexpr int kMostTokens = 8;        // that share one unpacking of the weights
constexpr int kBatch = 4;             // tokens that are computed, or skipped, together
constexpr int kSpareBytes = 5 << 10;  // of shared memory, for the partial sums
constexpr int kMargin = 48;           // bytes around a stretch of weights, since copies and loads are aligned

// What blocks read in place of `Product::in`.
struct Inputs {
  uint8_t* quantized;  // null if each block quantizes its one token itself
  Tokens floats;       // aligned, and padded with zeros to a multiple of eight
  int count, each;     // of all tokens, and of one block's
  int held;            // by a block at a time
  bool by_row;         // a row's routes share one of `quantized`
};

struct Layout {
  int weight_bytes;  // of a block
  // A shared expert's rows may be much longer than the routed ones'. Then 2^spread blocks take the place of
  // one, so that all blocks can be small.
  int spread;
  int partials_at;  // after the inputs, each warp's sum for each token and row
};

__global__ void prepare_inputs(Product p, uint8_t* quantized, Tokens floats) {
  await_inputs();
  const int eighth = blockIdx.y * blockDim.x + threadIdx.x, groups = p.columns / 32;
  const Floats x = p.input(p.in[blockIdx.x], 8 * eighth);
  if (quantized) Input{quantized + size_t(blockIdx.x) * Input::bytes(groups), groups}.put(eighth, x);
  if (floats.data && 8 * eighth < p.columns) reinterpret_cast<Floats*>(floats[blockIdx.x])[eighth] = x;
}

template <int kTokens>
using Totals = float[kTokens][kRows];
using RowPair = const uint8_t* [kRows];

template <class F, int kTokens>
STRATA_INLINE void dot_groups(const RowPair& rows, int lane, int lanes, Input first, int count,
                              Totals<kTokens>& totals) {
  constexpr int kSpans = 32 / F::kSpan, kWords = 8 / kSpans;
  STRATA_UNROLL_BY(1) for (int g = lane; g < first.groups; g += lanes) {
    const Group w[kRows] = {unpack<F>(rows[0], g), unpack<F>(rows[1], g)};
    STRATA_UNROLL for (int t = 0; t < kTokens; ++t) {
      if (t == kBatch && count <= kBatch) break;
      const Input input{first.memory + t * Input::bytes(first.groups), first.groups};
      const Quad x[2] = {input.codes(0)[g], input.codes(1)[g]};
      STRATA_UNROLL for (int r = 0; r < kRows; ++r) {
        float sum = 0;
        STRATA_UNROLL for (int h = 0; h < kSpans; ++h) {
          int dot = 0x4b400000;  // the bits of 1.5 * 2^23: the sum is then a float without a conversion
          STRATA_UNROLL for (int i = h * kWords; i < (h + 1) * kWords; ++i) dot =
              dot4(w[r].codes.word[i], x[i / 4].word[i % 4], dot);
          sum = fmaf(bits_as<float>(dot) - 0x1.8p23f, w[r].scale[h], sum);
        }
        totals[t][r] = fmaf(sum, input.scales()[g], totals[t][r]);
        if constexpr (F::kHasMinimum || F::kZero) {
          STRATA_UNROLL for (int h = 0; h < 2; ++h) totals[t][r] =
              fmaf(-w[r].minimum[h], input.sums(h)[g], totals[t][r]);
        }
      }
    }
  }
}

template <class F, int kTokens>
STRATA_INLINE void dot_floats(const RowPair& rows, int lane, int lanes, int columns,
                              const float* (&tokens)[kTokens], float (*totals)[kRows]) {
  constexpr int kAhead = kTokens == 1 ? 3 : 1;  // loads that are in flight together
  for (int first = 8 * lane; first < columns; first += 8 * lanes * kAhead) {
    Quad x[kAhead][kTokens][2];
    STRATA_UNROLL for (int n = 0; n < kAhead * kTokens * 2; ++n) {
      const int column = first + n / 2 / kTokens * 8 * lanes;
      x[n / 2 / kTokens][n / 2 % kTokens][n % 2] =
          reinterpret_cast<const Quad*>(tokens[n / 2 % kTokens] + (column < columns ? column : 0))[n % 2];
    }
    STRATA_UNROLL for (int n = 0; n < kAhead * kRows; ++n) {
      const int column = first + n / kRows * 8 * lanes, r = n % kRows;
      if (column >= columns) break;
      Floats w = F::eight(rows[r] + column * F::kBytes);
      if (column + 8 > columns)
        w = Floats::of([&](int i) { return column + i < columns ? w.lane[i] : 0.0f; });
      STRATA_UNROLL for (int i = 0; i < 8 * kTokens; ++i) {
        totals[i / 8][r] =
            fmaf(w.lane[i % 8], bits_as<float>(x[n / kRows][i / 8][i / 4 % 2].word[i % 4]), totals[i / 8][r]);
      }
    }
  }
}

// Block x takes rows of one matrix. Block y takes `each` tokens, `held` at a time, or one route of row z.
template <int kTokens>
__global__ void __launch_bounds__(kMostThreads, kTokens == 1 ? 4 : 2)
    matvec(Product p, Inputs inputs, Layout layout) {
  const bool routed = kTokens == 1 && p.routes;
  const int piece = routed && p.shared_route ? int(blockIdx.y) - (p.in.per_row - 1) : -1;
  const int begin =
      routed ? blockIdx.z * p.in.per_row + smaller(blockIdx.y, p.in.per_row - 1) : blockIdx.y * inputs.each;
  const int end = kTokens == 1 ? begin + 1 : smaller(inputs.count, begin + inputs.each);
  const Matrix m = p.matrix_of(blockIdx.x, piece >= 0);
  const int lane_bits = __popc(m.lanes - 1), pairs = blockDim.x >> lane_bits;
  const int pair = threadIdx.x >> lane_bits, lane = threadIdx.x & (m.lanes - 1);
  const int most_rows = pairs * kRows >> (piece < 0 ? 0 : layout.spread);
  const int top = (blockIdx.x - m.first_block) * pairs * kRows + (piece < 0 ? 0 : piece * most_rows);
  if (top >= m.rows) return await_inputs(true);
  const uint8_t* weights = m.data;
  bool linked = false;
  if (routed && piece < 0) {
    if (!p.routes_settled) await_inputs(true);
    const volatile Route& route = p.routes[begin];
    weights = route.matrices[m.slot];
    linked = route.linked;
    if (!weights) return await_inputs(true);
  }

  // The block's rows are one stretch of the matrix, or one for each stream.
  const int streams = p.streams.width ? p.stream_count(m) : 1, stream_bits = __popc(streams - 1);
  const int block_rows = smaller(most_rows, m.rows - top);
  const int bytes = (block_rows >> stream_bits) * m.row_bytes, pitch = round_up(bytes + kMargin, 16);
  auto stretch = [&](int stream) {
    return weights + size_t(stream * p.out.part_stride + (top >> stream_bits)) * m.row_bytes;
  };
  auto skew = [&](int stream) { return int(reinterpret_cast<uintptr_t>(stretch(stream)) % 16); };
  const Intake intake(linked);
  STRATA_UNROLL_BY(1)
  for (int s = 0; intake.takes_part() && s < streams; ++s)
    intake.request(shared_memory() + s * pitch, stretch(s) - skew(s), round_up(skew(s) + bytes, 16));
  intake.close();
  RowPair rows;
  STRATA_UNROLL for (int r = 0; r < kRows; ++r) {
    const int index = smaller(pair * kRows + r, block_rows - 1), s = index & (streams - 1);
    rows[r] = shared_memory() + s * pitch + skew(s) + (index >> stream_bits) * m.row_bytes;
  }
  const bool idle = int(threadIdx.x / 32 * 32 >> lane_bits) * kRows >= block_rows;  // the whole warp is
  await_inputs(true);

  const Input input{shared_memory() + layout.weight_bytes, p.columns / 32};
  const int parts = divide_up(m.lanes, 32);
  const int held = kTokens == 1 ? 1 : inputs.held;
  auto partials = [&](int t) {
    return reinterpret_cast<float*>(shared_memory() + layout.partials_at) + t * pairs * kRows * parts;
  };
  for (int first = begin; first < end; first += held) {
    const int count = smaller(held, end - first), input_bytes = Input::bytes(input.groups);
    if (quant::is_quantized(m.format) && inputs.quantized) {
      const uint8_t* from = inputs.quantized + size_t(inputs.by_row ? blockIdx.z : first) * input_bytes;
      for (int at = 16 * threadIdx.x; at < count * input_bytes; at += 16 * blockDim.x)
        copy_to_shared(input.memory + at, from + at);
    } else if (quant::is_quantized(m.format)) {
      const float* token = p.in[first];
      for (int i = threadIdx.x; i < round_up(4 * input.groups, 32); i += 3 * blockDim.x) {
        auto read = [&](int n) { return p.input(token, 8 * (i + n * blockDim.x)); };
        const Floats x[3] = {read(0), read(1), read(2)};
        STRATA_UNROLL for (int n = 0; n < 3; ++n) {
          if (const int eighth = i + n * blockDim.x; eighth < round_up(4 * input.groups, 32))
            input.put(eighth, x[n]);
        }
      }
    }
    await_copies();
    __syncthreads();
    intake.await();

    Totals<kTokens> totals = {};
    quant::with_format(m.format, [&]<class F>(F) {
      if (idle) return;
      if constexpr (quant::IsQuantized<F>) {
        dot_groups<F>(rows, lane, m.lanes, input, count, totals);
      } else {
        constexpr int kSome = smaller(kTokens, kBatch);
        STRATA_UNROLL for (int done = 0; done < kTokens; done += kSome) {
          if (done && done >= count) break;
          const float* tokens[kSome];
          STRATA_UNROLL for (int t = 0; t < kSome; ++t) tokens[t] =
              inputs.floats[first + smaller(done + t, count - 1)];
          dot_floats<F>(rows, lane, m.lanes, p.columns, tokens, totals + done);
        }
      }
    });
    STRATA_UNROLL for (int n = 0; n < kRows * kTokens; ++n) {
      if (n == kRows * kBatch && count <= kBatch) break;
      const float sum = warp_sum(totals[n / kRows][n % kRows], m.lanes);
      if (lane % 32 == 0) partials(n / kRows)[(pair * kRows + n % kRows) * parts + lane / 32] = sum;
    }
    __syncthreads();

    auto result = [&](int t, int row) {
      float sum = partials(t)[row * parts];
      for (int part = 1; part < parts; ++part) sum += partials(t)[row * parts + part];
      return sum;
    };
    const int share = blockDim.x / kTokens, t = kTokens == 1 ? 0 : threadIdx.x / share, token = first + t;
    for (int row = (threadIdx.x - t * share) * streams; t < count && row < block_rows;
         row += share * streams) {
      p.finish(m, token, top + row, [&](int s) { return result(t, row + s); });
    }
  }
}

int lanes_for(const Gpu& gpu, const Matrix& m, int columns) {
  const int rounds = gpu.shared_bytes > 128 << 10 ? 6 : 3;  // the most pieces of a row for one thread
  const unsigned wanted = divide_up(columns, rounds * (quant::is_quantized(m.format) ? 32 : 8));
  return std::clamp<int>(std::bit_ceil(wanted), 4, kMostThreads);
}

}  // namespace

bool mixes_streams(const Gpu& gpu, const Matrix& m, int columns, int count) {
  if (gpu.choices.plain_decode || gpu.choices.plain_prompt) return false;
  return 16 % count == 0 && kFewestThreads / lanes_for(gpu, m, columns) * kRows % count == 0 &&
         lanes_for(gpu, m, columns) <= kFewestThreads;
}

void multiply_decode(Step& step, Product p) {
  const int tokens = step.decode_rows * p.in.per_row, groups = p.columns / 32;
  if (tokens == 0 || (!step.gpu.choices.plain_decode && multiply_in_tiles(step, p))) return;
  const std::span own(p.matrices, p.matrix_count),
      shared(p.matrices + 2, p.shared_route ? p.matrix_count : 0);
  bool quantized = false, floats = false;
  for (Matrix& m : own) {
    m.lanes = lanes_for(step.gpu, m, p.columns);
    (quant::is_quantized(m.format) ? quantized : floats) = true;
  }

  int blocks, weight_bytes, spread;
  auto lay_out = [&](int threads) {
    auto rows_of = [&](const Matrix& m) { return threads / m.lanes * kRows; };
    auto bytes_of = [&](const Matrix& m, int rows) {
      return round_up(rows * m.row_bytes, 16) + (kMargin + 16) * p.stream_count(m);
    };
    blocks = weight_bytes = spread = 0;
    for (Matrix& m : own) {
      m.first_block = std::exchange(blocks, blocks + divide_up(m.rows, rows_of(m)));
      weight_bytes = std::max(weight_bytes, bytes_of(m, rows_of(m)));
    }
    for (size_t i = 0; i < shared.size(); ++i) {
      shared[i].first_block = own[i].first_block;
      shared[i].lanes = own[i].lanes;
      if (bytes_of(shared[i], rows_of(shared[i])) > weight_bytes * 5 / 4) spread = 1;
    }
    for (const Matrix& m : shared) weight_bytes = std::max(weight_bytes, bytes_of(m, rows_of(m) >> spread));
    return threads;
  };
  const int input_bytes = quantized ? Input::bytes(groups) : 0,
            room = int(step.gpu.shared_bytes) - kSpareBytes;
  int threads = lay_out(kMostThreads);
  bool together = tokens > 1 && !p.routes;
  // Smaller blocks fill more of the GPU, and leave more of them to hide each other's waits.
  const bool few = blocks * (together ? 1 : tokens) < step.gpu.processors;
  const bool large = weight_bytes + input_bytes > room / (p.routes ? 4 : 2);
  // A block that quantizes its own input keeps most of its threads waiting meanwhile.
  const bool waiting = p.routes && !p.quantized_rows && step.decode_rows >= kBatch;
  const int chosen = step.gpu.choices.decode_threads,
            widest = std::ranges::max(own, {}, &Matrix::lanes).lanes;
  const bool halves =
      chosen && weight_bytes + input_bytes <= room ? chosen == kFewestThreads : few || large || waiting;
  if (halves && widest <= kFewestThreads) {
    threads = lay_out(kFewestThreads);
  } else if (together && tokens > kBatch && !chosen && !p.streams.width && blocks < 2 * step.gpu.processors) {
    // These blocks take long, so it pays to give every processor two.
    const int even = divide_up(blocks * kMostThreads, 2 * step.gpu.processors);
    threads = lay_out(round_up(std::max(even, kFewestThreads), std::max(widest, 32)));
  }
  if (step.gpu.choices.plain_decode || (weight_bytes + input_bytes > room && !p.streams.width))
    return multiply_plainly(step, p, 0, tokens);
  together = together && weight_bytes + kBatch * input_bytes <= room;
  const bool roomy = tokens > kBatch && weight_bytes + kMostTokens * input_bytes <= room;
  const int held = !together ? 1 : roomy ? kMostTokens : kBatch;

  // A block that takes all the tokens reads its weights once, but a small matrix needs more blocks.
  const int each = !together || blocks < 2 * step.gpu.processors ? held : tokens;
  const int padded = round_up(p.columns, 8);
  Inputs inputs{nullptr, p.in, tokens, each, held, false};
  if (p.quantized_rows) {
    inputs.quantized = p.quantized_rows;
    inputs.by_row = true;
  }
  const bool pads = floats && (p.swiglu || padded != p.columns || !p.in.is_aligned()),
             quantizes = quantized && together;
  if (pads) inputs.floats = {step.allocate<float>(size_t(tokens) * padded), 1, padded, 0};
  if (quantizes) inputs.quantized = step.allocate<uint8_t>(size_t(tokens) * input_bytes);
  if (pads || quantizes) {
    step.launch(prepare_inputs, dim3(tokens, divide_up(p.columns, 8 * 64)), 64, 0, p, inputs.quantized,
                pads ? inputs.floats : Tokens{});
  }
  const dim3 grid = p.routes ? dim3(blocks, p.in.per_row + (1 << spread) - 1, step.decode_rows)
                             : dim3(blocks, divide_up(tokens, each));
  const int partials_at = weight_bytes + held * input_bytes;
  const int partial_bytes =
      held * threads / std::min(32, std::ranges::min(own, {}, &Matrix::lanes).lanes) * kRows * sizeof(float);
  step.launch(together ? matvec<kMostTokens> : matvec<1>, grid, threads, partials_at + partial_bytes, p,
              inputs, Layout{weight_bytes, spread, partials_at});
}

}  // namespace strata::gpu
