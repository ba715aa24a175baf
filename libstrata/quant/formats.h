// Every weight format, defined once. Kernels know a format only through these structs.
//
// A block is cut into groups of 32 weights, and   weight = scale * (code - kZero) - minimum.
//   codes(block, g)             the 32 codes of group g, as bytes that wrap
//   scale(block, g, half)       the scale of its first or second 16 weights (the same if kSpan is 32)
//   minimum(block, g, half)     likewise, if kHasMinimum
// For a scale, g is one group's number. To get eight scales as lanes, it is kAllGroups where a block has
// eight groups, and else an EightRows.
#pragma once

#if defined(STRATA_GPU)
#include "gpu/lanes.h"
#else
#include "simd/simd.h"
#endif
// This takes STRATA_TABLE from either.
#include "codebooks.h"

namespace strata::quant {

#if defined(STRATA_GPU)
using Block = Address;
#else
using Block = const uint8_t*;
#endif

// ---- Fields of a block, for one group or for all

enum AllGroups { kAllGroups };

STRATA_INLINE int number(int g) { return g; }
STRATA_INLINE Ints number(AllGroups) { return widen_u8(0x0706050403020100); }
STRATA_INLINE int byte_of(uint64_t bytes, int g) { return uint8_t(bytes >> 8 * g); }
STRATA_INLINE Ints byte_of(uint64_t bytes, AllGroups) { return widen_u8(bytes); }
STRATA_INLINE int byte_at(Block b, int g) { return b[g]; }
STRATA_INLINE Ints byte_at(Block b, AllGroups) { return widen_u8(load<uint64_t>(b)); }
STRATA_INLINE int short_at(Block b, int g) { return load<uint16_t>(b + 2 * g); }
STRATA_INLINE Ints short_at(Block b, AllGroups) { return widen_u16(b); }
STRATA_INLINE int word_at(Block b, int g) { return load<int32_t>(b + 4 * g); }
STRATA_INLINE Ints word_at(Block b, AllGroups) { return load<Ints>(b); }

STRATA_INLINE float half_at(Block b, int) { return load_half(b); }

#if !defined(STRATA_GPU)
// Group g of the blocks at eight offsets.
struct EightRows {
  const int64_t* offsets;
  int g;
};

STRATA_INLINE Floats half_at(Block b, EightRows rows) {
  const auto halves = gather_shorts([&](int i) { return b + rows.offsets[i]; });
  return load_halves(&halves);
}
STRATA_INLINE Ints short_at(Block b, EightRows rows) {
  const auto shorts = gather_shorts([&](int i) { return b + rows.offsets[i] + 2 * rows.g; });
  return widen_u16(&shorts);
}
#endif

// The g-th field of `width` bits.
STRATA_INLINE auto field_of(int32_t word, int width, auto g) {
  return (word >> (number(g) * width)) & ((1 << width) - 1);
}

STRATA_INLINE int nibble_at(Block b, int g) { return b[g / 2] >> g % 2 * 4 & 15; }
STRATA_INLINE auto nibble_at(Block b, auto all) { return field_of(word_at(b, 0), 4, all); }

constexpr uint64_t packed(const int8_t (&bytes)[8]) {
  uint64_t all = 0;
  for (int i = 0; i < 8; ++i) all |= uint64_t(uint8_t(bytes[i])) << 8 * i;
  return all;
}

// Four codebook entries of eight bytes; index(i) picks the i-th.
STRATA_INLINE Bytes entries(const auto& table, auto index) {
  return join(table[index(0)], table[index(1)], table[index(2)], table[index(3)]);
}

#if !defined(STRATA_GPU)
// Signs in four fields of seven bits, of which field(i) is the i-th. An eighth bit makes their parity even.
STRATA_INLINE Bytes even_signs(auto field) { return entries(kEvenSigns, field); }
#endif

STRATA_INLINE Bytes signs_in(uint32_t word) {
  return even_signs([&](int i) { return word >> 7 * i & 127; });
}

// `kLowest` and `kHighest` bound code - kZero.
template <uint32_t id, int weights, int bytes, int lowest, int highest, int zero = 0, int span = 32>
struct Quantized {
  static constexpr uint32_t kId = id;
  static constexpr int kWeights = weights, kBytes = bytes, kLowest = lowest, kHighest = highest;
  static constexpr int kZero = zero, kSpan = span;
  static constexpr bool kHasMinimum = false;
  STRATA_INLINE static auto scale(Block b, auto g, int) { return half_at(b, g); }
};

// ---- Blocks with one scale

struct Q2_0 : Quantized<42, 64, 18, -1, 2, 1> {
  STRATA_INLINE static Bytes codes(Block b, int g) {
    const Ints bytes = widen_u8(load<uint64_t>(b + 2 + 8 * g)), twice = bytes | bytes << 12;
    return bits_as<Bytes>(twice | twice << 6) & 3;
  }
};

struct Q4_0 : Quantized<2, 32, 18, -8, 7, 8> {
  STRATA_INLINE static Bytes codes(Block b, int) { return nibbles(b + 2); }
};

struct Q4_1 : Quantized<3, 32, 20, 0, 15> {
  static constexpr bool kHasMinimum = true;
  STRATA_INLINE static Bytes codes(Block b, int) { return nibbles(b + 4); }
  STRATA_INLINE static auto minimum(Block b, auto g, int) { return -scale(b + 2, g, 0); }
};

struct Q5_0 : Quantized<6, 32, 22, -16, 15, 16> {
  STRATA_INLINE static Bytes codes(Block b, int) { return nibbles(b + 6) | (bit_masks(b + 2) & 16); }
};

struct Q5_1 : Quantized<7, 32, 24, 0, 31> {
  static constexpr bool kHasMinimum = true;
  STRATA_INLINE static Bytes codes(Block b, int g) { return Q5_0::codes(b + 2, g); }
  STRATA_INLINE static auto minimum(Block b, auto g, int) { return -scale(b + 2, g, 0); }
};

struct Q8_0 : Quantized<8, 32, 34, -128, 127> {
  STRATA_INLINE static Bytes codes(Block b, int) { return load<Bytes>(b + 2); }
};

struct IQ4_NL : Quantized<20, 32, 18, -127, 113> {
  static constexpr uint64_t kLow = packed({-127, -104, -83, -65, -49, -35, -22, -10});
  static constexpr uint64_t kHigh = packed({1, 13, 25, 38, 53, 69, 89, 113});
  STRATA_INLINE static Block indices(Block b, int) { return b + 2; }
  STRATA_INLINE static Bytes codes(Block b, int g) { return lookup(kLow, kHigh, nibbles(indices(b, g))); }
};

struct MXFP4 : Quantized<39, 32, 17, -12, 12> {
  static constexpr uint64_t kLow = packed({0, 1, 2, 3, 4, 6, 8, 12});  // twice their values
  static constexpr uint64_t kHigh = packed({0, -1, -2, -3, -4, -6, -8, -12});
  STRATA_INLINE static Block indices(Block b, int) { return b + 1; }
  STRATA_INLINE static Bytes codes(Block b, int g) { return lookup(kLow, kHigh, nibbles(indices(b, g))); }
  // 2 ** (byte - 128); the lowest two are subnormal.
  STRATA_INLINE static float scale(Block b, int, int) {
    return bits_as<float>(b[0] < 2 ? 0x200000 << b[0] : (b[0] - 1) << 23);
  }
#if !defined(STRATA_GPU)
  STRATA_INLINE static Floats scale(Block b, EightRows rows, int) {
    const Ints byte = short_at(b, rows) & 255, is_subnormal = (byte - 2) >> 31;
    return bits_as<Floats>(((byte + 1) << 21 & is_subnormal) | ((byte - 1) << 23 & (is_subnormal ^ -1)));
  }
#endif
};

// The same codes, under a scale of eight bits (E4M3) for each 16. A tensor's own scale is no part of it.
struct NVFP4 : Quantized<40, 64, 36, -12, 12, 0, 16> {
  STRATA_INLINE static Bytes codes(Block b, int g) {
    return swap_middle(lookup(MXFP4::kLow, MXFP4::kHigh, nibbles(b + 4 + 16 * g)));
  }
  STRATA_INLINE static auto scale(Block b, auto g, int half) {
    const auto byte = short_at(b, g) >> 8 * half & 255, exponent = byte >> 3 & 15;
    const auto is_normal = (exponent + 15) >> 4, is_number = ((byte ^ 127) + 255) >> 8;  // a NaN counts as 0
    const auto mantissa = ((byte & 7) | is_normal << 3) * is_number;
    return to_floats(mantissa << (exponent + 1 - is_normal)) * 0x1p-11f;
  }
};

// ---- K-quants

struct Q2_K : Quantized<10, 256, 84, 0, 3, 0, 16> {
  static constexpr bool kHasMinimum = true;
  STRATA_INLINE static Bytes codes(Block b, int g) { return bits_at(b + 16 + g / 4 * 32, g % 4 * 2, 2); }
  STRATA_INLINE static auto scale(Block b, auto g, int half) {
    return load_half(b + 80) * to_floats(short_at(b, g) >> 8 * half & 15);
  }
  STRATA_INLINE static auto minimum(Block b, auto g, int half) {
    return load_half(b + 82) * to_floats(short_at(b, g) >> (8 * half + 4) & 15);
  }
};

struct Q3_K : Quantized<11, 256, 110, -4, 3, 4, 16> {
  STRATA_INLINE static Bytes codes(Block b, int g) {
    return bits_at(b + 32 + g / 4 * 32, g % 4 * 2, 2) | bits(load<Bytes>(b), g, 1, 2);
  }
  STRATA_INLINE static auto scale(Block b, auto g, int half) {
    // Scale i has its low bits in nibble i / 8 of byte i % 8, and its high ones in pair i / 4 of byte i % 4.
    const Block s = b + 96 + half;
    const int32_t low = s[0] | s[2] << 8 | s[4] << 16 | s[6] << 24, high = s[8] | s[10] << 8;
    const auto n = number(g);
    const auto code = (low >> ((n & 3) * 8 + (n & 4)) & 15) | (high >> ((n & 1) * 8 + (n & 6)) & 3) << 4;
    return load_half(b + 108) * to_floats(code - 32);
  }
};

struct Q4_K : Quantized<12, 256, 144, 0, 15> {
  static constexpr bool kHasMinimum = true;
  STRATA_INLINE static Bytes codes(Block b, int g) {
    return bits(load_aligned<Bytes>(b + 16 + g / 2 * 32), g % 2 * 4, 4);
  }
  STRATA_INLINE static auto scale(Block b, auto g, int) { return factor(b, g, 0); }
  STRATA_INLINE static auto minimum(Block b, auto g, int) { return factor(b, g, 1); }

