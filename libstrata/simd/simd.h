// The thin layer that kernels are written over. The compiler's target picks its implementation.
//
//   Bytes, Ints, Floats   32 bytes on every target: one group of codes, or eight 32-bit lanes
//   Vec, IntVec           the widest register, of kLanes lanes, for tiled products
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

// Moves `width` bits of each byte from bit `from` to bit `to`, and clears the rest.
STRATA_INLINE Bytes bits(Bytes bytes, int from, int width, int to = 0) {
  const Ints words = std::bit_cast<Ints>(bytes);
  const Ints moved = from >= to ? words >> (from - to) : words << (to - from);
  return std::bit_cast<Bytes>(moved) & uint8_t(((1 << width) - 1) << to);
}

STRATA_INLINE Bytes negate(Bytes bytes, Bytes masks) { return (bytes ^ masks) - masks; }

}  // namespace strata
