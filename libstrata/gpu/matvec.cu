// The product for decode rows, which is bound by memory and by latency.
//
// A block copies a few rows of weights into shared memory in aligned pieces, whatever their format, and does
// so before its inputs are ready. Then `lanes` threads share each row, and each takes every lanes-th group.
#include "gpu/product.h"

namespace strata::gpu {
namespace {

constexpr int kThreads = 256, kMostTokens = 8;

// A block's tokens as signed bytes. Each array is [token][group], so that neighbouring lanes share no bank.
struct Inputs {
  Quad* codes[2];  // by halves
  float* scales;
  float* sums[2];  // of each half, times the scale
  static constexpr int kGroupBytes = 2 * sizeof(Quad) + 3 * sizeof(float);

  STRATA_INLINE Inputs(uint8_t* memory, int count) {
    codes[0] = reinterpret_cast<Quad*>(memory), codes[1] = codes[0] + count;
    scales = reinterpret_cast<float*>(codes[1] + count), sums[0] = scales + count, sums[1] = sums[0] + count;
  }

  STRATA_INLINE void fill(const Product& p, int first, int count) const {
    const int groups = p.columns / 32;
    for (int t = 0; t < count; ++t) {
      const float* token = p.in[first + t];
      for (int i = threadIdx.x; i < round_up(4 * groups, 32); i += kThreads) {
        const Quarter quarter = quantize(p.input(token, 8 * i));
        int sum = dot4(quarter.codes[0], kEachByte, dot4(quarter.codes[1], kEachByte, 0));
        sum += shuffle_xor(sum, 1);
        if (i >= 4 * groups) continue;
        const int group = t * groups + i / 4, half = i / 2 % 2;
        reinterpret_cast<uint64_t*>((half ? codes[1] : codes[0]) + group)[i % 2] = bits_as<uint64_t>(quarter);
        if (i % 2 == 0) (half ? sums[1] : sums[0])[group] = quarter.scale * float(sum);
        if (i % 4 == 0) scales[group] = quarter.scale;
      }
    }
  }
};

template <class F, int kTokens>
STRATA_INLINE void dot_row(const Product& p, const uint8_t* row, int lane, int lanes, const Inputs& inputs,
                           int first, int count, float (&totals)[kTokens]) {
  if constexpr (quant::IsQuantized<F>) {
    const int groups = p.columns / 32;
    for (int g = lane; g < groups; g += lanes) {
      const Group w = unpack<F>(row, g);
      STRATA_UNROLL for (int t = 0; t < kTokens; ++t) {
        if (t >= count) break;
        const int at = t * groups + g;
        float dots[2];
        STRATA_UNROLL for (int h = 0; h < 2; ++h) {
          const Quad x = inputs.codes[h][at];
          int dot = 0x4b400000;  // the bits of 1.5 * 2^23: the sum is then a float without a conversion
          STRATA_UNROLL for (int i = 0; i < 4; ++i) dot = dot4(w.codes.word[4 * h + i], x.word[i], dot);
          dots[h] = bits_as<float>(dot) - 0x1.8p23f;
          if constexpr (F::kHasMinimum || F::kZero)
            totals[t] = fmaf(-w.minimum[h], inputs.sums[h][at], totals[t]);
        }
        totals[t] = fmaf(fmaf(dots[0], w.scale[0], dots[1] * w.scale[1]), inputs.scales[at], totals[t]);
      }
    }
  } else {
    for (int column = 8 * lane; column < p.columns; column += 8 * lanes) {
      Floats w = F::eight(row + column * F::kBytes);
      if (column + 8 > p.columns)
        w = Floats::of([&](int i) { return column + i < p.columns ? w.lane[i] : 0.0f; });
      STRATA_UNROLL for (int t = 0; t < kTokens; ++t) {
        if (t >= count) break;
        const Floats x = p.input(p.in[first + t], column);
        STRATA_UNROLL for (int i = 0; i < 8; ++i) totals[t] = fmaf(w.lane[i], x.lane[i], totals[t]);
      }
    }
  }
}

// Block x takes rows of one matrix, and block y takes `each` tokens.
template <int kTokens>
__global__ void __launch_bounds__(kThreads, 4) matvec(Product p, int tokens, int each, int weight_bytes) {
  const Matrix m = p.matrix_of(blockIdx.x);
  const int top = (blockIdx.x - m.first_block) * m.block_rows, rows = smaller(m.block_rows, m.rows - top);
  const int first = blockIdx.y * each, count = kTokens == 1 ? 1 : smaller(each, tokens - first);
  const uint8_t* weights = m.data;
  if (p.slots) {
    await_inputs();
    const int expert = p.expert_of(first);
    if (expert < 0) return;
    weights = p.slots[3 * expert + m.slot];
  }
  weights += size_t(top) * m.row_bytes;
  const int skew = reinterpret_cast<uintptr_t>(weights) % 16;
  uint8_t* staged = shared_memory();
  for (int at = 16 * threadIdx.x; at < skew + rows * int(m.row_bytes); at += 16 * kThreads) {
    copy_to_shared(staged + at, weights - skew + at);
  }
  await_inputs();
  const Inputs inputs(staged + weight_bytes, each * (p.columns / 32));
  if (quant::is_quantized(m.format)) inputs.fill(p, first, count);
  await_copies();
  __syncthreads();

  const int row = threadIdx.x / m.lanes, lane = threadIdx.x & (m.lanes - 1);
  float totals[kTokens] = {};
  if (row < rows) {
    quant::with_format(m.format, [&]<class F>(F) {
      dot_row<F>(p, staged + skew + row * m.row_bytes, lane, m.lanes, inputs, first, count, totals);
    });
  }
  __shared__ float by_wave[kTokens][kThreads / 32];
  STRATA_UNROLL for (int t = 0; t < kTokens; ++t) {
    if (t < count) totals[t] = wave_sum(totals[t], m.lanes);
    if (m.lanes > 32 && lane % 32 == 0) by_wave[t][threadIdx.x / 32] = totals[t];
  }
  if (m.lanes > 32) __syncthreads();
  if (lane > 0 || row >= rows) return;
  STRATA_UNROLL for (int t = 0; t < kTokens; ++t) {
    if (t >= count) break;
    for (int wave = 1; wave < m.lanes / 32; ++wave) totals[t] += by_wave[t][threadIdx.x / 32 + wave];
    p.emit(first + t, p.out[first + t], m.first_column + top + row, p.gain_of(first + t), totals[t]);
  }
}

}  // namespace

void multiply_decode(Step& step, Product p) {
  const int tokens = step.decode_rows * p.in.per_row;
  if (tokens == 0) return;
  const int rounds = step.card.shared_bytes > 64 << 10 ? 6 : 3;  // the most groups for one thread
  int blocks = 0, weight_bytes = 0, token_bytes = 0;
  for (Matrix& m : std::span(p.matrices, p.matrix_count)) {
    const bool quantized = quant::is_quantized(m.format);
    m.lanes =
        std::min<int>(kThreads, std::bit_ceil<unsigned>(divide_up(p.columns, rounds * (quantized ? 32 : 8))));
    m.block_rows = kThreads / m.lanes, m.first_block = blocks;
    blocks += divide_up(m.rows, m.block_rows);
    weight_bytes = std::max(weight_bytes, round_up(m.block_rows * m.row_bytes, 16) + 64);
    if (quantized) token_bytes = p.columns / 32 * Inputs::kGroupBytes;
  }
  // Past this, too few blocks fit together to hide each other's waits.
  const int room = int(std::min<size_t>(step.card.shared_bytes - 1024, 74 << 10)) - weight_bytes;
  const int most = p.slots ? 1 : std::clamp(room / std::max(token_bytes, 1), 1, kMostTokens);
  const int each = divide_up(tokens, divide_up(tokens, most));
  step.launch(each == 1 ? matvec<1> : matvec<kMostTokens>, dim3(blocks, divide_up(tokens, each)), kThreads,
              weight_bytes + each * token_bytes, p, tokens, each, weight_bytes);
}

}  // namespace strata::gpu
