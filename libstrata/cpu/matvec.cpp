// The product for decode rows, which is bound by memory: one pass over the weights, as the file holds them.
//
// RowDot<lowest, highest> comes from the SIMD layer. Its dot() takes weights raised by kBias and signed
// inputs, and sums each four neighbouring products.
#include "cpu/math.h"
#include "cpu/product.h"
#include "cpu/strip.h"

namespace strata::cpu {
namespace {

using quant::Block;

// Far enough to hide DRAM's latency. Hardware prefetchers stop at the end of each page.
constexpr int kPrefetchBytes = 2048;
constexpr int kMostTokens = 4;

// 256 columns of a token. A sum includes its group's scale, and a last strip is padded with zeros.
struct alignas(RowBytes) Strip {
  Bytes codes[8];
  float scales[8], sums[8], half_sums[2][8];
};

void pack_strips(const float* values, int first, int count, int columns, uint8_t* row) {
  const int end = first + count == columns ? round_up(columns, 256) : first + count;
  for (int column = first; column < end; column += 32, values += 32) {
    Strip& strip = reinterpret_cast<Strip*>(row)[column / 256];
    const int g = column / 32 % 8;
    const Group group = column < columns ? quantize(values) : Group{};
    const int low = sum(group.codes[0] + group.codes[1]), high = sum(group.codes[2] + group.codes[3]);
    strip.codes[g] = narrow(group.codes);
    strip.scales[g] = group.scale;
    strip.sums[g] = group.scale * float(low + high);
    strip.half_sums[0][g] = group.scale * float(low);
    strip.half_sums[1][g] = group.scale * float(high);
  }
}

constexpr Layout kStripLayout = {[](int columns) { return divide_up(columns, 256) * sizeof(Strip); },
                                 pack_strips};

// Runs down consecutive rows of weights. Each call of next() gives one row's products, still to be summed.
template <class F, int kTokens>
class Rows {
 public:
  Rows(const Product& p, const Token* tokens) : row_(p.weights), columns_(p.columns), tokens_(tokens) {}

  STRATA_INLINE void next(Floats (&totals)[kTokens], bool) {
    Floats sums[kTokens][2] = {};
    auto add = [&](size_t column, int chain, Floats weights) __attribute__((always_inline)) {
      STRATA_UNROLL for (int t = 0; t < kTokens; ++t) {
        sums[t][chain] =
            fma(weights, load<Floats>(tokens_[t].input + column * sizeof(float)), sums[t][chain]);
      }
    };
    size_t i = 0;
    for (; i + 16 <= columns_; i += 16) {
      __builtin_prefetch(row_ + i * F::kBytes + kPrefetchBytes);
      add(i, 0, F::eight(row_ + i * F::kBytes));
      add(i + 8, 1, F::eight(row_ + (i + 8) * F::kBytes));
    }
    for (; i < columns_; i += 8) add(i, 0, quant::some_floats<F>(row_ + i * F::kBytes, columns_ - i));
    STRATA_UNROLL for (int t = 0; t < kTokens; ++t) totals[t] = sums[t][0] + sums[t][1];
    row_ += columns_ * F::kBytes;
  }

 private:
  Block row_;
  size_t columns_;
  const Token* tokens_;
};

template <quant::IsQuantized F, int kTokens>
class Rows<F, kTokens> {
 public:
  Rows(const Product& p, const Token* tokens)
      : strip_(p.weights), whole_(p.columns / 256), rest_(F::kWeights == 256 ? 0 : p.columns % 256 / 32) {
    for (int t = 0; t < kTokens; ++t) inputs_[t] = reinterpret_cast<const Strip*>(tokens[t].input);
    if (whole_) ahead_ = read_scales(strip_);
  }

  STRATA_INLINE void next(Floats (&totals)[kTokens], bool last_row) {
    Sums sums = {};
    Factors factors;
    for (size_t s = 0; s < whole_; ++s, strip_ += kStripBytes) {
      STRATA_UNROLL for (int line = 0; line < kStripBytes; line += 64)
          __builtin_prefetch(strip_ + kPrefetchBytes + line);
      apply_scales(ahead_, s, factors, sums);
      // Scales take a long chain of steps, so those of the next strip are worked out beside this one's codes.
      ahead_ = read_scales(s + 1 < whole_ ? strip_ + kStripBytes
                           : last_row     ? strip_
                                          : strip_ + kStripBytes + offset(rest_));
      const Codes codes(strip_);
      STRATA_UNROLL for (int g = 0; g < 8; g += kRowGroups) {
        add_groups(codes.at(g), g, g / kRowGroups % 2, s, factors, sums);
      }
    }
    if constexpr (F::kWeights < 256) {
      if (rest_) {
        uint8_t padded[kStripBytes];
        Block whole = strip_;
        if (last_row || !whole_) {  // elsewhere, a whole strip of scales lies within the matrix
          std::fill(std::copy_n(strip_, offset(rest_), padded), padded + kStripBytes, 0);
          whole = padded;
        }
        apply_scales(read_scales(whole), whole_, factors, sums);
        for (int g = 0; g < rest_; g += kRowGroups) {
          __builtin_prefetch(strip_ + kPrefetchBytes + offset(g));
          add_groups(Codes(strip_).at(g, rest_), g, 0, whole_, factors, sums);
        }
        strip_ += offset(rest_);
      }
    }
    STRATA_UNROLL for (int t = 0; t < kTokens; ++t) totals[t] = fold_row(sums[t][0] + sums[t][1]);
  }

