// From a format's blocks to the Weights of its arithmetic. Only this part of a product knows the format.
//
// Unpacker<F>::each(first, band, columns, ahead, visit) goes through a band's `columns` from `first` on. For
// the i-th Weights of a chain it calls visit(chain, i, fill), and fill(weights) writes them. On the way it
// advances `ahead` by the bytes that it reads.
#pragma once

#include "cpu/arithmetic.h"
#include "cpu/prefetcher.h"
#if defined(__AVX512VNNI__)
#include "cpu/codes_avx512.h"
#elif defined(__AVX2__)
#include "cpu/codes_avx2.h"
#else
#include "cpu/codes.h"
#endif

namespace strata::cpu {

template <class F, class... Bases>
constexpr bool kIsAmong = (std::is_base_of_v<Bases, F> || ...);

// These are bound by fetching their entries, which goes fastest in a short loop that does nothing else.
template <class F>
constexpr bool kIsCodebook = kIsAmong<F, quant::IQ1_S, quant::IQ1_M, quant::IQ2_XXS, quant::IQ2_XS,
                                      quant::IQ2_S, quant::IQ3_XXS, quant::IQ3_S>;

// Transposing one token's sums takes fewer instructions than transposing the weights. The exceptions are
// small codes that need no more than a shift or a lookup once they are transposed.
template <class F, class Dot>
concept SumsAlongRows = requires { Dot::along_row; } && !kStridedQuads<F> &&
                        (Dot::kSignedRows || !requires { F::indices(nullptr, 0); });

template <class F>
struct Unpacker {
  using Arithmetic = FloatArithmetic;
  static constexpr const Layout& kLayout = Arithmetic::kLayout;

  template <bool kOneToken>
  STRATA_INLINE static void each(Block first, const Band& band, int columns, Prefetcher& ahead, auto visit) {
    int column = 0;
    for (; column + kStep <= columns; column += kStep, first += kStep * F::kBytes) {
      ahead.advance<kWideLanes * kStep * F::kBytes, kOneToken>();
      step(first, band, column / kChains, visit);
    }
    if (column < columns) {
      uint8_t padded[kWideLanes][kStep * F::kBytes] = {};
      for (int r = 0; r < kWideLanes; ++r)
        std::copy_n(first + band.offsets[r], (columns - column) * F::kBytes, padded[r]);
      step(padded[0], Band(sizeof padded[0], kWideLanes), column / kChains, visit);
    }
  }

  // Of each chain.
  static constexpr int length(int columns) { return round_up(columns, kStep) / kChains; }

 private:
  static constexpr int kChains = Arithmetic::kChains;
  // A word of BF16 is two floats' high halves, so it is transposed whole, and then taken apart.
  static constexpr int kPerWord = std::is_same_v<F, quant::BF16> ? 2 : 1, kStep = kWideLanes * kPerWord;

  STRATA_INLINE static void step(Block first, const Band& band, int index, auto visit) {
    WideInts words[kWideLanes];
    STRATA_UNROLL for (int r = 0; r < kWideLanes; ++r) {
      const Block row = first + band.offsets[r];
      auto eight = [&](int i) { return F::eight(row + 8 * i * F::kBytes); };
      words[r] = F::kBytes * kPerWord == 4 ? load<WideInts>(row) : bits_as<WideInts>(side_by_side(eight));
    }
    transpose(words);
    STRATA_UNROLL for (int c = 0; c < kStep; ++c) {
      visit(c % kChains, index + c / kChains, [&](WideFloats& weights) __attribute__((always_inline)) {
        const WideInts word = words[c / kPerWord];
        weights = bits_as<WideFloats>(kPerWord == 1 ? word : c % 2 ? word & -0x10000 : word << 16);
      });
    }
  }
};

template <quant::IsQuantized F>
struct Unpacker<F> {
  // Codes of five bits that count from zero are centred, so that their sums fit in 16 bits as others' do.
  static constexpr int kCentre = F::kHasMinimum && F::kHighest == 31 ? 16 : 0;
  using Dot = DotFor<std::max(kCentre - F::kLowest, F::kHighest - kCentre), F::kSpan>;
  static constexpr int kBias = Dot::kUnsigned ? kCentre - F::kLowest : 0;
  using Arithmetic = IntegerArithmetic<Dot, F::kSpan, F::kHasMinimum, kBias != 0>;
  static constexpr const Layout& kLayout = Arithmetic::template kLayout<kBias, kStridedQuads<F>>;

