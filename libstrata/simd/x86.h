// AVX2, with or without VNNI, and AVX-512 with VNNI.
#pragma once

#include <immintrin.h>

#include <type_traits>
#include <utility>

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
using WideBytes [[gnu::vector_size(4 * kLanes)]] = uint8_t;
using WideInts = IntVec;
using WideFloats = Vec;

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

// Eight 16-bit values, the i-th from address(i).
STRATA_INLINE __m128i gather_shorts(auto address) {
  auto at = [&](int i) { return load<short>(address(i)); };
  return _mm_setr_epi16(at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7));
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

// Sets the top bit of each byte, which must be clear, so that its parity is even.
STRATA_INLINE Bytes with_parity(Bytes sevens) {
  const Bytes folded = (sevens ^ Bytes(Ints(sevens) >> 4)) & 15;
  return sevens | lookup(0x8000008000808000, 0x0080800080000080, folded);
}

// The same from words that each hold four fields of seven bits.
STRATA_INLINE Bytes with_even_parity(Ints words) {
  return with_parity(
      Bytes((words & 0x7f) | (words << 1 & 0x7f00) | (words << 2 & 0x7f0000) | (words << 3 & 0x7f000000)));
}

#if defined(__AVX512VNNI__)

// ---- 64 bytes. The masks keep GCC 12 from warning about lanes that its own headers leave undefined.

STRATA_INLINE Vec to_floats(IntVec values) { return __builtin_convertvector(values, Vec); }

STRATA_INLINE auto side_by_side(auto group) {
  using Wide = std::conditional_t<std::is_same_v<decltype(group(0)), Floats>, WideFloats, WideBytes>;
  return Wide(
      _mm512_maskz_inserti64x4(0xff, _mm512_castsi256_si512(__m256i(group(0))), __m256i(group(1)), 1));
}

STRATA_INLINE void transpose(IntVec* v) {
  __m512i a[16], b[16];
  STRATA_UNROLL for (int i = 0; i < 16; i += 2) {
    a[i] = _mm512_maskz_unpacklo_epi32(0xffff, __m512i(v[i]), __m512i(v[i + 1]));
    a[i + 1] = _mm512_maskz_unpackhi_epi32(0xffff, __m512i(v[i]), __m512i(v[i + 1]));
  }
  STRATA_UNROLL for (int i = 0; i < 8; ++i) {
    const int from = i / 2 * 4 + i % 2;
    b[2 * i] = _mm512_maskz_unpacklo_epi64(0xff, a[from], a[from + 2]);
    b[2 * i + 1] = _mm512_maskz_unpackhi_epi64(0xff, a[from], a[from + 2]);
  }
  STRATA_UNROLL for (int i = 0; i < 8; ++i) {
    const int from = i / 4 * 8 + i % 4;
    a[from] = _mm512_maskz_shuffle_i32x4(0xffff, b[from], b[from + 4], 0x88);
    a[from + 4] = _mm512_maskz_shuffle_i32x4(0xffff, b[from], b[from + 4], 0xdd);
  }
  STRATA_UNROLL for (int i = 0; i < 8; ++i) {
    v[i] = IntVec(_mm512_maskz_shuffle_i32x4(0xffff, a[i], a[i + 8], 0x88));
    v[i + 8] = IntVec(_mm512_maskz_shuffle_i32x4(0xffff, a[i], a[i + 8], 0xdd));
  }
}

STRATA_INLINE IntVec gather_fours(auto address) {
  __m512i all = _mm512_maskz_broadcast_i32x4(0xffff, load<__m128i>(address(0)));
  STRATA_UNROLL for (int i = 1; i < 4; ++i) all =
      _mm512_mask_broadcast_i32x4(all, 15 << 4 * i, load<__m128i>(address(i)));
  return IntVec(all);
}

STRATA_INLINE void split_halves(IntVec words, Vec* floats) {
  STRATA_UNROLL for (int i = 0; i < 2; ++i) floats[i] =
      _mm512_maskz_cvtph_ps(0xffff, _mm512_maskz_cvtepi32_epi16(0xffff, __m512i(words >> 16 * i)));
}

#else

// The i-th four lanes are the words at address(i).
STRATA_INLINE Ints gather_fours(auto address) {
  return Ints(_mm256_set_m128i(load<__m128i>(address(1)), load<__m128i>(address(0))));
}

// The halves in the words' low 16 bits, and then those in their high ones.
STRATA_INLINE void split_halves(Ints words, Floats* floats) {
  const __m256i halves = _mm256_permute4x64_epi64(
      _mm256_packus_epi32(__m256i(words & 0xffff), _mm256_srli_epi32(__m256i(words), 16)), 0xd8);
  floats[0] = _mm256_cvtph_ps(_mm256_castsi256_si128(halves));
  floats[1] = _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1));
}

