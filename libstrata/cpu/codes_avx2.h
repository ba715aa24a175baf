// Faster codes for AVX2. Each transposes a band while it is still packed, or has no need to.
#pragma once

#include <array>

#include "cpu/codes_x86.h"

namespace strata::cpu {

// ---- K-quants, each of whose codes is made of the bytes at one place in several slots of 32

// The slots begin at byte kFirst. Each is transposed just before its first use, which is by group kUses[i].
template <class F, int kBias, int kFirst, int... kUses>
class SlotCodes {
 public:
  STRATA_INLINE SlotCodes(Block block, const Band& band) : block_(block), band_(band) {}

  STRATA_INLINE void get(int g, int, Ints* quads) {
    constexpr int kUse[] = {kUses...};
    STRATA_UNROLL for (int slot = 0; slot < kSlots; ++slot) {
      if (g != kUse[slot]) continue;
      Ints words[8];
      load_columns(block_ + kFirst + 32 * slot, band_, words);
      load_columns(block_ + kFirst + 32 * slot + 16, band_, words + 4);
      STRATA_UNROLL for (int q = 0; q < 8; ++q) store(quads_[q] + 32 + 32 * slot, words[q]);
    }
    STRATA_UNROLL for (int q = 0; q < 8; ++q) quads[q] =
        Ints(quant::biased_codes<F, kBias>(quads_[q] + 32 - kFirst, g));
  }

 private:
  static constexpr int kSlots = sizeof...(kUses);

  Block block_;
  const Band& band_;
  // Blocks of the format, whose slots are aligned, and hold one quad of every row.
  alignas(32) uint8_t quads_[8][32 + 32 * kSlots];
};

#define STRATA_SLOTS(F, ...)                                                    \
  template <int kBias>                                                          \
  struct BandCodes<quant::F, kBias> : SlotCodes<quant::F, kBias, __VA_ARGS__> { \
    using BandCodes::SlotCodes::SlotCodes;                                      \
  }
STRATA_SLOTS(Q2_K, 16, 0, 4);
STRATA_SLOTS(Q3_K, 0, 0, 0, 4);
STRATA_SLOTS(Q4_K, 16, 0, 2, 4, 6);
STRATA_SLOTS(Q5_K, 16, 0, 0, 2, 4, 6);
STRATA_SLOTS(Q6_K, 0, 0, 1, 4, 5, 0, 4);
#undef STRATA_SLOTS

template <int kBias>
struct BandCodes<quant::Q8_0, kBias> {
  STRATA_INLINE void get(int, int, Ints* quads) const {
    load_columns(block + 2, band, quads);
    load_columns(block + 18, band, quads + 4);
    STRATA_UNROLL for (int q = 0; q < 8; ++q) quads[q] = Ints(Bytes(quads[q]) + uint8_t(kBias));
  }

  Block block;
  const Band& band;
};

// ---- Formats whose codes are a table's entries, picked by the nibbles of 16 bytes

template <class F, int kBias>
  requires requires { F::indices(nullptr, 0); }
struct BandCodes<F, kBias> {
  STRATA_INLINE void get(int g, int, Ints* quads) const {
    using Longs [[gnu::vector_size(32)]] = uint64_t;
    const Bytes table = Bytes(Longs{F::kLow, F::kHigh, F::kLow, F::kHigh}) + uint8_t(kBias);
    Ints words[4];
    load_columns(F::indices(block, g), band, words);
    STRATA_UNROLL for (int q = 0; q < 8; ++q) {
      quads[q] = Ints(_mm256_shuffle_epi8(__m256i(table), __m256i(bits(Bytes(words[q % 4]), q / 4 * 4, 4))));
    }
  }

  Block block;
  const Band& band;
};

// ---- Q2_0, in which one shift of a word gives every fourth of its 16 codes

template <>
inline constexpr bool kStridedQuads<quant::Q2_0> = true;

template <int kBias>
struct BandCodes<quant::Q2_0, kBias> {
  STRATA_INLINE BandCodes(Block block, const Band& band) { load_columns(block + 2, band, words); }

  STRATA_INLINE void get(int g, int, Ints* quads) const {
    STRATA_UNROLL for (int q = 0; q < 8; ++q) {
      quads[q] = Ints(bits(Bytes(words[2 * g + q / 4]), q % 4 * 2, 2) + uint8_t(kBias - quant::Q2_0::kZero));
    }
  }