 private:
  struct Head {
    uint16_t halves[2];
    uint32_t firsts[2], last;
  };

  // Six bits each: the first four fill a byte's low bits, and the rest are a nibble and those bytes' high
  // bits.
  template <class G>
  STRATA_INLINE static auto factor(Block b, G g, int which) -> decltype(to_floats(number(g))) {
    const Head head = load_aligned<Head>(b);
    const uint32_t first = head.firsts[which], last = head.last >> 4 * which;
    const uint64_t rest = (last & 0x0f0f0f0f) | (first >> 2 & 0x30303030);
    return load_half(head.halves + which) * to_floats(byte_of((first & 0x3f3f3f3f) | rest << 32, g));
  }
};

struct Q5_K : Q4_K {
  static constexpr uint32_t kId = 13;
  static constexpr int kBytes = 176, kHighest = 31;
  STRATA_INLINE static Bytes codes(Block b, int g) {
    return Q4_K::codes(b + 32, g) | bits(load_aligned<Bytes>(b + 16), g, 1, 4);
  }
};

struct Q6_K : Quantized<14, 256, 210, -32, 31, 32, 16> {
  STRATA_INLINE static Bytes codes(Block b, int g) {
    return bits_at(b + g / 4 * 64 + g % 2 * 32, g / 2 % 2 * 4, 4) |
           bits_at(b + 128 + g / 4 * 32, g % 4 * 2, 2, 4);
  }
  STRATA_INLINE static auto scale(Block b, auto g, int half) {
    return load_half(b + 208) * to_floats(short_at(b + 192, g) << (24 - 8 * half) >> 24);
  }
};

// ---- Codebooks

struct IQ1_S : Quantized<19, 256, 50, -9, 9> {
  STRATA_INLINE static Bytes codes(Block b, int g) {
    const int high = short_at(b + 34, g);
    const Bytes lower =
        entries(kGridIQ1_S, [&](int i) { return b[2 + 4 * g + i] | (high >> 3 * i & 7) << 8; });
    const uint8_t raise = ~high >> 14 & 2;
    return lower + raise;
  }
  STRATA_INLINE static auto scale(Block b, auto g, int) {
    return load_half(b) * 0.125f * to_floats((short_at(b + 34, g) >> 11 & 14) + 1);
  }
};

STRATA_TABLE uint64_t kRaise[2] = {0x0202020202020202, 0};

struct IQ1_M : Quantized<29, 256, 56, -9, 9, 0, 16> {
  STRATA_INLINE static Bytes codes(Block b, int g) {
    const int high = short_at(b + 32, g);
    return entries(kGridIQ1_S, [&](int i) { return b[4 * g + i] | (high >> 4 * i & 7) << 8; }) +
           entries(kRaise, [&](int i) { return high >> (4 * i + 3) & 1; });
  }
  STRATA_INLINE static auto scale(Block b, auto g, int half) {
    // Each of four shorts holds two groups' scales in six bits each, and a nibble of the block's on top.
    const uint64_t s = load<uint64_t>(b + 48);
    const uint16_t d = (s >> 12 & 15) | (s >> 24 & 0xf0) | (s >> 36 & 0xf00) | (s >> 48 & 0xf000);
    const uint64_t bytes = (s & 0x003f003f003f003f) | (s << 2 & 0x3f003f003f003f00);
    return load_half(&d) * 0.125f * to_floats((byte_of(bytes, g) >> 3 * half & 7) * 2 + 1);
  }
};

struct IQ2_XXS : Quantized<16, 256, 66, -43, 43> {
  using Grid = decltype(kGridIQ2_XXS);
  STRATA_INLINE static Grid& own_grid() { return kGridIQ2_XXS; }
  template <class Table = Grid>
  STRATA_INLINE static Bytes codes(Block b, int g, const Table& grid = kGridIQ2_XXS) {
    const Block group = b + 2 + 8 * g;
    return negate(entries(grid, [&](int i) { return group[i]; }), signs_in(load<uint32_t>(group + 4)));
  }
  STRATA_INLINE static auto scale(Block b, auto g, int) {
    uint64_t tops = 0;
    STRATA_UNROLL for (int i = 0; i < 8; ++i) tops |= uint64_t(b[9 + 8 * i]) << 8 * i;
    return load_half(b) * 0.125f * to_floats(byte_of(tops, g) >> 3 | 1);
  }
};

struct IQ2_XS : Quantized<17, 256, 74, -43, 43, 0, 16> {
  using Grid = decltype(kGridIQ2_XS);
  STRATA_INLINE static Grid& own_grid() { return kGridIQ2_XS; }
  template <class Table = Grid>
  STRATA_INLINE static Bytes codes(Block b, int g, const Table& grid = kGridIQ2_XS) {
    return negate(entries(grid, [&](int i) { return short_at(b + 2, 4 * g + i) & 511; }),
                  even_signs([&](int i) { return b[3 + 8 * g + 2 * i] >> 1; }));
  }
  STRATA_INLINE static auto scale(Block b, auto g, int half) {
    return load_half(b) * 0.125f * to_floats((byte_at(b + 66, g) >> 4 * half & 15) * 2 + 1);
  }
};

struct IQ2_S : Quantized<22, 256, 82, -43, 43, 0, 16> {
  using Grid = decltype(kGridIQ2_S);
  STRATA_INLINE static Grid& own_grid() { return kGridIQ2_S; }
  template <class Table = Grid>
  STRATA_INLINE static Bytes codes(Block b, int g, const Table& grid = kGridIQ2_S) {
    return negate(gather_by_ten(grid, b + 2 + 4 * g, byte_at(b + 66, g)), bit_masks(b + 34 + 4 * g));
  }
  STRATA_INLINE static auto scale(Block b, auto g, int half) {
    return load_half(b) * 0.125f * to_floats((byte_at(b + 74, g) >> 4 * half & 15) * 2 + 1);
  }
};

struct IQ3_XXS : Quantized<18, 256, 98, -62, 62> {
  using Grid = decltype(kGridIQ3_XXS);
  STRATA_INLINE static Grid& own_grid() { return kGridIQ3_XXS; }
  template <class Table = Grid>
  STRATA_INLINE static Bytes codes(Block b, int g, const Table& grid = kGridIQ3_XXS) {
    return negate(bits_as<Bytes>(gather(grid, b + 2 + 8 * g)), signs_in(word_at(b + 66, g)));
  }
  STRATA_INLINE static auto scale(Block b, auto g, int) {
    return load_half(b) * 0.25f * to_floats((word_at(b + 66, g) >> 27 & 30) + 1);
  }
};

struct IQ3_S : Quantized<21, 256, 110, -15, 15> {
  using Grid = decltype(kGridIQ3_S);
  STRATA_INLINE static Grid& own_grid() { return kGridIQ3_S; }
  template <class Table = Grid>
  STRATA_INLINE static Bytes codes(Block b, int g, const Table& grid = kGridIQ3_S) {
    return negate_odd(gather_by_nine(grid, b + 2 + 8 * g, b + 66 + g), bit_masks(b + 74 + 4 * g));
  }
  STRATA_INLINE static auto scale(Block b, auto g, int) {
    return load_half(b) * to_floats(nibble_at(b + 106, g) * 2 + 1);
  }
};

struct IQ4_XS : Quantized<23, 256, 136, -127, 113> {
  static constexpr uint64_t kLow = IQ4_NL::kLow, kHigh = IQ4_NL::kHigh;
  STRATA_INLINE static Block indices(Block b, int g) { return b + 8 + 16 * g; }
  STRATA_INLINE static Bytes codes(Block b, int g) { return lookup(kLow, kHigh, nibbles(indices(b, g))); }
  STRATA_INLINE static auto scale(Block b, auto g, int) {
    return load_half(b) * to_floats((nibble_at(b + 4, g) | field_of(short_at(b, 1), 2, g) << 4) - 32);
  }
};

// ---- Floats: `eight` widens eight of them

template <uint32_t id, int bytes>
struct Unquantized {
  static constexpr uint32_t kId = id;
  static constexpr int kWeights = 1, kBytes = bytes;
};

struct F32 : Unquantized<0, 4> {
  STRATA_INLINE static Floats eight(Block b) { return load<Floats>(b); }
};

struct F16 : Unquantized<1, 2> {
  STRATA_INLINE static Floats eight(Block b) { return load_halves(b); }
};

struct BF16 : Unquantized<30, 2> {
  STRATA_INLINE static Floats eight(Block b) { return bits_as<Floats>(widen_u16(b) << 16); }
};

// ---- For kernels

template <class F>
concept IsQuantized = F::kWeights > 1;

// These have own_grid(), a codebook that is small enough to copy, and codes() can take such a copy.
template <class F>
concept HasGrid = requires { typename F::Grid; };

template <class... F>
constexpr int grid_bytes_among(uint32_t id) {
  return ((id == F::kId ? sizeof(typename F::Grid) : 0) + ...);
}

constexpr int grid_bytes(uint32_t id) { return grid_bytes_among<IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S>(id); }

STRATA_EVERYWHERE bool is_quantized(uint32_t id) {
  return id != F32::kId && id != F16::kId && id != BF16::kId;
}

// Calls visit(format) with the struct of this id. Returns false if there is none.
STRATA_INLINE bool with_format(uint32_t id, auto visit) {
#define STRATA_CASE(F) \
  case F::kId:         \
    return visit(F{}), true
  switch (id) {
    STRATA_CASE(F32);
    STRATA_CASE(F16);
    STRATA_CASE(BF16);
    STRATA_CASE(Q2_0);
    STRATA_CASE(Q4_0);
    STRATA_CASE(Q4_1);
    STRATA_CASE(Q5_0);
    STRATA_CASE(Q5_1);
    STRATA_CASE(Q8_0);
    STRATA_CASE(Q2_K);
    STRATA_CASE(Q3_K);
    STRATA_CASE(Q4_K);
    STRATA_CASE(Q5_K);
    STRATA_CASE(Q6_K);
    STRATA_CASE(IQ1_S);
    STRATA_CASE(IQ1_M);
    STRATA_CASE(IQ2_XXS);
    STRATA_CASE(IQ2_XS);
    STRATA_CASE(IQ2_S);
    STRATA_CASE(IQ3_XXS);
    STRATA_CASE(IQ3_S);
    STRATA_CASE(IQ4_NL);
    STRATA_CASE(IQ4_XS);
    STRATA_CASE(MXFP4);
    STRATA_CASE(NVFP4);
  }
#undef STRATA_CASE
  return false;
}

// A group's codes as code - kZero + kBias.
template <class F, int kBias>
STRATA_INLINE Bytes biased_codes(Block b, int g) {
  return F::codes(b, g) + uint8_t(kBias - F::kZero);
}

// Up to eight floats, with zeros after them.
template <class F>
STRATA_INLINE Floats some_floats(Block b, int64_t count) {
  if (count >= 8) return F::eight(b);
  uint8_t padded[8 * F::kBytes] = {};
  if (count > 0) memcpy(padded, b, count * F::kBytes);
  return F::eight(padded);
}

}  // namespace strata::quant