#endif

// The first or second halves of each 16 bytes, with lanes from `a` and `b` in turn.
template <int kHalf, class V>
STRATA_INLINE V interleave(V a, V b) {
  constexpr int kCount = sizeof a / sizeof a[0], kEach = 16 / sizeof a[0];
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
    return __builtin_shufflevector(
        a, b, (kLane / kEach * kEach + (kHalf * kEach + kLane % kEach) / 2 + kLane % 2 * kCount)...);
  }(std::make_integer_sequence<int, kCount>{});
}

// Transposes each four lanes of four registers.
STRATA_INLINE void transpose_fours(IntVec* v) {
  using Longs [[gnu::vector_size(4 * kLanes)]] = int64_t;
  const IntVec pairs[4] = {interleave<0>(v[0], v[1]), interleave<0>(v[2], v[3]), interleave<1>(v[0], v[1]),
                           interleave<1>(v[2], v[3])};
  STRATA_UNROLL for (int i = 0; i < 4; i += 2) {
    v[i] = IntVec(interleave<0>(Longs(pairs[i]), Longs(pairs[i + 1])));
    v[i + 1] = IntVec(interleave<1>(Longs(pairs[i]), Longs(pairs[i + 1])));
  }
}

// Byte i of each lane, moved to byte kPlace, with zeros in the others.
template <int kPlace>
STRATA_INLINE IntVec byte_to(IntVec words, int i) {
#if defined(__AVX512VNNI__)
  return (i < kPlace ? words << 8 * (kPlace - i) : words >> 8 * (i - kPlace)) & 0xff << 8 * kPlace;
#else
  const Ints index = (Ints{0, 4, 8, 12, 0, 4, 8, 12} + i) << 8 * kPlace | ~(0xff << 8 * kPlace);
  return Ints(_mm256_shuffle_epi8(__m256i(words), __m256i(index)));
#endif
}

// Lane r of sums[h] is the sum of the lanes of row(r): all of them, or those of its h-th half.
template <int kHalves>
STRATA_INLINE void sum_rows(auto row, auto add, Ints* sums) {
  auto two = [&](int r) __attribute__((always_inline)) {
    const __m256i a = __m256i(row(r)), b = __m256i(row(r + 1));
    return __m256(add(Ints(_mm256_blend_epi32(a, b, 0xcc)), Ints(_mm256_alignr_epi8(b, a, 8))));
  };
  auto four = [&](int r) __attribute__((always_inline)) {
    const __m256 a = two(r), b = two(r + 2);
    return __m256i(add(Ints(_mm256_shuffle_ps(a, b, 0x88)), Ints(_mm256_shuffle_ps(a, b, 0xdd))));
  };
  const __m256i low = four(0), high = four(4);
  if constexpr (kHalves == 1) {
    sums[0] =
        add(Ints(_mm256_blend_epi32(low, high, 0xf0)), Ints(_mm256_permute2x128_si256(low, high, 0x21)));
  } else {
    sums[0] = Ints(_mm256_permute2x128_si256(low, high, 0x20));
    sums[1] = Ints(_mm256_permute2x128_si256(low, high, 0x31));
  }
}

// ---- Dot products of bytes. cpu/arithmetic.h says what these policies provide.

// Keeps a sum in its register: left alone, GCC reorders integer sums and spills the products.
STRATA_INLINE Ints pinned(__m256i sum) {
  asm("" : "+x"(sum));
  return Ints(sum);
}

// The multipliers take unsigned weights and signed inputs.
struct UnsignedDot {
  static constexpr bool kUnsigned = true, kSignedRows = false;
  static constexpr int kParts = 1, kRunQuads = 8;
  STRATA_INLINE static WideInts weight_part(WideInts quads, int) { return quads; }
  STRATA_INLINE static Ints input_part(Ints quads, int) { return quads; }
  STRATA_INLINE static WideInts widen(WideInts sum) { return sum; }
  STRATA_INLINE static WideFloats finish(WideInts sum) { return to_floats(sum); }
  static constexpr auto add = [](Ints a, Ints b) { return a + b; };
  STRATA_INLINE static Ints seeds(Bytes inputs, int bias, int quads) {
    const Ints each = Ints(_mm256_madd_epi16(negated_pairs(inputs, bias), _mm256_set1_epi16(1)));
    return sum_runs(each, quads, add);
  }

