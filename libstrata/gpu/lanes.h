// The SIMD layer that quant/formats.h is written over, for one GPU thread: a group's 32 codes are eight
// registers. simd/x86.h documents each function. Loads may read up to four bytes past their end.
#pragma once

#include <bit>
#include <type_traits>

#include "gpu/vendor/device.h"

namespace strata {

template <class T>
struct Eight {
  T lane[8];

  STRATA_INLINE static Eight of(auto value) {
    Eight made;
    STRATA_UNROLL for (int i = 0; i < 8; ++i) made.lane[i] = value(i);
    return made;
  }

#define STRATA_OPERATOR(op)                                   \
  STRATA_INLINE friend Eight operator op(Eight a, Eight b) {  \
    return of([&](int i) { return a.lane[i] op b.lane[i]; }); \
  }                                                           \
  STRATA_INLINE friend Eight operator op(Eight a, T b) {      \
    return of([&](int i) { return a.lane[i] op b; });         \
  }
  STRATA_OPERATOR(+)
  STRATA_OPERATOR(&)
  STRATA_OPERATOR(|)
  STRATA_OPERATOR(<<)
  STRATA_OPERATOR(>>)
#undef STRATA_OPERATOR
};

using Ints = Eight<int32_t>;
using Floats = Eight<float>;

constexpr uint32_t kEachByte = 0x01010101;

struct Bytes {
  uint32_t word[8];

  STRATA_INLINE static Bytes of(auto value) { return bits_as<Bytes>(Eight<uint32_t>::of(value)); }
  STRATA_INLINE friend Bytes operator|(Bytes a, Bytes b) {
    return of([&](int i) { return a.word[i] | b.word[i]; });
  }
  STRATA_INLINE friend Bytes operator&(Bytes a, uint8_t b) {
    return of([&](int i) { return a.word[i] & b * kEachByte; });
  }
  STRATA_INLINE friend Bytes operator+(Bytes a, Bytes b) {
    constexpr uint32_t kLow = 0x7f7f7f7f;  // keeps carries inside their bytes
    return of(
        [&](int i) { return ((a.word[i] & kLow) + (b.word[i] & kLow)) ^ ((a.word[i] ^ b.word[i]) & ~kLow); });
  }
  STRATA_INLINE friend Bytes operator+(Bytes a, uint8_t b) {
    return a + of([&](int) { return b * kEachByte; });
  }
};

// Blocks are aligned to two bytes at best, so anything wider is pieced together from aligned words.
template <class T>
STRATA_INLINE T load(const void* from) {
  if constexpr (sizeof(T) < 4) {
    return *static_cast<const T*>(from);
  } else {
    const uint32_t skew = uint32_t(reinterpret_cast<uintptr_t>(from)) & 3;
    const auto* aligned = reinterpret_cast<const uint32_t*>(static_cast<const uint8_t*>(from) - skew);
    struct {
      uint32_t at[sizeof(T) / 4];
    } words;
    STRATA_UNROLL for (int i = 0; i < int(sizeof(T) / 4); ++i) words.at[i] =
        __funnelshift_r(aligned[i], aligned[i + 1], 8 * skew);
    return bits_as<T>(words);
  }
}

template <class V>
STRATA_INLINE V splat(auto value) {
  return V::of([&](int) { return value; });
}

STRATA_INLINE float to_floats(int value) { return float(value); }
STRATA_INLINE float load_half(const void* from) { return float(bits_as<Half>(load<uint16_t>(from))); }

STRATA_INLINE Ints widen_u8(uint64_t bytes) {
  return Ints::of([&](int i) { return uint8_t(bytes >> 8 * i); });
}

STRATA_INLINE Ints widen_u16(const void* from) {
  const Quad quad =
      reinterpret_cast<uintptr_t>(from) % 16 ? load<Quad>(from) : *static_cast<const Quad*>(from);
  return Ints::of([&](int i) { return uint16_t(quad.word[i / 2] >> i % 2 * 16); });
}

STRATA_INLINE Floats load_halves(const void* from) {
  const Ints halves = widen_u16(from);
  return Floats::of([&](int i) { return float(bits_as<Half>(uint16_t(halves.lane[i]))); });
}

STRATA_INLINE Floats gather_halves(auto address) {
  return Floats::of([&](int i) { return load_half(address(i)); });
}

STRATA_INLINE Ints gather(const uint32_t* table, const uint8_t* index) {
  return Ints::of([&](int i) { return table[index[i]]; });
}

STRATA_INLINE Bytes join(uint64_t a, uint64_t b, uint64_t c, uint64_t d) {
  const uint64_t parts[4] = {a, b, c, d};
  return Bytes::of([&](int i) { return uint32_t(parts[i / 2] >> i % 2 * 32); });
}

// They remember their packed form, in which they are quicker to look up.
struct Nibbles : Bytes {
  Quad packed;
};

STRATA_INLINE Nibbles nibbles(const void* from) {
  const Quad quad = load<Quad>(from);
  return {Bytes::of([&](int i) { return quad.word[i % 4] >> i / 4 * 4; }) & 15, quad};
}

STRATA_INLINE Bytes lookup(uint64_t low, uint64_t high, const Nibbles& index) {
  return Bytes::of([&](int i) {
    const uint32_t word = index.packed.word[i % 4], within = word & 0x77777777,
                   sides = (word >> 1 & 0x44444444) | 0x32103210;
    auto four = [&](int shift) {
      auto from = [&](uint64_t half) {
        return pick_bytes(uint32_t(half), uint32_t(half >> 32), within >> shift);
      };
      return pick_bytes(from(low), from(high), sides >> shift);
    };
    return pick_bytes(four(0), four(16), i < 4 ? 0x6420 : 0x7531);
  });
}

STRATA_INLINE Bytes bit_masks(const void* from) {
  const uint32_t bits = load<uint32_t>(from);
  return Bytes::of([&](int i) {
    return (pick_bytes(bits >> i % 2 * 4 & 15 * kEachByte, 0, 0x4440 + i / 2) * 0x204081 & kEachByte) * 255;
  });
}

STRATA_INLINE Bytes bits(Bytes bytes, int from, int width, int to = 0) {
  return Bytes::of([&](int i) { return __funnelshift_r(bytes.word[i], bytes.word[i], from - to); }) &
         uint8_t(((1 << width) - 1) << to);
}

// No byte is zero, so adding one to its complement cannot carry. A mask is 255 times that one, and so a
// product, which leaves the busier integer unit alone, gives it back.
STRATA_INLINE Bytes negate(Bytes bytes, Bytes masks) {
  return Bytes::of([&](int i) { return (bytes.word[i] ^ masks.word[i]) + masks.word[i] * 0xfefefeff; });
}

}  // namespace strata
