// The thin layer that kernels are written over. The compiler's target picks its implementation.
//
//   Bytes, Ints, Floats   32 bytes on every target: one group of codes, or eight 32-bit lanes
//   Vec, IntVec           the widest register, of kLanes lanes
//   WideBytes, ...        the wider of those two: kWideGroups groups of codes, or kWideLanes lanes
//
// All take C++ operators, with scalars too. Every build of the kernels is a library of its own, so the
// linker never mixes inline functions compiled for different targets.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>

#define STRATA_INLINE [[gnu::always_inline]] inline
#define STRATA_EVERYWHERE inline
#define STRATA_TABLE inline constexpr
#define STRATA_UNROLL _Pragma("GCC unroll 32")

namespace strata {

template <class T>
STRATA_INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

// For a multiple of 16 bytes at such an offset in a block of such a size. Only a GPU gains from knowing.
template <class T>
STRATA_INLINE T load_aligned(const void* from) {
  return load<T>(from);
}

template <class T>
STRATA_INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

template <class To, class From>
STRATA_INLINE To bits_as(From from) {
  return std::bit_cast<To>(from);
}

// Subtracting zero, unlike adding it, is exact for -0 and so costs nothing.
template <class V, class Scalar>
STRATA_INLINE V splat(Scalar value) {
  return value - V{};
}

// Keeps `b` if either is a NaN.
template <class V>
STRATA_INLINE V maximum(V a, V b) {
  return a > b ? a : b;
}

STRATA_INLINE float to_floats(int value) { return float(value); }

}  // namespace strata

#if defined(__AVX2__)
#include "simd/x86.h"
#else
#include "simd/pairs.h"
#endif

namespace strata {

constexpr int kWideLanes = sizeof(WideInts) / sizeof(int32_t), kWideGroups = kWideLanes / 8;

#if !defined(__AVX512VNNI__)
// group(i) is the i-th 32 bytes of the result.
STRATA_INLINE auto side_by_side(auto group) { return group(0); }
#endif

// Moves `width` bits of each byte from bit `from` to bit `to`, and clears the rest.
STRATA_INLINE Bytes bits(Bytes bytes, int from, int width, int to = 0) {
  const Ints words = std::bit_cast<Ints>(bytes);
  const Ints moved = from >= to ? words >> (from - to) : words << (to - from);
  const uint8_t mask = uint8_t(((1 << width) - 1) << to);
  return std::bit_cast<Bytes>(moved) & mask;
}

STRATA_INLINE Bytes bits_at(const void* bytes, int from, int width, int to = 0) {
  return bits(load<Bytes>(bytes), from, width, to);
}

// Eight of 512 entries of four small bytes. The low eight bits of an index fetch two entries, a nibble each,
// and the ninth picks one. It reads the four bytes from the one before `ninths`.
STRATA_INLINE Bytes gather_by_nine(const uint32_t* table, const uint8_t* index, const uint8_t* ninths) {
  const Ints shift = (splat<Ints>(load<int32_t>(ninths - 1)) >> (widen_u8(0x0706050403020100) + 6)) & 4;
  return bits_as<Bytes>(gather(table, index) >> shift) & 15;
}

// Four of 1024 entries of eight bytes. Each pair of bits of `highs` lies above an index.
STRATA_INLINE Bytes gather_by_ten(const uint64_t* table, const uint8_t* index, uint32_t highs) {
  auto entry = [&](int i) { return table[index[i] | (highs << (8 - 2 * i) & 0x300)]; };
  return join(entry(0), entry(1), entry(2), entry(3));
}

// As negate(), for bytes that are all odd.
STRATA_INLINE Bytes negate_odd(Bytes bytes, Bytes masks) { return bytes ^ (masks & 0xfe); }

// Each 16 bytes in the order 0, 4, 8, 12, 1, 5 and so on.
STRATA_INLINE Bytes every_fourth(Bytes bytes) {
  uint8_t ordered[32];
  STRATA_UNROLL for (int i = 0; i < 32; ++i) ordered[i] = bytes[i / 16 * 16 + i % 4 * 4 + i / 4 % 4];
  return load<Bytes>(ordered);
}

STRATA_INLINE Bytes negate(Bytes bytes, Bytes masks) { return (bytes ^ masks) - masks; }

}  // namespace strata