  Ints words[4];
};

// ---- Codebooks, whose entries are fetched straight into their rows' lanes

// kBias + or - each byte, by the four bits of its lane's signs that begin at bit 4 * q.
template <int kBias>
STRATA_INLINE Ints with_signs(Ints magnitudes, Ints signs, int q) {
  using Words [[gnu::vector_size(32)]] = uint32_t;
  const Ints byte = Ints{0, 4, 8, 12, 0, 4, 8, 12} * 0x01010101;
  const Words bit = Words(_mm256_shuffle_epi8(__m256i(signs >> 4 * q), __m256i(byte))) & 0x08040201;
  const Words carried = bit + 0x787c7e7f;  // each byte is negative if its bit was set, and else positive
  return Ints(Bytes(_mm256_sign_epi8(__m256i(magnitudes), __m256i(carried))) + uint8_t(kBias));
}

// Lane r is the word at address(r).
STRATA_INLINE Ints gather_words(auto address) {
  auto at = [&](int r) { return _mm256_set1_ps(load<float>(address(r))); };
  auto four = [&](int r) {
    return _mm256_blend_ps(_mm256_blend_ps(at(r), at(r + 1), 0x22),
                           _mm256_blend_ps(at(r + 2), at(r + 3), 0x88), 0xcc);
  };
  return Ints(_mm256_blend_ps(four(0), four(4), 0xf0));
}

// A word of signs for each group.
struct SignWords {
  STRATA_INLINE SignWords(Block from, const Band& band) {
    load_columns(from, band, of);
    load_columns(from + 16, band, of + 4);
  }

  Ints of[8];
};

// Makes the compiler read indices back with loads, which cost less than taking them from registers.
STRATA_INLINE void keep_in_memory(auto& indices) { asm("" : "+m"(indices)); }

template <int kBias>
struct BandCodes<quant::IQ2_S, kBias> {
  STRATA_INLINE BandCodes(Block block, const Band& band) : signs(block + 34, band) {
    using Shorts [[gnu::vector_size(32)]] = uint16_t;
    constexpr Shorts kLane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    STRATA_UNROLL for (int i = 0; i < 16; ++i) {
      const Block row = block + band.offsets[i / 2];
      const Shorts low = Shorts(_mm256_cvtepu8_epi16(load<__m128i>(row + 2 + i % 2 * 16)));
      const __m256i highs = _mm256_set1_epi32(load<int32_t>(row + 66 + i % 2 * 4));
      const Shorts high = Shorts(_mm256_shuffle_epi8(highs, __m256i(kLane / 4 | 0x8000)));
      store(indices[i / 2] + i % 2 * 16, low | (high * (256 >> kLane % 4 * 2) & 0x300));
    }
    keep_in_memory(indices);
  }

  STRATA_INLINE void get(int g, int, Ints* quads) const {
    STRATA_UNROLL for (int q = 0; q < 8; q += 2) {
      auto entry = [&](int r) { return quant::kGridIQ2_S[indices[r][4 * g + q / 2]]; };
      const __m256 a = __m256(join(entry(0), entry(1), entry(4), entry(5)));
      const __m256 b = __m256(join(entry(2), entry(3), entry(6), entry(7)));
      quads[q] = with_signs<kBias>(Ints(_mm256_shuffle_ps(a, b, 0x88)), signs.of[g], q);
      quads[q + 1] = with_signs<kBias>(Ints(_mm256_shuffle_ps(a, b, 0xdd)), signs.of[g], q + 1);
    }
  }

  SignWords signs;
  alignas(32) uint16_t indices[8][32];
};

template <int kBias>
struct BandCodes<quant::IQ3_XXS, kBias> {
  STRATA_INLINE BandCodes(Block block, const Band& band) : block(block), band(band), signs(block + 66, band) {
    for (Ints& words : signs.of) words = Ints(with_even_parity(words));
  }

  STRATA_INLINE void get(int g, int, Ints* quads) const {
    STRATA_UNROLL for (int q = 0; q < 8; ++q) {
      auto entry = [&](int r) { return quant::kGridIQ3_XXS + block[band.offsets[r] + 2 + 8 * g + q]; };
      quads[q] = with_signs<kBias>(gather_words(entry), signs.of[g], q);
    }
  }

  Block block;
  const Band& band;
  SignWords signs;
};

template <int kBias>
struct BandCodes<quant::IQ3_S, kBias> {
  STRATA_INLINE BandCodes(Block block, const Band& band) : signs(block + 74, band) {
    STRATA_UNROLL for (int i = 0; i < 16; ++i) {
      const Block row = block + band.offsets[i / 2];
      const __m256i low = load<__m256i>(row + 2 + i % 2 * 32);
      const __m256i high = __m256i(bit_masks(row + 66 + i % 2 * 4) & 1);
      store(indices[i / 2] + i % 2 * 32, _mm256_unpacklo_epi8(low, high));
      store(indices[i / 2] + i % 2 * 32 + 16, _mm256_unpackhi_epi8(low, high));
    }
    keep_in_memory(indices);
  }

  STRATA_INLINE void get(int g, int, Ints* quads) const {
    const int place =
        g / 4 * 32 + g % 2 * 16 + g / 2 % 2 * 8;  // unpacking swaps the middle two of four groups
    STRATA_UNROLL for (int q = 0; q < 8; ++q) {
      auto entry = [&](int r) { return &kGrid[indices[r][place + q]]; };
      quads[q] = with_signs<kBias>(gather_words(entry), signs.of[g], q);
    }
  }

  static constexpr auto kGrid = [] {
    std::array<uint32_t, 512> grid{};
    for (int i = 0; i < 512; ++i) grid[i] = quant::kGridIQ3_S[i % 256] >> i / 256 * 4 & 0x0f0f0f0f;
    return grid;
  }();

  SignWords signs;
  alignas(32) uint16_t indices[8][64];
};

}  // namespace strata::cpu
