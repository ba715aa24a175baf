// Targets with 16-byte registers: NEON with dot products, and portable C++. simd/x86.h documents each
// function.
#pragma once

#if defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
#endif

#include <utility>

#include "quant/half.h"

namespace strata {

constexpr int kLanes = 4;
using Vec [[gnu::vector_size(16)]] = float;
using IntVec [[gnu::vector_size(16)]] = int32_t;
using ByteVec [[gnu::vector_size(16)]] = uint8_t;

// Two registers. Compilers keep their own oversized vector types in memory.
template <class V>
struct Pair {
  V low, high;
  using Lane = std::remove_cvref_t<decltype(V{}[0])>;
  STRATA_INLINE Lane operator[](int i) const {
    constexpr int kHalf = sizeof(V) / sizeof(Lane);
    return i < kHalf ? low[i] : high[i - kHalf];
  }
  STRATA_INLINE Pair operator-() const { return {-low, -high}; }

#define STRATA_OPERATOR(op)                                                                            \
  STRATA_INLINE friend Pair operator op(Pair a, Pair b) { return {a.low op b.low, a.high op b.high}; } \
  STRATA_INLINE friend Pair operator op(Pair a, Lane b) { return {a.low op b, a.high op b}; }          \
  STRATA_INLINE friend Pair operator op(Lane a, Pair b) { return {a op b.low, a op b.high}; }
  STRATA_OPERATOR(+)
  STRATA_OPERATOR(-)
  STRATA_OPERATOR(*)
  STRATA_OPERATOR(/)
  STRATA_OPERATOR(&)
  STRATA_OPERATOR(|)
  STRATA_OPERATOR(^)
  STRATA_OPERATOR(<<)
  STRATA_OPERATOR(>>)
#undef STRATA_OPERATOR
};

using Bytes = Pair<ByteVec>;
using Ints = Pair<IntVec>;
using Floats = Pair<Vec>;
using WideBytes = Bytes;
using WideInts = Ints;
using WideFloats = Floats;

template <class V>
STRATA_INLINE V by_register(V value, auto function) {
  return function(value);
}
template <class V>
STRATA_INLINE Pair<V> by_register(Pair<V> value, auto function) {
  return {function(value.low), function(value.high)};
}
template <class V>
STRATA_INLINE Pair<V> maximum(Pair<V> a, Pair<V> b) {
  return {maximum(a.low, b.low), maximum(a.high, b.high)};
}

// Lane i is lane(i).
template <class P>
STRATA_INLINE P from_lanes(auto lane) {
  typename P::Lane lanes[sizeof(P) / sizeof(typename P::Lane)];
  for (int i = 0; auto& value : lanes) value = lane(i++);
  return load<P>(lanes);
}

STRATA_INLINE Floats to_floats(Ints v) {
  return {__builtin_convertvector(v.low, Vec), __builtin_convertvector(v.high, Vec)};
}

#if defined(__ARM_FEATURE_DOTPROD)

STRATA_INLINE float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
STRATA_INLINE Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
STRATA_INLINE float load_half(const void* from) { return load<__fp16>(from); }
STRATA_INLINE Floats load_halves(const void* from) {
  const auto halves = load<float16x8_t>(from);
  return {vcvt_f32_f16(vget_low_f16(halves)), vcvt_high_f32_f16(halves)};
}
STRATA_INLINE void store_halves(void* to, Floats v) {
  store(to, vcvt_high_f16_f32(vcvt_f16_f32(v.low), v.high));
}

STRATA_INLINE Ints widen(int16x8_t v) { return {vmovl_s16(vget_low_s16(v)), vmovl_high_s16(v)}; }
STRATA_INLINE Ints widen_u8(uint64_t bytes) { return widen(int16x8_t(vmovl_u8(vcreate_u8(bytes)))); }
STRATA_INLINE Ints widen_i8(const void* from) { return widen(vmovl_s8(load<int8x8_t>(from))); }
STRATA_INLINE Ints widen_u16(const void* from) { return widen(load<int16x8_t>(from)) & 0xffff; }

STRATA_INLINE Bytes lookup(uint64_t low, uint64_t high, Bytes index) {
  const uint64_t table[2] = {low, high};
  return by_register(index, [&](ByteVec i) { return ByteVec(vqtbl1q_u8(load<uint8x16_t>(table), i)); });
}

// Adds the four products of each lane's bytes to it.
STRATA_INLINE IntVec add_products(IntVec sum, IntVec weights, IntVec inputs) {
  return vdotq_s32(sum, int8x16_t(weights), int8x16_t(inputs));
}

#else

STRATA_INLINE float fma(float a, float b, float c) { return a * b + c; }
STRATA_INLINE Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }
STRATA_INLINE float load_half(const void* from) { return half_to_float(load<uint16_t>(from)); }
inline Floats load_halves(const void* from) {
  return from_lanes<Floats>([&](int i) { return load_half(static_cast<const char*>(from) + 2 * i); });
}
inline void store_halves(void* to, Floats v) {
  for (int i = 0; i < 8; ++i) store(static_cast<char*>(to) + 2 * i, float_to_half(v[i]));
}

STRATA_INLINE Ints widen_u8(uint64_t bytes) {
  return from_lanes<Ints>([&](int i) { return uint8_t(bytes >> 8 * i); });
}
STRATA_INLINE Ints widen_i8(const void* from) {
  return from_lanes<Ints>([&](int i) { return static_cast<const int8_t*>(from)[i]; });
}
STRATA_INLINE Ints widen_u16(const void* from) {
  return from_lanes<Ints>([&](int i) { return load<uint16_t>(static_cast<const char*>(from) + 2 * i); });
}

