// The SIMD layer that quant/formats.h is written over, for one GPU thread: a group's 32 codes are eight
// registers. simd/x86.h documents each function. Loads may read up to four bytes past their end.
#pragma once

#include <bit>
#include <concepts>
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
  STRATA_OPERATOR(|)
  STRATA_OPERATOR(<<)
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

// An address in three parts. The compiler knows the low bits of most offsets, so it works out a block's
// alignment once for all of its fields. `ahead` is a multiple of four, so that holds for a whole loop.
struct Address {
  STRATA_INLINE Address(const void* base, int offset = 0, int ahead = 0)
      : base(static_cast<const uint8_t*>(base)), offset(offset), ahead(ahead) {}
  STRATA_INLINE operator const uint8_t*() const { return base + offset + ahead; }
  template <std::integral T>
  STRATA_INLINE Address operator+(T more) const {
    return {base, offset + int(more), ahead};
  }

  const uint8_t* base;
  int offset, ahead;
};

// Most blocks are aligned to two bytes at best, so anything wider is pieced together from aligned words. For
// the same work it can start at any bit.
template <class T>
STRATA_INLINE T load(Address from, int bit = 0) {
  if constexpr (sizeof(T) < 4) {
    return *reinterpret_cast<const T*>(static_cast<const uint8_t*>(from));
  } else {
    const int offset = from.offset + (bit >> 3);
    const uint8_t* near = from.base + (offset & 3);
    const uint32_t address = uint32_t(reinterpret_cast<uintptr_t>(near));
    const auto* aligned = reinterpret_cast<const uint32_t*>(near - address % 4 + (offset & ~3) + from.ahead);
    struct {
      uint32_t at[sizeof(T) / 4];
    } words;
    STRATA_UNROLL for (int i = 0; i < int(sizeof(T) / 4); ++i) words.at[i] =
        __funnelshift_r(aligned[i], aligned[i + 1], 8 * address + (bit & 7));
    return bits_as<T>(words);
  }
}

