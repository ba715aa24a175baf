// Elementwise maths on vectors, and loops over rows of any length.
#pragma once

#include <algorithm>
#include <cmath>
#include <type_traits>

#include "base/experts.h"
#include "simd/simd.h"

namespace strata::cpu {

constexpr int divide_up(int value, int by) { return (value + by - 1) / by; }
constexpr int round_up(int value, int to) { return divide_up(value, to) * to; }

template <class V>
STRATA_INLINE auto sum(V lanes) {
  return reduce(lanes, [](auto a, auto b) { return a + b; });
}
STRATA_INLINE float sum(float value) { return value; }

template <class V>
STRATA_INLINE auto largest(V lanes) {
  return reduce(lanes, [](auto a, auto b) { return maximum(a, b); });
}

// Within 3e-7 of e ** x. Exactly 0 below -64, which keeps slow subnormals out of what follows.
template <class Wide>
STRATA_INLINE Wide exp(Wide wide) {
  return by_register(wide, []<class V>(V x) {
    using I = decltype(x < x);
    constexpr float kShifter = 0x1.8p23f + 127;  // adding it leaves a biased exponent in the low bits
    x = 88.0f < x ? splat<V>(88.0f) : x;
    const V shifted = fma(x, splat<V>(1.44269504f), splat<V>(kShifter)), n = shifted - kShifter;
    const V r = fma(n, splat<V>(2.12194440e-4f), fma(n, splat<V>(-0.693359375f), x));
    V p = splat<V>(8.2903e-3f);
    for (float c : {4.18979e-2f, 0.16667636f, 0.49999149f, 0.9999997f, 1.0f}) p = fma(p, r, splat<V>(c));
    return V(I(p * V(I(shifted) << 23)) & ~(x < -64.0f));
  });
}

STRATA_INLINE Floats sigmoid(Floats x) { return 1.0f / (1.0f + exp(-x)); }
STRATA_INLINE Floats silu(Floats x) { return x / (1.0f + exp(-x)); }
STRATA_INLINE Floats gelu(Floats x) { return x * sigmoid(x * (x * x * kGeluCubic + kGeluLinear)); }
inline float sigmoid(float x) { return 1.0f / (1.0f + std::exp(-x)); }

// Eight floats of a row, or its last few with zeros after them.
template <bool kWhole>
struct Lanes {
  int first, count;
  STRATA_INLINE Floats operator()(const float* row) const {
    Floats lanes{};
    std::memcpy(&lanes, row + first, (kWhole ? 8 : count) * sizeof(float));
    return lanes;
  }
  STRATA_INLINE void set(float* row, Floats lanes) const {
    std::memcpy(row + first, &lanes, (kWhole ? 8 : count) * sizeof(float));
  }
};

STRATA_INLINE void for_lanes(int width, auto visit) {
  int i = 0;
  for (; i + 8 <= width; i += 8) visit(Lanes<true>{i, 8});
  if (i < width) visit(Lanes<false>{i, width & 7});
}

inline float dot(const float* a, const float* b, int width) {
  Floats sums[2] = {};
  for_lanes(width, [&](auto at) {
    const Floats next = fma(at(a), at(b), sums[0]);  // taking turns halves the chain of dependent sums
    sums[0] = sums[1];
    sums[1] = next;
  });
  return sum(sums[0] + sums[1]);
}

// out = rms(x) * weight
inline void normalize(const float* x, const float* weight, int width, float epsilon, float* out) {
  const float factor = 1.0f / std::sqrt(dot(x, x, width) / float(width) + epsilon);
  for_lanes(width, [&](auto at) { at.set(out, at(x) * factor * at(weight)); });
}

template <int kValue>
using Constant = std::integral_constant<int, kValue>;

// Calls visit(Constant<count>) for a count from 1 to kMost.
template <int kMost>
STRATA_INLINE void with_constant(int count, auto visit) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_constant<kMost - 1>(count, visit);
  }
  visit(Constant<kMost>{});
}

// Cuts `count` items into tiles of up to kMost, and calls visit(first, Constant<size>) on each.
template <int kMost>
STRATA_INLINE void for_tiles(int count, auto visit) {
  for (int first = 0; first < count; first += kMost) {
    with_constant<kMost>(count - first, [&](auto size) { visit(first, size); });
  }
}

// 32 floats as signed bytes and a scale.
struct Group {
  Ints codes[4];
  float scale;
};

STRATA_INLINE Group quantize(const float* values) {
  Ints magnitudes{};  // compared as integers, a NaN is the largest, and so reaches the scale
  STRATA_UNROLL for (int i = 0; i < 32; i += 8) magnitudes =
      maximum(magnitudes, load<Ints>(values + i) & 0x7fffffff);
  const float top = std::bit_cast<float>(largest(magnitudes)), inverse = top > 1e-30f ? 127 / top : 0;
  Group group;
  group.scale = top * (1.0f / 127);
  const int finite = top < INFINITY ? -1 : 0;  // else the codes are wild, and their sums overflow
  STRATA_UNROLL for (int i = 0; i < 4; ++i) group.codes[i] =
      round_to_ints(load<Floats>(values + 8 * i) * inverse) & finite;
  return group;
}

}  // namespace strata::cpu