 private:
  using Dot = RowDot<F::kLowest, F::kHighest>;
  static constexpr int kGroups = F::kWeights / 32, kHalves = 32 / F::kSpan,
                       kStripBytes = 8 / kGroups * F::kBytes;
  static_assert(!F::kHasMinimum || Dot::kBias == 0);

  using Codes = StripCodes<F, Dot::kBias>;
  using Factors = GroupFactors<kHalves>[kTokens];
  using Sums = RowFloats[kTokens][2];  // two chains of additions
  struct Scales {
    Floats scale[kHalves], minimum[kHalves];
  };

  // Of the block that holds a strip's group g.
  static constexpr size_t offset(unsigned g) { return g / kGroups * F::kBytes; }

  STRATA_INLINE static Scales read_scales(Block strip) {
    Scales scales{};
    STRATA_UNROLL for (int h = 0; h < kHalves; ++h) {
      scales.scale[h] = F::scale(strip, quant::kAllGroups, h);
      if constexpr (F::kHasMinimum) scales.minimum[h] = F::minimum(strip, quant::kAllGroups, h);
    }
    return scales;
  }

  // Takes off what the minimums or the bias add, and works out what each group's dot product is worth.
  STRATA_INLINE void apply_scales(const Scales& scales, size_t s, Factors& factors, Sums& sums) const {
    STRATA_UNROLL for (int t = 0; t < kTokens; ++t) {
      const Strip& input = inputs_[t][s];
      STRATA_UNROLL for (int h = 0; h < kHalves; ++h) {
        factors[t].set(h, scales.scale[h] * load<Floats>(input.scales));
        if constexpr (F::kHasMinimum || Dot::kBias != 0) {
          const Floats excess = F::kHasMinimum ? scales.minimum[h] : scales.scale[h] * float(Dot::kBias);
          sums[t][h] = fma(-pad_row(excess),
                           pad_row(load<Floats>(kHalves == 1 ? input.sums : input.half_sums[h])), sums[t][h]);
        }
      }
    }
  }

  STRATA_INLINE void add_groups(RowBytes codes, int g, int chain, size_t s, const Factors& factors,
                                Sums& sums) const {
    STRATA_UNROLL for (int t = 0; t < kTokens; ++t) {
      const auto products = Dot::dot(codes, load<RowBytes>(&inputs_[t][s].codes[g]));
      sums[t][chain] = fma(to_floats(products), factors[t].spread(g), sums[t][chain]);
    }
  }

  Block strip_;
  size_t whole_;
  int rest_;  // groups after the whole strips
  const Strip* inputs_[kTokens];
  Scales ahead_{};
};

template <class F, int kTokens>
[[gnu::noinline]] void multiply_tokens(const Product& p, const Token* tokens) {
  Rows<F, kTokens> rows(p, tokens);
  for (int top = 0; top < p.rows; top += 8) {
    const int count = std::min(8, p.rows - top);
    Floats lanes[kTokens][8];
    for (int row = 0; row < count; ++row) {
      Floats totals[kTokens];
      rows.next(totals, top + row + 1 == p.rows);
      STRATA_UNROLL for (int t = 0; t < kTokens; ++t) lanes[t][row] = totals[t];
    }
    for (int t = 0; t < kTokens; ++t) {
      std::fill(lanes[t] + count, lanes[t] + 8, Floats{});
      float* out = tokens[t].output + p.offset + top;
      const Floats gain = splat<Floats>(tokens[t].gain), results = sum_each(lanes[t]);
      for_lanes(count,
                [&](auto some) { some.set(out, fma(gain, results, p.accumulate ? some(out) : Floats{})); });
    }
  }
}

template <class F>
void multiply(const Product& p) {
  for_tiles<kMostTokens>(int(p.tokens.size()),
                         [&](int first, auto count) { multiply_tokens<F, count>(p, &p.tokens[first]); });
}

}  // namespace

constexpr Layout kFloatLayout = {[](int columns) { return round_up(columns, 32) * sizeof(float); },
                                 [](const float* values, int first, int count, int, uint8_t* row) {
                                   float* end =
                                       std::copy_n(values, count, reinterpret_cast<float*>(row) + first);
                                   std::fill_n(end, round_up(count, 32) - count, 0.0f);
                                 }};

Kernel decode_kernel(uint32_t format) {
  Kernel kernel{};
  quant::with_format(format, [&]<class F>(F) {
    kernel = {quant::IsQuantized<F> ? &kStripLayout : &kFloatLayout, multiply<F>};
  });
#if defined(__AVX512VNNI__)
  if (format == GatheredIQ2_S::kId && gathers_are_fast()) kernel.multiply = multiply<GatheredIQ2_S>;
#endif
  return kernel;
}

}  // namespace strata::cpu