// On a GPU, a block whose size is a multiple of 16 bytes starts at one.
template <class T>
STRATA_INLINE T load_aligned(const void* from) {
  struct {
    Quad at[sizeof(T) / 16];
  } quads;
  STRATA_UNROLL for (int i = 0; i < int(sizeof(T) / 16); ++i) quads.at[i] = static_cast<const Quad*>(from)[i];
  return bits_as<T>(quads);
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

// The entry that the i-th byte of `low` numbers, with that of `high` above it. A Codebook has its own.
template <class T>
STRATA_INLINE T entry_at(const T* table, uint32_t low, int i) {
  return table[pick_bytes(low, 0, 0x4440 + i)];
}
template <class T>
STRATA_INLINE T entry_at(const T* table, uint32_t low, uint32_t high, int i) {
  return table[pick_short(low, high, i)];
}

// These formats wait for their loads, so indices are read as words.
STRATA_INLINE Ints gather(const auto& table, Address index) {
  const uint64_t all = load<uint64_t>(index);
  return Ints::of([&](int i) { return entry_at(table, uint32_t(all >> i / 4 * 32), i % 4); });
}

// Here the table has all 512 entries.
STRATA_INLINE Bytes gather_by_nine(const auto& table, Address index, Address ninths) {
  const uint64_t all = load<uint64_t>(index);
  return Bytes::of([&](int i) {
    const uint32_t high = (*ninths >> i / 4 * 4 & 15) * 0x204081 & kEachByte;
    return entry_at(table, uint32_t(all >> i / 4 * 32), high, i % 4);
  });
}

STRATA_INLINE Bytes join(uint64_t a, uint64_t b, uint64_t c, uint64_t d) {
  const uint64_t parts[4] = {a, b, c, d};
  return Bytes::of([&](int i) { return uint32_t(parts[i / 2] >> i % 2 * 32); });
}

// A product lays copies of a byte six bits apart, which brings a pair of its bits to the bottom of each byte.
STRATA_INLINE uint32_t spread_pairs(uint32_t byte) {
  return ((byte & 0x33) * 0x1001 | (byte & 0xcc) * 0x40040) & 0x03030303;
}

STRATA_INLINE Bytes gather_by_ten(const auto& table, Address index, uint32_t highs) {
  const uint32_t low = load<uint32_t>(index), high = spread_pairs(highs);
  auto entry = [&](int i) { return entry_at(table, low, high, i); };
  return join(entry(0), entry(1), entry(2), entry(3));
}

// They remember their packed form, in which they are quicker to look up.
struct Nibbles : Bytes {
  Quad packed;
};

STRATA_INLINE Nibbles nibbles(Address from) {
  const Quad quad = load<Quad>(from);
  return {Bytes::of([&](int i) { return quad.word[i % 4] >> i / 4 * 4; }) & 15, quad};
}

STRATA_INLINE Bytes lookup(uint64_t low, uint64_t high, const Nibbles& index) {
  return Bytes::of([&](int i) {
    const uint32_t word = index.packed.word[i % 4], within = word & 0x77777777;
    const uint32_t sides = (word >> 1 & 0x44444444) | in_register(0x32103210);
    auto four = [&](int shift) {
      auto from = [&](uint64_t half) {
        return pick_bytes(in_register(uint32_t(half)), uint32_t(half >> 32), within >> shift);
      };
      return pick_bytes(from(low), from(high), sides >> shift);
    };
    return pick_bytes(four(0), four(16), i < 4 ? 0x6420 : 0x7531);
  });
}

STRATA_INLINE Bytes swap_middle(Bytes bytes) {
  return Bytes::of([&](int i) { return bytes.word[i / 2 == 1 ? i + 2 : i / 2 == 2 ? i - 2 : i]; });
}

// A product lays copies of a byte nine bits apart, which brings four of its bits to the tops of bytes.
STRATA_INLINE Bytes bit_masks(Address from) {
  const uint32_t bits = load<uint32_t>(from);
  return Bytes::of([&](int i) {
    return spread_tops(pick_bytes(bits, 0, 0x4440 + i / 2) * (i % 2 ? 0x08040201 : 0x80402010), true);
  });
}

// As in formats.h, but without a table. Copies of a field fit seven bits apart.
STRATA_INLINE Bytes even_signs(auto field) {
  return Bytes::of([&](int i) {
    const uint32_t seven = field(i / 2);
    return spread_tops(i % 2 ? seven * 0x20408 + (uint32_t(__popc(seven)) << 31) : seven * 0x10204080, false);
  });
}

STRATA_INLINE Bytes bits(Bytes bytes, int from, int width, int to = 0) {
  return Bytes::of([&](int i) { return __funnelshift_r(bytes.word[i], bytes.word[i], from - to); }) &
         uint8_t(((1 << width) - 1) << to);
}

// It may read the byte before, if `to` is above `from`.
STRATA_INLINE Bytes bits_at(Address bytes, int from, int width, int to = 0) {
  return load<Bytes>(bytes, from - to) & uint8_t(((1 << width) - 1) << to);
}

// As negate(), for bytes that are all odd.
STRATA_INLINE Bytes negate_odd(Bytes bytes, Bytes masks) {
  return Bytes::of([&](int i) { return bytes.word[i] ^ (masks.word[i] & ~kEachByte); });
}

// No byte is zero, so taking one from it cannot borrow. A mask is 255 times that one, and so a product, which
// leaves the busier integer unit alone, gives it back. The complement comes last, to merge with the caller's.
STRATA_INLINE Bytes negate(Bytes bytes, Bytes masks) {
  return Bytes::of([&](int i) { return (bytes.word[i] + masks.word[i] * kEachByte) ^ masks.word[i]; });
}

}  // namespace strata
