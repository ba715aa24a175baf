// The thin layer that kernels are written over. The compiler's target picks its implementation.
//
//   Bytes, Ints, Floats   32 bytes on every target: one group of codes, or eight 32-bit lanes
//   Vec, IntVec           the widest register, of kLanes lanes, for tiled products
//   RowBytes, RowFloats   kRowGroups groups side by side, for products along a row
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

#if !defined(__AVX512VNNI__)
constexpr int kRowGroups = 1;
using RowBytes = Bytes;
using RowFloats = Floats;

STRATA_INLINE RowBytes row_of_groups(auto group) { return group(0); }
STRATA_INLINE Bytes group_of_row(RowBytes row, int) { return row; }
STRATA_INLINE RowFloats pad_row(Floats lanes) { return lanes; }
STRATA_INLINE Floats fold_row(RowFloats lanes) { return lanes; }

// A factor for each of eight groups, or for each of their halves, to spread over the lanes of that group.
template <int kHalves>
struct GroupFactors {
  STRATA_INLINE void set(int half, Floats factors) {
    store(of[half], factors);
    asm("" : "+m"(of[half]));  // a splat from memory is free; a shuffle is not
  }
  STRATA_INLINE RowFloats spread(int g) const {
    return kHalves == 1 ? splat<Floats>(of[0][g]) : splat_two(of[0][g], of[kHalves - 1][g]);
  }

  float of[kHalves][8];
};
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

STRATA_INLINE Bytes negate(Bytes bytes, Bytes masks) { return (bytes ^ masks) - masks; }

}  // namespace strata