  template <bool kOneToken>
  STRATA_INLINE static void each(Block first, const Band& band, int columns, Prefetcher& ahead, auto visit) {
    const size_t groups = columns / 32;
    for (size_t start = 0; start < groups; start += kStep, first += kStepBytes) {
      const int end = kStep == kGroups ? kStep : std::min<int>(kStep, groups - start);
      BandCodes<F, kBias - kCentre> codes{first, band};
      const BandScales<F> scales{first, band};
      auto unpack = [&](unsigned g) __attribute__((always_inline)) {
        ahead.advance<kWideLanes * kStepBytes * kWideGroups / kStep, kOneToken>();
        WideInts quads[kWideLanes];
        codes.get(g, end, quads);
        STRATA_UNROLL for (int i = 0; i < kWideGroups; ++i) {
          if (int(g + i) == end) break;
          visit(0, start + g + i, [&](Weights& weights) __attribute__((always_inline)) {
            fill(weights, quads + 8 * i, scales, g + i);
          });
        }
      };
      // Unrolling makes shifts constant. Doing so for a whole block pays only on AVX2, for one token.
      constexpr int kMost = kIsCodebook<F> ? kWideGroups : kOneToken && kLanes == 8 ? 8 : 2 * kWideGroups;
      constexpr int kTogether = std::min(kStep, kMost);
      _Pragma("GCC unroll 1") for (unsigned g = 0; g < kStep; g += kTogether) {
        STRATA_UNROLL for (int i = 0; i < kTogether; i += kWideGroups) unpack(g + i);
      }
    }
  }

  static constexpr int length(int columns) { return columns / 32; }

  // One token's totals, without transposing the weights.
  STRATA_INLINE static WideFloats along_rows(Block first, const Band& band, int columns, Prefetcher& ahead,
                                             const typename Arithmetic::Inputs* inputs)
    requires SumsAlongRows<F, Dot>
  {
    constexpr int kRowBias = Arithmetic::bias_along_rows(kBias - kCentre);
    WideFloats total{};
    for (const auto* end = inputs + columns / 32; inputs < end; inputs += kGroups, first += F::kBytes) {
      const BandScales<F> scales{first, band};
      STRATA_UNROLL for (int g = 0; g < kGroups; ++g) {
        ahead.advance<kWideLanes * F::kBytes / kGroups>();
        typename Arithmetic::Factors factors;
        fill_factors(factors, scales, g);
        auto codes = [&](int r) __attribute__((always_inline)) {
          return quant::biased_codes<F, kRowBias>(first + band.offsets[r], g);
        };
        Arithmetic::add_rows(total, codes, factors, inputs[g]);
      }
    }
    return total;
  }

 private:
  static constexpr int kGroups = F::kWeights / 32;
  static constexpr int kStep = std::max(kGroups, kWideGroups), kStepBytes = kStep / kGroups * F::kBytes;
  using Weights = typename Arithmetic::Weights;

  STRATA_INLINE static void fill_factors(typename Arithmetic::Factors& factors, const BandScales<F>& scales,
                                         unsigned g) {
    STRATA_UNROLL for (int h = 0; h < Arithmetic::kHalves; ++h) {
      factors[0][h] = scales.scale(g, h);
      if constexpr (F::kHasMinimum)
        factors[1][h] =
            kCentre ? scales.minimum(g, h) - factors[0][h] * float(kCentre) : scales.minimum(g, h);
    }
  }

  STRATA_INLINE static void fill(Weights& weights, const WideInts* quads, const BandScales<F>& scales,
                                 unsigned g) {
    fill_factors(weights.factors, scales, g);
    STRATA_UNROLL for (int q = 0; q < 8; ++q) {
      STRATA_UNROLL for (int i = 0; i < Dot::kParts; ++i) weights.codes[q][i] = Dot::weight_part(quads[q], i);
    }
  }
};

// Calls visit(format) with the struct that reads this format fastest here.
void with_unpacked_format(uint32_t format, auto visit) {
#if defined(__AVX512VNNI__)
  if (format == GatheredIQ2_S::kId && gathers_are_fast()) return visit(GatheredIQ2_S{});
#endif
  quant::with_format(format, visit);
}

}  // namespace strata::cpu
