// Faster codes for AVX-512.
//
// Fetching codebook entries one by one takes longer than all the rest of a product. So they are looked up by
// permutes, 32 at once, in tables that hold an entry in 16 bits.
#pragma once

#include <cpuid.h>

#include "cpu/codes_x86.h"

namespace strata::cpu {

// Its bytes are transposed while each still holds two codes, which are of neighbouring groups.
template <int kBias>
struct BandCodes<quant::Q4_K, kBias> {
  STRATA_INLINE void get(int g, int, WideInts* quads) const {
    WideInts words[8];
    load_columns(block + 16 + 16 * g, band, words);
    load_columns(block + 32 + 16 * g, band, words + 4);
    STRATA_UNROLL for (int q = 0; q < 16; ++q) quads[q] =
        WideInts((WideBytes(words[q % 8] >> q / 8 * 4) & 15) + uint8_t(kBias));
  }

  Block block;
  const Band& band;
};

// table[index] in each of 32 lanes. bit(n) is the mask of bit n of the indices, for those above the eighth.
template <int kEntries>
STRATA_INLINE __m512i look_up(const uint16_t* table, __m512i low, auto bit) {
  if constexpr (kEntries == 64) {
    return _mm512_permutex2var_epi16(load<__m512i>(table), low, load<__m512i>(table + 32));
  } else {
    constexpr int kHalf = kEntries / 2;
    const __mmask32 upper = kHalf < 256 ? _mm512_test_epi16_mask(low, _mm512_set1_epi16(kHalf))
                                        : __mmask32(bit(std::countr_zero(unsigned(kHalf))));
    return _mm512_mask_blend_epi16(upper, look_up<kHalf>(table, low, bit),
                                   look_up<kHalf>(table + kHalf, low, bit));
  }
}

// A block as entries of kLength fields, each the number of one of `kLevels`, and a sign for each weight.
// An entry's even fields lie in its low byte, and its odd ones in its high byte.
template <int kLength, uint64_t kLevels, int kBias>
struct Entries {
  __m512i words[8 / kLength];
  uint64_t signs[4];

  STRATA_INLINE WideBytes at(int g, int) const {
    using Words [[gnu::vector_size(64)]] = uint16_t;
    constexpr Words kLane = {0,  1,  2,  3,  4,  5,  6,  7,  8,  9,  10, 11, 12, 13, 14, 15,
                             16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31};
    constexpr uint16_t kBits = 16 / kLength, kLanesEach = kLength / 2;
    const uint16_t first = uint16_t(g % kLength * 32 / kLength);
    const Words source = kLane / kLanesEach + first;
    const Words repeated = Words(_mm512_permutexvar_epi16(__m512i(source), words[g / kLength]));
    const __m512i fields =
        __m512i(WideBytes(repeated >> kLane % kLanesEach * kBits) & uint8_t((1 << kBits) - 1));
    const WideBytes levels = WideBytes(_mm512_set1_epi64(kLevels));
    const __m512i positive = _mm512_shuffle_epi8(__m512i(uint8_t(kBias) + levels), fields);
    return WideBytes(
        _mm512_mask_shuffle_epi8(positive, signs[g / 2], __m512i(uint8_t(kBias) - levels), fields));
  }

  STRATA_INLINE static __m512i widen(const void* bytes) { return _mm512_cvtepu8_epi16(load<__m256i>(bytes)); }
  STRATA_INLINE void set_signs(Bytes all) {
    store(signs, all);
    asm("" : "+m"(signs));  // a mask loads from memory for less than it takes to extract
  }
};

// Formats whose codes are a table's entries, picked by the nibbles of 16 bytes. The bias goes into the table.
template <class F, int kBias>
  requires requires { F::indices(nullptr, 0); }
struct RowCodes<F, kBias> {
  STRATA_INLINE explicit RowCodes(quant::Block blocks) : blocks(blocks) {}

  STRATA_INLINE WideBytes at(int g, int end) const {
    constexpr unsigned kGroups = F::kWeights / 32;
    auto bytes = [&](int i) {
      return load<__m128i>(F::indices(blocks + i / kGroups * F::kBytes, i % kGroups));
    };
    __m512i both = _mm512_maskz_broadcast_i32x4(0xffff, bytes(g));
    if (g + 1 < end) both = _mm512_mask_broadcast_i32x4(both, 0xff00, bytes(g + 1));
    using Longs [[gnu::vector_size(64)]] = uint64_t;
    const WideBytes indices = WideBytes(Longs(both) >> Longs{0, 0, 4, 4, 0, 0, 4, 4}) & 15;
    const Longs table = {F::kLow, F::kHigh, F::kLow, F::kHigh, F::kLow, F::kHigh, F::kLow, F::kHigh};
    return WideBytes(_mm512_shuffle_epi8(__m512i(WideBytes(table) + uint8_t(kBias)), __m512i(indices)));
  }