 protected:
  STRATA_INLINE static __m256i negated_pairs(Bytes inputs, int bias) {
    return _mm256_maddubs_epi16(_mm256_set1_epi8(char(bias)), __m256i(-inputs));
  }

  // Each lane becomes the sum of the run of 2, 4 or 8 lanes that it is in.
  STRATA_INLINE static Ints sum_runs(Ints v, int lanes, auto add) {
    v = add(v, Ints(_mm256_shuffle_epi32(__m256i(v), 0xb1)));
    if (lanes > 2) v = add(v, Ints(_mm256_shuffle_epi32(__m256i(v), 0x4e)));
    if (lanes > 4) v = add(v, Ints(_mm256_permute4x64_epi64(__m256i(v), 0x4e)));
    return v;
  }
};

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)

struct VnniDot : UnsignedDot {
  static constexpr int kTokens = 6;
  STRATA_INLINE static WideInts step(WideInts sum, WideInts weights, WideInts inputs) {
#if defined(__AVX512VNNI__)
    return WideInts(_mm512_dpbusd_epi32(__m512i(sum), __m512i(weights), __m512i(inputs)));
#else
    return pinned(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(weights), __m256i(inputs)));
#endif
  }
#if !defined(__AVX512VNNI__)
  STRATA_INLINE static Ints along_row(Ints weights, const Ints* inputs) {
    return step(Ints{}, weights, *inputs);
  }
#endif
};

template <int kMagnitude, int kSpan>
using DotFor = VnniDot;

#else

// Sums a run in 16 bits, at up to twice the rate of WordDot. The sums may wrap on the way: the seed takes the
// bias out again, and what remains fits.
template <int kQuads>
struct ByteDot : UnsignedDot {
  static constexpr int kRunQuads = kQuads, kTokens = kQuads == 2 ? 3 : 5;
  STRATA_INLINE static Ints seeds(Bytes inputs, int bias, int quads) {
    return sum_runs(Ints(negated_pairs(inputs, bias)), quads, add);
  }
  static constexpr auto add = [](Ints a, Ints b) { return Ints(_mm256_add_epi16(__m256i(a), __m256i(b))); };
  STRATA_INLINE static Ints along_row(Ints weights, const Ints* inputs) {
    return Ints(_mm256_maddubs_epi16(__m256i(weights), __m256i(*inputs)));
  }
  STRATA_INLINE static Ints step(Ints sum, Ints weights, Ints inputs) {
    return pinned(_mm256_add_epi16(__m256i(sum), _mm256_maddubs_epi16(__m256i(weights), __m256i(inputs))));
  }
  STRATA_INLINE static Ints widen(Ints sum) {
    return Ints(_mm256_madd_epi16(__m256i(sum), _mm256_set1_epi16(1)));
  }
};

// For weights of eight bits, two of whose products would saturate the multiplier of bytes.
struct WordDot : UnsignedDot {
  static constexpr int kParts = 2, kTokens = 5;
  STRATA_INLINE static Ints weight_part(Ints quads, int i) {
    return i ? Ints(_mm256_srli_epi16(__m256i(quads), 8)) : quads & 0x00ff00ff;
  }
  STRATA_INLINE static Ints input_part(Ints quads, int i) {
    return Ints(_mm256_srai_epi16(i ? __m256i(quads) : _mm256_slli_epi16(__m256i(quads), 8), 8));
  }
  STRATA_INLINE static Ints step(Ints sum, Ints weights, Ints inputs) {
    return pinned(_mm256_add_epi32(__m256i(sum), _mm256_madd_epi16(__m256i(weights), __m256i(inputs))));
  }

  // A weight that is used once is not worth splitting. Its magnitude times a signed input cannot saturate.
  static constexpr bool kSignedRows = true;
  STRATA_INLINE static Ints along_row(Ints weights, const Ints* parts) {
    const __m256i inputs = __m256i(parts[0] & 0x00ff00ff) | _mm256_slli_epi16(__m256i(parts[1]), 8);
    const __m256i pairs =
        _mm256_maddubs_epi16(_mm256_abs_epi8(__m256i(weights)), _mm256_sign_epi8(inputs, __m256i(weights)));
    return Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
  }
};

// Each quad adds two products to each 16-bit sum.
constexpr bool fits_16_bits(int quads, int magnitude) { return 2 * quads * magnitude * 127 <= INT16_MAX; }

template <int kMagnitude, int kSpan>
using DotFor = std::conditional_t<fits_16_bits(kSpan / 4, kMagnitude), ByteDot<8>,
                                  std::conditional_t<fits_16_bits(2, kMagnitude), ByteDot<2>, WordDot> >;

#endif

}  // namespace strata
