// The one arithmetic of every product, so that a token's result has the same bits in any company.
//
// Lanes are rows of the matrix, so nothing is ever added across lanes. The products within a span are summed
// exactly, as integers. The spans then join a float total in the order of their columns, and each slice's
// total is added to the output.
//
// DotFor<magnitude, span> comes from the SIMD layer, and is the fastest exact way to sum a span:
//   kUnsigned     whether weights must be raised by a bias. If so, seeds() start a sum that cancels it
//   *_part(q, i)  the i-th of the kParts operands that are made from each quad, a 32-bit lane of four codes
//   step          multiplies operands into the sum of a run, which is up to kRunQuads long
//   widen, finish turn that into an integer which other runs can join, and that into floats
//   kTokens       how many tokens' sums fit in registers
// and, where one token is multiplied without transposing the weights:
//   along_row     a sum for each quad of one row's group, whose weights have no bias if kSignedRows
//   add           adds such sums
#pragma once

#include "cpu/product.h"
#include "cpu/tile.h"

namespace strata::cpu {

constexpr int kSliceColumns = 1024;  // at most, so that a task's panels stay in the second-level cache

constexpr int slice_width(int columns, int block_weights) {
  return round_up(divide_up(columns, divide_up(columns, kSliceColumns)), std::max(32, block_weights));
}

[[gnu::noinline]] inline void emit_some(const WideFloats& totals, float gain, float* out, int rows,
                                        bool add) {
  for (int i = 0; i < rows; ++i) out[i] = fma(gain, totals[i], add ? out[i] : 0.0f);
}

// Adds a slice's totals for up to `rows` rows to a token's outputs.
STRATA_INLINE void emit(WideFloats totals, const Token& token, int offset, int rows, bool add) {
  float* out = token.output + offset;
  if (rows >= kWideLanes) [[likely]] {
    store(out, fma(splat<WideFloats>(token.gain), totals, add ? load<WideFloats>(out) : WideFloats{}));
  } else {
    emit_some(totals, token.gain, out, rows, add);
  }
}

// For every quantized format whose codes Dot can sum.
template <class Dot, int kSpan, bool kHasMinimum, bool kSeeded>
struct IntegerArithmetic {
  static constexpr int kColumns = 32, kChains = 1, kTokens = Dot::kTokens, kHalves = 32 / kSpan;
  static constexpr int kRunQuads = std::min(Dot::kRunQuads, kSpan / 4), kRuns = 8 / kRunQuads;

  using Factors = WideFloats[1 + kHasMinimum][kHalves];  // scales, then minimums

  struct Weights {  // a group of a band
    WideInts codes[8][Dot::kParts];
    Factors factors;
  };

  struct Inputs {  // a group of a token
    int32_t codes[Dot::kParts][8];
    float scale;
    int32_t seeds[kRuns];
    float negated_sums[kHasMinimum ? kHalves : 1];
  };

  template <int kBias, bool kStrided>
  static void pack(const float* values, int first, int count, uint8_t* row) {
    Inputs* inputs = reinterpret_cast<Inputs*>(row) + first / 32;
    for (const float* end = values + count; values < end; values += 32, ++inputs) {
      const Group group = quantize(values);
      Bytes codes = narrow(group.codes);
      if constexpr (kStrided) codes = every_fourth(codes);
      for (int i = 0; i < Dot::kParts; ++i) store(inputs->codes[i], Dot::input_part(bits_as<Ints>(codes), i));
      inputs->scale = group.scale;
      if constexpr (kSeeded) {
        const Ints seeds = Dot::seeds(codes, kBias, kRunQuads);
        for (int run = 0; run < kRuns; ++run) inputs->seeds[run] = seeds[run * kRunQuads];
      }
      for (int h = 0; kHasMinimum && h < kHalves; ++h) {
        const Ints* c = group.codes + 2 * h;
        inputs->negated_sums[h] =
            -group.scale * float(sum(kHalves == 1 ? c[0] + c[1] + c[2] + c[3] : c[0] + c[1]));
      }
    }
  }

  template <int kBias, bool kStrided>
  static constexpr Layout kLayout = {[](int columns) { return columns / 32 * sizeof(Inputs); },
                                     pack<kBias, kStrided>};

  // Adds one group of kBands bands, for kCount tokens. input(t) is a token's Inputs.
  template <int kCount, int kBands>
  STRATA_INLINE static void add(WideFloats (*totals)[kBands], const Weights* bands, auto input) {
    _Pragma("GCC unroll 2") for (int h = 0; h < kHalves; ++h) {
      WideInts sums[kCount][kBands];
      sum_span<kCount>(sums, h, bands, input);
      STRATA_UNROLL for (int t = 0; t < kCount; ++t) {
        STRATA_UNROLL for (int b = 0; b < kBands; ++b) {
          const WideInts sum = kSpanRuns == 1 ? Dot::widen(sums[t][b]) : sums[t][b];
          add_span(totals[t][b], sum, bands[b].factors, input(t), h);
        }
      }
    }
  }

