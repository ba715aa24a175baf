// The product for decode rows, which is bound by memory: one pass over the weights, as the file holds them.
//
// RowDot<lowest, highest> comes from the SIMD layer. Its dot() takes weights raised by kBias and signed
// inputs, and sums each four neighbouring products.
#include "cpu/math.h"
#include "cpu/product.h"
#include "quant/formats.h"

namespace strata::cpu {
namespace {

using quant::Block;

// Far enough to hide DRAM's latency. Hardware prefetchers stop at the end of each page.
constexpr int kPrefetchBytes = 2048;
constexpr int kMostTokens = 8;

// A packed row is its codes, then these planes of one float for each group. A sum includes its scale.
enum Plane { kScale, kSum, kFirstHalfSum, kSecondHalfSum, kPlanes };

STRATA_INLINE size_t plane_offset(int plane, size_t columns, size_t group) {
  return columns + plane * (columns / 8) + group * sizeof(float);
}

void pack_bytes(const float* values, int first, int count, int columns, uint8_t* row) {
  for (int g = first / 32; g < (first + count) / 32; ++g, values += 32) {
    const Group group = quantize(values);
    store(row + 32 * g, narrow(group.codes));
    const int low = sum(group.codes[0] + group.codes[1]), high = sum(group.codes[2] + group.codes[3]);
    const int factors[kPlanes] = {1, low + high, low, high};
    for (int p = 0; p < kPlanes; ++p)
      store(row + plane_offset(p, columns, g), group.scale * float(factors[p]));
  }
}

constexpr Layout kByteLayout = {[](int columns) { return plane_offset(kPlanes, columns, 0); }, pack_bytes};

// One row of weights against kTokens tokens, or against `count` of them if kTokens is 0.
template <quant::IsQuantized F, int kTokens>
STRATA_INLINE void dot_row(Block block, size_t columns, const Token* tokens, int count, float* results) {
  using Dot = RowDot<F::kLowest, F::kHighest>;
  constexpr int kGroups = F::kWeights / 32, kHalves = 32 / F::kSpan;
  constexpr bool kInLanes = kGroups == 8, kHasOffset = F::kHasMinimum || Dot::kBias != 0;
  using Scales = std::conditional_t<kInLanes, Floats, float>;
  if (kTokens) count = kTokens;

  Floats sums[kTokens ? kTokens : kMostTokens] = {};
  Scales offsets[kTokens ? kTokens : kMostTokens] = {};
  for (size_t first = 0; first < columns / 32; first += kGroups, block += F::kBytes) {
    STRATA_UNROLL for (int line = 0; line < F::kBytes; line += 64)
        __builtin_prefetch(block + kPrefetchBytes + line);
    Scales scale[kHalves], offset[kHalves];
    STRATA_UNROLL for (int h = 0; h < kHalves; ++h) {
      const std::conditional_t<kInLanes, quant::AllGroups, int> all{};
      scale[h] = F::scale(block, all, h);
      offset[h] = scale[h] * float(Dot::kBias);
      if constexpr (F::kHasMinimum) {
        static_assert(Dot::kBias == 0);
        offset[h] = F::minimum(block, all, h);
      }
    }
    Bytes codes[kGroups];
    if constexpr (kTokens != 1) {
      STRATA_UNROLL for (int g = 0; g < kGroups; ++g) codes[g] = quant::biased_codes<F, Dot::kBias>(block, g);
    }
    auto add_token = [&](int t) __attribute__((always_inline)) {
      const uint8_t* input = tokens[t].input;
      float factors[kHalves][kGroups];
      STRATA_UNROLL for (int h = 0; h < kHalves; ++h) {
        STRATA_UNROLL for (int g = 0; g < kGroups; g += kInLanes ? 8 : 1) {
          auto plane = [&](int p) { return load<Scales>(input + plane_offset(p, columns, first + g)); };
          store(&factors[h][g], scale[h] * plane(kScale));
          if (kHasOffset)
            offsets[t] = fma(offset[h], plane(kHalves == 1 ? kSum : kFirstHalfSum + h), offsets[t]);
        }
      }
      if constexpr (kInLanes) asm("" : "+m"(factors));  // a splat from memory is free; a shuffle is not
      Floats total = kInLanes ? Floats{} : sums[t];     // a fresh sum lets blocks overlap in the pipeline
      STRATA_UNROLL for (int g = 0; g < kGroups; ++g) {
        if constexpr (kTokens == 1) codes[g] = quant::biased_codes<F, Dot::kBias>(block, g);
        const Floats factor =
            kHalves == 1 ? splat<Floats>(factors[0][g]) : splat_two(factors[0][g], factors[kHalves - 1][g]);
        total = fma(to_floats(Dot::dot(codes[g], load<Bytes>(input + 32 * (first + g)))), factor, total);
      }
      sums[t] = kInLanes ? sums[t] + total : total;
    };
    if constexpr (kTokens) {
      STRATA_UNROLL for (int t = 0; t < kTokens; ++t) add_token(t);
    } else {
      for (int t = 0; t < count; ++t) add_token(t);
    }
  }
  for (int t = 0; t < count; ++t) {
    if constexpr (kInLanes) {
      results[t] = sum(sums[t] - offsets[t]);
    } else {
      results[t] = sum(sums[t]) - offsets[t];
    }
  }
}

template <class F, int kTokens>
STRATA_INLINE void dot_row(Block row, size_t columns, const Token* tokens, int, float* results) {
  Floats sums[kTokens][2] = {};
  auto add = [&](size_t column, int chain, Floats weights) __attribute__((always_inline)) {
    STRATA_UNROLL for (int t = 0; t < kTokens; ++t) {
      sums[t][chain] = fma(weights, load<Floats>(tokens[t].input + column * sizeof(float)), sums[t][chain]);
    }
  };
  size_t i = 0;
  for (; i + 16 <= columns; i += 16) {
    __builtin_prefetch(row + i * F::kBytes + kPrefetchBytes);
    add(i, 0, F::eight(row + i * F::kBytes));
    add(i + 8, 1, F::eight(row + (i + 8) * F::kBytes));
  }
  for (; i < columns; i += 8) add(i, 0, quant::some_floats<F>(row + i * F::kBytes, columns - i));
  for (int t = 0; t < kTokens; ++t) results[t] = sum(sums[t][0] + sums[t][1]);
}

template <class F, int kTokens>
[[gnu::noinline]] void multiply_tokens(const Product& product, const Token* from, int count) {
  if (kTokens) count = kTokens;
  Token tokens[kMostTokens];  // a copy that stores to the outputs cannot alias
  std::copy_n(from, count, tokens);
  const Product p = product;
  const size_t row_bytes = size_t(p.columns) / F::kWeights * F::kBytes;
  for (int row = 0; row < p.rows; ++row) {
    float results[kMostTokens];
    dot_row<F, kTokens>(p.weights + row * row_bytes, p.columns, tokens, count, results);
    for (int t = 0; t < count; ++t) {
      float& out = tokens[t].output[p.offset + row];
      out = fma(tokens[t].gain, results[t], p.accumulate ? out : 0.0f);
    }
  }
}

template <class F>
void multiply(const Product& p) {
  const int count = int(p.tokens.size());
  if constexpr (F::kWeights == 256) {  // a large block pays for a loop over tokens; small ones need registers
    for (int first = 0; first < count; first += kMostTokens) {
      const int some = std::min(kMostTokens, count - first);
      (some == 1 ? multiply_tokens<F, 1> : multiply_tokens<F, 0>)(p, &p.tokens[first], some);
    }
  } else {
    for_tiles<4>(count, [&](int first, auto some) { multiply_tokens<F, some>(p, &p.tokens[first], some); });
  }
}

}  // namespace

constexpr Layout kFloatLayout = {[](int columns) { return round_up(columns, 32) * sizeof(float); },
                                 [](const float* values, int first, int count, int, uint8_t* row) {
                                   float* end =
                                       std::copy_n(values, count, reinterpret_cast<float*>(row) + first);
                                   std::fill_n(end, round_up(count, 32) - count, 0.0f);
                                 }};

Kernel decode_kernel(uint32_t format) {
  Kernel kernel{};
  quant::with_format(format, [&]<class F>(F) {
    kernel = {quant::IsQuantized<F> ? &kByteLayout : &kFloatLayout, multiply<F>};
  });
  return kernel;
}

}  // namespace strata::cpu
