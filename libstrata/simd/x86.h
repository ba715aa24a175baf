// AVX2, and AVX-512 with VNNI.
#pragma once

#include <immintrin.h>

#include <type_traits>

namespace strata {

using Bytes [[gnu::vector_size(32)]] = uint8_t;
using Ints [[gnu::vector_size(32)]] = int32_t;
using Floats [[gnu::vector_size(32)]] = float;

#if defined(__AVX512VNNI__)
constexpr int kLanes = 16;
#else
constexpr int kLanes = 8;
#endif
using Vec [[gnu::vector_size(4 * kLanes)]] = float;
using IntVec [[gnu::vector_size(4 * kLanes)]] = int32_t;

// Applies a function of one register to a value of any width.
template <class V>
STRATA_INLINE V by_register(V value, auto function) {
  return function(value);
}

// ---- Floats

STRATA_INLINE float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
STRATA_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
#if defined(__AVX512VNNI__)
STRATA_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
#endif

STRATA_INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }
STRATA_INLINE Ints round_to_ints(Floats values) { return Ints(_mm256_cvtps_epi32(values)); }
STRATA_INLINE float load_half(const void* from) { return _cvtsh_ss(load<uint16_t>(from)); }
STRATA_INLINE Floats load_halves(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
STRATA_INLINE Floats splat_half(const void* from) {
  return _mm256_cvtph_ps(_mm_set1_epi16(load<short>(from)));
}
STRATA_INLINE void store_halves(void* to, Floats values) { store(to, _mm256_cvtps_ph(values, 0)); }

// Lane i is the half at address(i).
STRATA_INLINE Floats gather_halves(auto address) {
  auto at = [&](int i) { return load<short>(address(i)); };
  return _mm256_cvtph_ps(_mm_setr_epi16(at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7)));
}

// Four lanes of `low`, then four of `high`.
STRATA_INLINE Floats splat_two(float low, float high) {
  return _mm256_blend_ps(splat<Floats>(low), splat<Floats>(high), 0xf0);
}

// Folds the lanes into one with `combine`.
template <class V>
STRATA_INLINE auto reduce(V v, auto combine) {
  v = combine(v, V(_mm256_permute2f128_ps(__m256(v), __m256(v), 1)));
  v = combine(v, V(_mm256_shuffle_ps(__m256(v), __m256(v), 0x4e)));
  return combine(v, V(_mm256_shuffle_ps(__m256(v), __m256(v), 0xb1)))[0];
}

// Lane i is the sum of v[i].
STRATA_INLINE Floats sum_each(const Floats* v) {
  auto pairs = [](Floats a, Floats b) {
    return _mm256_shuffle_ps(a, b, 0x88) + _mm256_shuffle_ps(a, b, 0xdd);
  };
  const Floats low = pairs(pairs(v[0], v[1]), pairs(v[2], v[3]));
  const Floats high = pairs(pairs(v[4], v[5]), pairs(v[6], v[7]));
  return _mm256_blend_ps(low, high, 0xf0) + _mm256_permute2f128_ps(low, high, 0x21);
}

// ---- Integers

STRATA_INLINE Ints widen_u8(uint64_t bytes) { return Ints(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(bytes))); }
STRATA_INLINE Ints widen_i8(const void* from) { return Ints(_mm256_cvtepi8_epi32(_mm_loadu_si64(from))); }
STRATA_INLINE Ints widen_u16(const void* from) { return Ints(_mm256_cvtepu16_epi32(load<__m128i>(from))); }