inline Bytes lookup(uint64_t low, uint64_t high, Bytes index) {
  const uint64_t table[2] = {low, high};
  uint8_t bytes[32];
  store(bytes, index);
  for (uint8_t& byte : bytes) byte = reinterpret_cast<const uint8_t*>(table)[byte];
  return load<Bytes>(bytes);
}

STRATA_INLINE IntVec add_products(IntVec sum, IntVec weights, IntVec inputs) {
  using Shorts [[gnu::vector_size(16)]] = int16_t;
  const Shorts w = Shorts(weights), x = Shorts(inputs);
  const IntVec pairs = IntVec((w << 8 >> 8) * (x << 8 >> 8) + (w >> 8) * (x >> 8));
  return sum + (pairs << 16 >> 16) + (pairs >> 16);
}

#endif

struct SignedDot {
  static constexpr bool kUnsigned = false;
  static constexpr int kParts = 1, kRunQuads = 8, kTokens = 6;
  STRATA_INLINE static Ints weight_part(Ints quads, int) { return quads; }
  STRATA_INLINE static Ints input_part(Ints quads, int) { return quads; }
  STRATA_INLINE static Ints step(Ints sum, Ints weights, Ints inputs) {
    return {add_products(sum.low, weights.low, inputs.low),
            add_products(sum.high, weights.high, inputs.high)};
  }
  STRATA_INLINE static Ints widen(Ints sum) { return sum; }
  STRATA_INLINE static Floats finish(Ints sum) { return to_floats(sum); }
};

template <int kMagnitude, int kSpan>
using DotFor = SignedDot;

STRATA_INLINE Floats fma(Floats a, Floats b, Floats c) {
  return {fma(a.low, b.low, c.low), fma(a.high, b.high, c.high)};
}
STRATA_INLINE Floats splat_half(const void* from) { return splat<Floats>(load_half(from)); }

STRATA_INLINE Ints round_to_ints(Floats values) {
  constexpr float kShifter = 0x1.8p23f;  // adding it leaves the rounded value in the low bits
  return std::bit_cast<Ints>(values + kShifter) - std::bit_cast<int32_t>(kShifter);
}

template <class V>
STRATA_INLINE auto reduce(Pair<V> pair, auto combine) {
  const V v = combine(pair.low, pair.high);
  return combine(combine(v[0], v[2]), combine(v[1], v[3]));
}

STRATA_INLINE Floats sum_each(const Floats* v) {
  return from_lanes<Floats>([&](int i) { return reduce(v[i], [](auto a, auto b) { return a + b; }); });
}

inline Bytes narrow(const Ints* v) {
  int32_t lanes[32];
  std::memcpy(lanes, v, sizeof lanes);
  return from_lanes<Bytes>([&](int i) { return uint8_t(lanes[i]); });
}

STRATA_INLINE void transpose(IntVec& a, IntVec& b, IntVec& c, IntVec& d) {
  auto low = [](IntVec x, IntVec y) { return __builtin_shufflevector(x, y, 0, 4, 1, 5); };
  auto high = [](IntVec x, IntVec y) { return __builtin_shufflevector(x, y, 2, 6, 3, 7); };
  const IntVec halfway[4] = {low(a, c), low(b, d), high(a, c), high(b, d)};
  a = low(halfway[0], halfway[1]);
  b = high(halfway[0], halfway[1]);
  c = low(halfway[2], halfway[3]);
  d = high(halfway[2], halfway[3]);
}

STRATA_INLINE void transpose(Ints* v) {
  STRATA_UNROLL for (int i = 0; i < 4; ++i) std::swap(v[i].high, v[i + 4].low);
  STRATA_UNROLL for (int i = 0; i < 8; i += 4) {
    transpose(v[i].low, v[i + 1].low, v[i + 2].low, v[i + 3].low);
    transpose(v[i].high, v[i + 1].high, v[i + 2].high, v[i + 3].high);
  }
}

STRATA_INLINE Ints gather(const uint32_t* table, const uint8_t* index) {
  return from_lanes<Ints>([&](int i) { return int32_t(table[index[i]]); });
}

STRATA_INLINE auto gather_shorts(auto address) {
  using Shorts [[gnu::vector_size(16)]] = uint16_t;
  auto at = [&](int i) { return load<uint16_t>(address(i)); };
  return Shorts{at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7)};
}

STRATA_INLINE Bytes join(uint64_t a, uint64_t b, uint64_t c, uint64_t d) {
  using Longs [[gnu::vector_size(16)]] = uint64_t;
  return {ByteVec(Longs{a, b}), ByteVec(Longs{c, d})};
}

STRATA_INLINE Bytes nibbles(const void* from) {
  const auto bytes = load<ByteVec>(from);
  return {bytes & 15, bytes >> 4};
}

STRATA_INLINE Bytes swap_middle(Bytes bytes) {
  using Longs [[gnu::vector_size(16)]] = uint64_t;
  const Longs low = Longs(bytes.low), high = Longs(bytes.high);
  return join(low[0], high[0], low[1], high[1]);
}

STRATA_INLINE Bytes bit_masks(const void* from) {
  auto eight = [&](int i) { return static_cast<const uint8_t*>(from)[i] * 0x0101010101010101u; };
  const ByteVec bit = {1, 2, 4, 8, 16, 32, 64, 128, 1, 2, 4, 8, 16, 32, 64, 128};
  return by_register(join(eight(0), eight(1), eight(2), eight(3)),
                     [&](ByteVec spread) { return ByteVec((spread & bit) == bit); });
}

}  // namespace strata
