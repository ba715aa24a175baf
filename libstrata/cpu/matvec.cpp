// The product for a few tokens, which is bound by memory. Weights are used as soon as they are unpacked.
#include "cpu/unpack.h"

namespace strata::cpu {
namespace {

template <class F, int kCount>
[[gnu::noinline]] void multiply(const Product& p) {
  using Arithmetic = typename Unpacker<F>::Arithmetic;
  using Inputs = typename Arithmetic::Inputs;
  constexpr int kChains = Arithmetic::kChains;
  const int width = slice_width(p.columns, F::kWeights);
  const size_t row_bytes = p.columns / F::kWeights * F::kBytes;
  const int stretch = Prefetcher::stretch_rows(row_bytes);
  Prefetcher ahead;
  for (int top = 0; top < p.rows; top += kWideLanes) {
    const Band band(row_bytes, p.rows - top);
    const Block rows = p.weights + top * row_bytes;
    if (top % stretch == 0) ahead = Prefetcher(p, row_bytes, top, stretch);
    for (int left = 0; left < p.columns; left += width) {
      const Inputs* inputs[kCount];
      STRATA_UNROLL for (int t = 0; t < kCount; ++t) {
        inputs[t] = reinterpret_cast<const Inputs*>(p.tokens[t].input) + left / Arithmetic::kColumns;
      }
      WideFloats totals[kChains][kCount][1] = {};
      auto add = [&](int chain, size_t i, auto fill) __attribute__((always_inline)) {
        typename Arithmetic::Weights weights;
        fill(weights);
        auto input = [&](int t) -> auto& { return inputs[t][i * kChains + chain]; };
        Arithmetic::template add<kCount>(totals[chain], &weights, input);
      };
      const size_t skipped = left / F::kWeights * F::kBytes;
      Unpacker<F>::each(rows + skipped, band, std::min(width, p.columns - left), ahead, add);
      STRATA_UNROLL for (int t = 0; t < kCount; ++t) {
        WideFloats total = totals[0][t][0];
        STRATA_UNROLL for (int chain = 1; chain < kChains; ++chain) total = total + totals[chain][t][0];
        emit(total, p.tokens[t], p.offset + top, p.rows - top, p.accumulate || left > 0);
      }
    }
  }
}

}  // namespace

Multiply* few_tokens_product(uint32_t format) {
  Multiply* product = nullptr;
  with_unpacked_format(format, [&]<class F>(F) {
    if constexpr (!kIsCodebook<F>) {
      product = [](const Product& p) {
        with_constant<kFewTokens>(int(p.tokens.size()), [&](auto count) { multiply<F, count>(p); });
      };
    }
  });
  return product;
}

}  // namespace strata::cpu