  static constexpr int bias_along_rows(int bias) { return Dot::kSignedRows ? 0 : bias; }

  // As add(), for one token and the codes of each row as they lie. Exact sums may be added in any order.
  STRATA_INLINE static void add_rows(WideFloats& total, auto codes_of, const Factors& factors,
                                     const Inputs& input) {
    static_assert(kSpanRuns == 1);
    Ints parts[Dot::kParts], sums[kHalves];
    STRATA_UNROLL for (int i = 0; i < Dot::kParts; ++i) parts[i] = load<Ints>(input.codes[i]);
    auto row = [&](int r) __attribute__((always_inline)) {
      return Dot::along_row(bits_as<Ints>(codes_of(r)), parts);
    };
    sum_rows<kHalves>(row, Dot::add, sums);
    STRATA_UNROLL for (int h = 0; h < kHalves; ++h) {
      if constexpr (kSeeded && !Dot::kSignedRows) sums[h] = Dot::add(sums[h], splat<Ints>(input.seeds[h]));
      add_span(total, Dot::widen(sums[h]), factors, input, h);
    }
  }

 private:
  static constexpr int kSpanRuns = kRuns / kHalves;

  STRATA_INLINE static void add_span(WideFloats& total, WideInts sum, const Factors& factors,
                                     const Inputs& input, int half) {
    total = fma(Dot::finish(sum), factors[0][half] * input.scale, total);
    if constexpr (kHasMinimum)
      total = fma(factors[1][half], splat<WideFloats>(input.negated_sums[half]), total);
  }

  // The sums are widened only if the span has several runs.
  template <int kCount, int kBands>
  STRATA_INLINE static void sum_span(WideInts (*sums)[kBands], int half, const Weights* bands, auto input) {
    if constexpr (kSpanRuns == 1) return sum_run<kCount>(sums, half, bands, input);
    // Short runs keep their weights in registers, which leaves room for one token's run at a time.
    STRATA_UNROLL for (int run = 0; run < kSpanRuns; ++run) {
      STRATA_UNROLL for (int t = 0; t < kCount; ++t) {
        WideInts partial[1][kBands];
        sum_run<1>(partial, half * kSpanRuns + run, bands, [&](int) -> auto& { return input(t); });
        STRATA_UNROLL for (int b = 0; b < kBands; ++b) {
          sums[t][b] = run ? sums[t][b] + Dot::widen(partial[0][b]) : Dot::widen(partial[0][b]);
        }
      }
    }
  }

  template <int kCount, int kBands>
  STRATA_INLINE static void sum_run(WideInts (*sums)[kBands], int run, const Weights* bands, auto input) {
    STRATA_UNROLL for (int t = 0; t < kCount; ++t) {
      STRATA_UNROLL for (WideInts& sum : sums[t]) sum = splat<WideInts>(kSeeded ? input(t).seeds[run] : 0);
    }
    STRATA_UNROLL for (int step = 0; step < kRunQuads * Dot::kParts; ++step) {
      const int quad = run * kRunQuads + step / Dot::kParts, part = step % Dot::kParts;
      STRATA_UNROLL for (int t = 0; t < kCount; ++t) {
        const WideInts codes = splat<WideInts>(input(t).codes[part][quad]);
        STRATA_UNROLL for (int b = 0; b < kBands; ++b) {
          sums[t][b] = Dot::step(sums[t][b], bands[b].codes[quad][part], codes);
        }
      }
    }
  }
};

// For weights that are floats, where every column is a span. One token's single total would wait for each
// multiply-add in turn, so there are four, by the column's number modulo 4, which a slice's end adds in
// order.
struct FloatArithmetic {
  static constexpr int kColumns = 1, kChains = 4, kTokens = kTileRows;
  static constexpr int kPadding = 32;  // a row of inputs ends with zeros, up to a multiple of this

  using Weights = WideFloats;
  using Inputs = float;

  static void pack(const float* values, int first, int count, uint8_t* row) {
    float* end = std::copy_n(values, count, reinterpret_cast<float*>(row) + first);
    std::fill_n(end, round_up(count, kPadding) - count, 0.0f);
  }

  static constexpr Layout kLayout = {[](int columns) { return round_up(columns, kPadding) * sizeof(float); },
                                     pack};

  template <int kCount, int kBands>
  STRATA_INLINE static void add(WideFloats (*totals)[kBands], const Weights* bands, auto input) {
    STRATA_UNROLL for (int t = 0; t < kCount; ++t) {
      const WideFloats value = splat<WideFloats>(input(t));
      STRATA_UNROLL for (int b = 0; b < kBands; ++b) totals[t][b] = fma(value, bands[b], totals[t][b]);
    }
  }
};

}  // namespace strata::cpu