  quant::Block blocks;
};

inline constexpr auto kNoHighBits = [](int) { return 0u; };

template <int kBias>
struct RowCodes<quant::IQ2_XXS, kBias> : Entries<8, quant::kLevelsIQ2_XXS, kBias> {
  STRATA_INLINE explicit RowCodes(quant::Block b) {
    using Dwords [[gnu::vector_size(64)]] = int32_t;
    const Dwords both = load<Dwords>(b + 2);
    const Ints indices = __builtin_shufflevector(both, both, 0, 2, 4, 6, 8, 10, 12, 14);
    this->words[0] = look_up<256>(quant::kWordsIQ2_XXS, this->widen(&indices), kNoHighBits);
    this->set_signs(with_even_parity(__builtin_shufflevector(both, both, 1, 3, 5, 7, 9, 11, 13, 15)));
  }
};

template <int kBias>
struct RowCodes<quant::IQ2_XS, kBias> : Entries<8, quant::kLevelsIQ2_XS, kBias> {
  STRATA_INLINE explicit RowCodes(quant::Block b) {
    const __m512i both = load<__m512i>(b + 2);
    this->words[0] = look_up<512>(quant::kWordsIQ2_XS, both,
                                  [&](int) { return _mm512_test_epi16_mask(both, _mm512_set1_epi16(256)); });
    this->set_signs(with_parity(Bytes(_mm512_maskz_cvtepi16_epi8(~0u, _mm512_srli_epi16(both, 9)))));
  }
};

template <int kBias>
struct RowCodes<quant::IQ2_S, kBias> : Entries<8, quant::kLevelsIQ2_S, kBias> {
  STRATA_INLINE explicit RowCodes(quant::Block b) {
    this->words[0] = look_up<1024>(quant::kWordsIQ2_S, this->widen(b + 2), [&](int bit) {
      return _pext_u64(load<uint64_t>(b + 66), 0x5555555555555555ull << (bit - 8));
    });
    STRATA_UNROLL for (int i = 0; i < 4; ++i) this->signs[i] = load<uint64_t>(b + 34 + 8 * i);
  }
};

// Intel's permutes of words are slow, and from the cores with AMX on its gathers are not. There the largest
// codebook is read 1.5 times as fast by gathers.
struct GatheredIQ2_S : quant::IQ2_S {};

inline bool gathers_are_fast() {
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d >> 24 & 1);
}

template <int kBias>
struct RowCodes<GatheredIQ2_S, kBias> {
  STRATA_INLINE explicit RowCodes(quant::Block b) : b(b) {}

  STRATA_INLINE WideBytes at(int g, int) const {
    const Ints high = splat<Ints>(load<int32_t>(b + 66 + g)) << 8 >> Ints{0, 2, 4, 6, 8, 10, 12, 14} & 0x300;
    const __m512i bias = _mm512_set1_epi8(kBias),
                  magnitudes = _mm512_mask_i32gather_epi64(
                      _mm512_setzero_si512(), 0xff, __m256i(widen_u8(load<uint64_t>(b + 2 + 4 * g)) | high),
                      quant::kGridIQ2_S, 8);
    return WideBytes(_mm512_mask_sub_epi8(_mm512_add_epi8(bias, magnitudes), load<uint64_t>(b + 34 + 4 * g),
                                          bias, magnitudes));
  }

  quant::Block b;
};

template <int kBias>
struct RowCodes<quant::IQ3_XXS, kBias> : Entries<4, quant::kLevelsIQ3_XXS, kBias> {
  STRATA_INLINE explicit RowCodes(quant::Block b) {
    STRATA_UNROLL for (int i = 0; i < 2; ++i) {
      this->words[i] = look_up<256>(quant::kWordsIQ3_XXS, this->widen(b + 2 + 32 * i), kNoHighBits);
    }
    this->set_signs(with_even_parity(load<Ints>(b + 66)));
  }
};

template <int kBias>
struct RowCodes<quant::IQ3_S, kBias> : Entries<4, quant::kLevelsIQ3_S, kBias> {
  STRATA_INLINE explicit RowCodes(quant::Block b) {
    STRATA_UNROLL for (int i = 0; i < 2; ++i) {
      this->words[i] = look_up<512>(quant::kWordsIQ3_S, this->widen(b + 2 + 32 * i),
                                    [&](int) { return load<uint32_t>(b + 66 + 4 * i); });
    }
    STRATA_UNROLL for (int i = 0; i < 4; ++i) this->signs[i] = load<uint64_t>(b + 74 + 8 * i);
  }
};

}  // namespace strata::cpu