// 32 lanes that each fit a signed byte.
STRATA_INLINE Bytes narrow(const Ints* v) {
  const __m256i mixed = _mm256_packs_epi16(_mm256_packs_epi32(__m256i(v[0]), __m256i(v[1])),
                                           _mm256_packs_epi32(__m256i(v[2]), __m256i(v[3])));
  return Bytes(_mm256_permutevar8x32_epi32(mixed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}

STRATA_INLINE void transpose(Ints* v) {
  __m256i a[8], b[8];
  STRATA_UNROLL for (int i = 0; i < 8; i += 2) {
    a[i] = _mm256_unpacklo_epi32(__m256i(v[i]), __m256i(v[i + 1]));
    a[i + 1] = _mm256_unpackhi_epi32(__m256i(v[i]), __m256i(v[i + 1]));
  }
  STRATA_UNROLL for (int i = 0; i < 4; ++i) {
    const int from = i / 2 * 4 + i % 2;
    b[2 * i] = _mm256_unpacklo_epi64(a[from], a[from + 2]);
    b[2 * i + 1] = _mm256_unpackhi_epi64(a[from], a[from + 2]);
  }
  STRATA_UNROLL for (int i = 0; i < 4; ++i) {
    v[i] = Ints(_mm256_permute2x128_si256(b[i], b[i + 4], 0x20));
    v[i + 4] = Ints(_mm256_permute2x128_si256(b[i], b[i + 4], 0x31));
  }
}

// table[index[i]] in lane i. The gather instruction is slower on AMD, and on Intel with current microcode.
STRATA_INLINE Ints gather(const uint32_t* table, const uint8_t* index) {
  auto at = [&](int i) { return _mm256_set1_ps(load<float>(table + index[i])); };
  const __m256 low = _mm256_blend_ps(_mm256_blend_ps(at(0), at(1), 2), _mm256_blend_ps(at(2), at(3), 8), 12);
  const __m256 high =
      _mm256_blend_ps(_mm256_blend_ps(at(4), at(5), 32), _mm256_blend_ps(at(6), at(7), 128), 192);
  return Ints(_mm256_blend_ps(low, high, 0xf0));
}

// ---- Bytes

STRATA_INLINE Bytes join(uint64_t a, uint64_t b, uint64_t c, uint64_t d) {
  auto all = [](uint64_t value) { return _mm256_set1_epi64x(value); };
  return Bytes(_mm256_blend_epi32(_mm256_blend_epi32(all(a), all(b), 0x0c),
                                  _mm256_blend_epi32(all(c), all(d), 0xc0), 0xf0));
}

// The low halves of 16 bytes, then their high halves.
STRATA_INLINE Bytes nibbles(const void* from) {
  const __m256i twice = _mm256_broadcastsi128_si256(load<__m128i>(from));
  return Bytes(_mm256_srlv_epi64(twice, _mm256_setr_epi64x(0, 0, 4, 4))) & 15;
}

// The second eight bytes and the third change places.
STRATA_INLINE Bytes swap_middle(Bytes bytes) { return Bytes(_mm256_permute4x64_epi64(__m256i(bytes), 0xd8)); }

STRATA_INLINE Bytes lookup(uint64_t low, uint64_t high, Bytes index) {
  return Bytes(_mm256_shuffle_epi8(_mm256_set_epi64x(high, low, high, low), __m256i(index)));
}

// Byte i is all ones if bit i of the four bytes is set.
STRATA_INLINE Bytes bit_masks(const void* from) {
#if defined(__AVX512VNNI__)
  return Bytes(_mm256_movm_epi8(load<uint32_t>(from)));
#else
  constexpr int64_t kEach = 0x0101010101010101;
  const Bytes spread = Bytes(_mm256_shuffle_epi8(__m256i(_mm256_set1_ps(load<float>(from))),
                                                 _mm256_setr_epi64x(0, kEach, 2 * kEach, 3 * kEach)));
  const Bytes bit = Bytes(_mm256_set1_epi64x(0x8040201008040201));
  return Bytes((spread & bit) == bit);
#endif
}

// ---- Dot products of signed bytes. cpu/matvec.cpp and cpu/matmul.cpp say what these policies provide.

#if defined(__AVX512VNNI__)

constexpr int kRowGroups = 2;
using RowBytes [[gnu::vector_size(64)]] = uint8_t;
using RowFloats = Vec;

// The masks keep GCC 12 from warning about lanes that its own headers leave undefined.
STRATA_INLINE RowBytes row_of_groups(auto group) {
  return RowBytes(
      _mm512_maskz_inserti64x4(0xff, _mm512_castsi256_si512(__m256i(group(0))), __m256i(group(1)), 1));
}
STRATA_INLINE Bytes group_of_row(RowBytes row, int i) {
  const IntVec v = IntVec(row);
  return Bytes(i ? __builtin_shufflevector(v, v, 8, 9, 10, 11, 12, 13, 14, 15)
                 : __builtin_shufflevector(v, v, 0, 1, 2, 3, 4, 5, 6, 7));
}
// Eight halves, each kRepeats times, that lie kStride bytes apart. It reads as far as the register of the
// last.
template <int kStride, int kRepeats>
STRATA_INLINE Floats spaced_halves(const uint8_t* from) {
  using Words [[gnu::vector_size(64)]] = uint16_t;
  const auto at = __m512i(Words{0, 1, 2, 3, 4, 5, 6, 7} / uint16_t(kRepeats) * uint16_t(kStride / 2));
  const auto halves =
      Words(7 / kRepeats * kStride < 64
                ? _mm512_permutexvar_epi16(at, load<__m512i>(from))
                : _mm512_permutex2var_epi16(load<__m512i>(from), at, load<__m512i>(from + 64)));
  return _mm256_cvtph_ps(__m128i(__builtin_shufflevector(halves, halves, 0, 1, 2, 3, 4, 5, 6, 7)));
}
STRATA_INLINE RowFloats pad_row(Floats lanes) {
  return _mm512_maskz_mov_ps(0xff, _mm512_castps256_ps512(lanes));
}
STRATA_INLINE Floats fold_row(RowFloats v) {
  return __builtin_shufflevector(v, v, 0, 1, 2, 3, 4, 5, 6, 7) +
         __builtin_shufflevector(v, v, 8, 9, 10, 11, 12, 13, 14, 15);
}
STRATA_INLINE Vec to_floats(IntVec values) { return __builtin_convertvector(values, Vec); }

template <int kHalves>
struct GroupFactors {
  STRATA_INLINE void set(int half, Floats factors) {
    all = half ? _mm512_maskz_insertf32x8(0xffff, all, factors, 1) : _mm512_castps256_ps512(factors);
  }
  STRATA_INLINE RowFloats spread(int g) const {
    constexpr int k = 8 * (kHalves - 1);
    const IntVec lanes = {0, 0, 0, 0, k, k, k, k, 1, 1, 1, 1, k + 1, k + 1, k + 1, k + 1};
    return _mm512_maskz_permutexvar_ps(0xffff, __m512i(lanes + g), all);
  }

  Vec all;
};

template <int kLowest, int kHighest>
struct RowDot {
  static constexpr int kBias = -kLowest;
  STRATA_INLINE static IntVec dot(RowBytes weights, RowBytes inputs) {
    return IntVec(_mm512_dpbusd_epi32(_mm512_setzero_si512(), __m512i(weights), __m512i(inputs)));
  }
};

struct VnniDot {
  static constexpr int kBias = 128, kParts = 1, kTokens = 6;
  STRATA_INLINE static Ints part(Ints quads, int) { return quads; }
  STRATA_INLINE static Ints seeds(Bytes inputs) {
    return -Ints(_mm256_dpbusd_epi32(_mm256_setzero_si256(), __m256i(Bytes{} + kBias), __m256i(inputs)));
  }
  STRATA_INLINE static Ints add(Ints a, Ints b) { return a + b; }
  STRATA_INLINE static IntVec step(IntVec sum, IntVec weights, IntVec inputs) {
    return IntVec(_mm512_dpbusd_epi32(__m512i(sum), __m512i(weights), __m512i(inputs)));
  }
  STRATA_INLINE static Vec finish(IntVec sum) { return __builtin_convertvector(sum, Vec); }
};

template <int kMagnitude, int kSpan>
using TileDot = VnniDot;

#else

template <int kLowest, int kHighest>
struct RowDot {
  // The multiplier takes one unsigned operand and saturates pairs at 16 bits, so 8-bit weights lend their
  // signs to the inputs instead of taking a bias.
  static constexpr bool kSigned = kHighest - kLowest > 128;
  static constexpr int kBias = kSigned ? 0 : -kLowest;
  STRATA_INLINE static Ints dot(Bytes weights, Bytes inputs) {
    const __m256i w = __m256i(weights), x = __m256i(inputs);
    const __m256i pairs = kSigned ? _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(x, w))
                                  : _mm256_maddubs_epi16(w, x);
    return Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
  }
};

// Keeps a sum in its register: left alone, GCC reorders integer sums and spills the products.
STRATA_INLINE IntVec pinned(__m256i sum) {
  asm("" : "+x"(sum));
  return IntVec(sum);
}

// Sums a whole span in 16 bits, at twice the rate of WordDot. The sums may wrap on the way: the seed takes
// the bias out again, and what remains fits.
struct ByteDot {
  static constexpr int kBias = 32, kParts = 1, kTokens = 5;
  STRATA_INLINE static Ints part(Ints quads, int) { return quads; }
  STRATA_INLINE static Ints seeds(Bytes inputs) {
    return Ints(_mm256_maddubs_epi16(_mm256_set1_epi8(kBias), __m256i(-inputs)));
  }
  STRATA_INLINE static Ints add(Ints a, Ints b) { return Ints(_mm256_add_epi16(__m256i(a), __m256i(b))); }
  STRATA_INLINE static IntVec step(IntVec sum, IntVec weights, IntVec inputs) {
    return pinned(_mm256_add_epi16(__m256i(sum), _mm256_maddubs_epi16(__m256i(weights), __m256i(inputs))));
  }
  STRATA_INLINE static Vec finish(IntVec sum) {
    return _mm256_cvtepi32_ps(_mm256_madd_epi16(__m256i(sum), _mm256_set1_epi16(1)));
  }
};

struct WordDot {
  static constexpr int kBias = 0, kParts = 2, kTokens = 5;
  STRATA_INLINE static Ints part(Ints quads, int i) {
    return Ints(_mm256_srai_epi16(i ? __m256i(quads) : _mm256_slli_epi16(__m256i(quads), 8), 8));
  }
  STRATA_INLINE static IntVec step(IntVec sum, IntVec weights, IntVec inputs) {
    return pinned(_mm256_add_epi32(__m256i(sum), _mm256_madd_epi16(__m256i(weights), __m256i(inputs))));
  }
  STRATA_INLINE static Vec finish(IntVec sum) { return to_floats(sum); }
};

template <int kMagnitude, int kSpan>
using TileDot = std::conditional_t<kSpan / 2 * kMagnitude * 127 <= 32767, ByteDot, WordDot>;

#endif

}  // namespace strata
