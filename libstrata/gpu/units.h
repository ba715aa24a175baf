// Products of signed bytes. A unit is 128 columns of a row. Inputs are rounded to eight bits by groups of 32.
// The integer sums are exact, so dot products and tensor cores give the same bits.
#pragma once

#include "gpu/step.h"

namespace strata::gpu {

constexpr int kUnit = 128, kUnitGroups = kUnit / 32;
constexpr int kPair = 64;  // columns of an InputPair

// Two groups of a token. Word 4h + c of group g is codes[c].word[2g + h], as lane c of a tensor core takes
// it.
struct alignas(16) InputPair {
  Quad codes[4];
  float scales[2];
  float sums[2];  // of the codes, times the scale

  STRATA_INLINE uint32_t word(int g, int n) const { return codes[n % 4].word[2 * g + n / 4]; }
};

STRATA_EVERYWHERE int units_of(int columns) { return divide_up(columns, kUnit); }
STRATA_EVERYWHERE int pairs_of(int columns) { return kUnit / kPair * units_of(columns); }

// Of the codes that four neighbouring lanes hold, times their scale.
STRATA_INLINE float sum_of_group(const Quarter& quarter) {
  int sum = dot4(quarter.codes[0], kEachByte, dot4(quarter.codes[1], kEachByte, 0));
  sum += shuffle_xor(sum, 1);
  sum += shuffle_xor(sum, 2);
  return quarter.scale * float(sum);
}

// Rounds eight columns. A warp calls this together, and lanes from `end` on write nothing.
STRATA_INLINE void put_eighth(InputPair* pairs, int eighth, int end, const Floats& x) {
  const Quarter quarter = quantize(x);
  const float sum = sum_of_group(quarter);
  if (eighth >= end) return;
  const unsigned place = eighth;
  InputPair& pair = pairs[place / 8];
  STRATA_UNROLL for (int i = 0; i < 2; ++i) pair.codes[place % 2 * 2 + i].word[place / 2 % 4] =
      quarter.codes[i];
  if (place % 4) return;
  pair.scales[place / 4 % 2] = quarter.scale;
  pair.sums[place / 4 % 2] = sum;
}

// What a format has beside one scale for each group.
template <bool halves, bool minimum>
struct Scaling {
  static constexpr bool kHalves = halves, kMinimum = minimum;
};

template <class F>
using ScalingOf = Scaling<F::kSpan == 16, F::kHasMinimum>;

// Calls visit(scaling) for a quantized format.
STRATA_INLINE void with_scaling(uint32_t format, auto visit) {
  int kind = 0;
  quant::with_format(format, [&]<class F>(F) {
    if constexpr (quant::IsQuantized<F>) kind = 2 * ScalingOf<F>::kHalves + ScalingOf<F>::kMinimum;
  });
  if (kind == 0) return visit(Scaling<false, false>{});
  if (kind == 1) return visit(Scaling<false, true>{});
  if (kind == 2) return visit(Scaling<true, false>{});
  visit(Scaling<true, true>{});
}

using Unit = Group[kUnitGroups];

// As unpack(), with the codes' zero taken off.
template <class F>
STRATA_INLINE Group unpack_signed(Address row, unsigned group, const auto&... grid) {
  Group w = unpack<F>(row, group, grid...);
  if constexpr (std::is_same_v<F, quant::Q6_K>) {  // at the top of a byte, that costs no instruction
    const quant::Block b = row + group / 8 * F::kBytes;
    const int g = group % 8;
    const Bytes low = load<Bytes>(b + g / 4 * 64 + g % 2 * 32, g / 2 % 2 * 4 - 2);
    // A unit's groups share these bytes. A product shifts them, and leaves the busier integer unit alone.
    const Bytes all = load<Bytes>(b + 128 + g / 4 * 32);
    const Bytes high = Bytes::of([&](int i) { return all.word[i] * (64 >> g % 4 * 2); });
    const uint32_t tops = in_register(128 * kEachByte);
    w.codes = Bytes::of(
        [&](int i) { return ((low.word[i] & 0x3c * kEachByte) | tops) ^ (high.word[i] & 0xc0 * kEachByte); });
    STRATA_UNROLL for (float& scale : w.scale) scale *= 0.25f;
  } else if constexpr (F::kZero != 0) {  // no byte carries, since codes are below 128
    w.codes =
        Bytes::of([&](int i) { return (w.codes.word[i] + (128 - F::kZero) * kEachByte) ^ 128 * kEachByte; });
  }
  return w;
}

// Groups past the row's end get scales of zero.
template <class F>
STRATA_INLINE void unpack_unit(const uint8_t* row, unsigned index, int columns_left, Unit& unit,
                               const auto&... grid) {
  constexpr unsigned kUnits = F::kWeights > kUnit ? F::kWeights / kUnit : 1;  // of a block
  const uint8_t* const first = row + index / kUnits * (kUnits * kUnit / F::kWeights * F::kBytes);
  STRATA_UNROLL for (int g = 0; g < kUnitGroups; ++g) {
    Group& w = unit[g];
    w = unpack_signed<F>(first, index % kUnits * kUnitGroups + g, grid...);
    if (32 * g >= F::kWeights && 32 * g >= columns_left)
      w.scale[0] = w.scale[1] = w.minimum[0] = w.minimum[1] = 0;
  }
}

// Integer sums start from these bits. They are then the float kFloatBias + sum, with no conversion.
constexpr int kBiasBits = 0x4b400000;
constexpr float kFloatBias = 0x1.8p23f;

// A group's sums of products, each from kBiasBits.
struct Dots {
  int of[2];  // the whole group, or with kHalves each half
  int first;  // with kHalves and kMinimum: the sum of the inputs' first half
};

template <class S>
STRATA_INLINE Dots dot_group(const Bytes& weights, const Bytes& inputs) {
  Dots dots{{kBiasBits, kBiasBits}, kBiasBits};
  STRATA_UNROLL for (int n = 0; n < 8; ++n) {
    int& dot = dots.of[S::kHalves ? n / 4 : 0];
    dot = dot4(weights.word[n], inputs.word[n], dot);
    if (S::kHalves && S::kMinimum && n < 4) dots.first = dot4(kEachByte, inputs.word[n], dots.first);
  }
  return dots;
}

// Taking the bias off with the first product saves an instruction. With two halves, it costs a rounding of at
// most one in the integer sum, which is far below that of the inputs.
template <class S>
STRATA_INLINE float add_group(float total, const Dots& dots, const float (&scale)[2],
                              const float (&minimum)[2], float input_scale, float input_sum) {
  const float offset = -kFloatBias * (S::kHalves ? scale[0] + scale[1] : scale[0]);
  float sum = fmaf(bits_as<float>(dots.of[0]), scale[0], offset);
  if (S::kHalves) sum = fmaf(bits_as<float>(dots.of[1]), scale[1], sum);
  if (S::kHalves && S::kMinimum)
    sum = fmaf(bits_as<float>(dots.first) - kFloatBias, minimum[1] - minimum[0], sum);
  total = fmaf(sum, input_scale, total);
  return S::kMinimum ? fmaf(-minimum[S::kHalves], input_sum, total) : total;
}

}  // namespace strata::gpu
