// The product for a few tokens, which is bound by memory. Weights are used as soon as they are unpacked.
#include "cpu/unpack.h"

namespace strata::cpu {
namespace {

// Large blocks take much code to unpack, so one copy of it serves any number of tokens above one.
template <class F>
constexpr bool kAsksCount = F::kWeights == 256;

// Small blocks unpack cheaply, so with more than two tokens a panel is quicker.
template <class F>
constexpr int kFewTokens = quant::IsQuantized<F> && !kAsksCount<F> ? 2 : 4;

template <class F, int kMost>
[[gnu::noinline]] void multiply(const Product& p) {
  using Arithmetic = typename Unpacker<F>::Arithmetic;
  using Inputs = typename Arithmetic::Inputs;
  constexpr int kChains = Arithmetic::kChains;
  const int count = kMost > 1 && kAsksCount<F> ? int(p.tokens.size()) : kMost;
  const int width = slice_width(p.columns, F::kWeights);
  const size_t row_bytes = p.columns / F::kWeights * F::kBytes;
  Band band(row_bytes, kWideLanes);
  for (int top = 0; top < p.rows; top += kWideLanes) {
    if (p.rows - top < kWideLanes) band = Band(row_bytes, p.rows - top);
    const Block rows = p.weights + top * row_bytes;
    Prefetcher ahead(p, row_bytes, top, kWideLanes);
    for (int left = 0; left < p.columns; left += width) {
      const Inputs* inputs[kMost];
      STRATA_UNROLL for (int t = 0; t < kMost; ++t) {
        inputs[t] = reinterpret_cast<const Inputs*>(p.tokens[std::min(t, count - 1)].input) +
                    left / Arithmetic::kColumns;
      }
      WideFloats totals[kChains][kMost][1] = {};
      auto add = [&](int chain, size_t i, auto fill) __attribute__((always_inline)) {
        typename Arithmetic::Weights weights;
        fill(weights);
        STRATA_UNROLL for (int t = 0; t < kMost; ++t) {
          auto input = [&](int) -> auto& { return inputs[t][i * kChains + chain]; };
          if (t < 2 || t < count) Arithmetic::template add<1>(totals[chain] + t, &weights, input);
        }
      };
      const Block first = rows + left / F::kWeights * F::kBytes;
      const int columns = std::min(width, p.columns - left);
      if constexpr (kMost == 1 &&
                    requires { Unpacker<F>::along_rows(first, band, columns, ahead, *inputs); }) {
        totals[0][0][0] = Unpacker<F>::along_rows(first, band, columns, ahead, *inputs);
      } else {
        Unpacker<F>::template each<kMost == 1>(first, band, columns, ahead, add);
      }
      STRATA_UNROLL for (int t = 0; t < kMost; ++t) {
        WideFloats total = totals[0][t][0];
        STRATA_UNROLL for (int chain = 1; chain < kChains; ++chain) total = total + totals[chain][t][0];
        if (t < count) emit(total, p.tokens[t], p.offset + top, p.rows - top, p.accumulate || left > 0);
      }
    }
  }
}

}  // namespace

FewTokens few_tokens_product(uint32_t format) {
  FewTokens few{};
  with_unpacked_format(format, [&]<class F>(F) {
    if constexpr (!kIsCodebook<F>) {
      few.most = kFewTokens<F>;
      few.multiply = [](const Product& p) {
        with_constant<kFewTokens<F>>(int(p.tokens.size()), [&](auto count) {
          multiply<F, (count > 1 && kAsksCount<F> ? kFewTokens<F> : count)>(p);
        });
      };
    }
  });
  return few;
}

}  // namespace strata::cpu
