// The product for many tokens, which is bound by arithmetic. Weights are unpacked once into panels, and tiles
// of tokens then run down each panel with their sums in registers.
#include "cpu/unpack.h"

namespace strata::cpu {
namespace {

constexpr int kBands = kPanel / kWideLanes;  // of a panel
constexpr int kBlockRows = 64;               // that are unpacked at a time
constexpr int kSomeTokens = 32;

template <class Arithmetic, int kCount>
[[gnu::noinline]] void multiply_panel(const typename Arithmetic::Weights* panel, size_t first, size_t length,
                                      const Token* tokens, int offset, int rows, bool add) {
  using Inputs = typename Arithmetic::Inputs;
  const Inputs* inputs[kCount];
  STRATA_UNROLL for (int t = 0; t < kCount; ++t) inputs[t] =
      reinterpret_cast<const Inputs*>(tokens[t].input) + first;
  WideFloats totals[kCount][kBands];
  for (int chain = 0; chain < Arithmetic::kChains; ++chain) {
    WideFloats sums[kCount][kBands] = {};
    _Pragma("GCC unroll 1") for (size_t i = 0; i < length; ++i, panel += kBands) {
      auto input = [&](int t) -> auto& { return inputs[t][i * Arithmetic::kChains + chain]; };
      Arithmetic::template add<kCount>(sums, panel, input);
    }
    STRATA_UNROLL for (int i = 0; i < kCount * kBands; ++i) {
      WideFloats& total = totals[i / kBands][i % kBands];
      total = chain ? total + sums[i / kBands][i % kBands] : sums[i / kBands][i % kBands];
    }
  }
  STRATA_UNROLL for (int t = 0; t < kCount; ++t) {
    STRATA_UNROLL for (int b = 0; b < kBands; ++b) {
      emit(totals[t][b], tokens[t], offset + b * kWideLanes, rows - b * kWideLanes, add);
    }
  }
}

// Fills one band's share of a panel, and returns the length of its chains.
template <class F>
int unpack(Block first, const Band& shared_band, int columns, Prefetcher& shared_ahead,
           typename Unpacker<F>::Arithmetic::Weights* panel) {
  const Band band = shared_band;  // which stores to the panel cannot change
  Prefetcher ahead = shared_ahead;
  const int length = Unpacker<F>::length(columns);
  Unpacker<F>::template each<false>(first, band, columns, ahead,
                                    [&](int chain, int i, auto fill) __attribute__((always_inline)) {
                                      fill(panel[(chain * length + i) * kBands]);
                                    });
  shared_ahead = ahead;
  return length;
}

template <class Arithmetic>
using Unpack = int(Block first, const Band&, int columns, Prefetcher&, typename Arithmetic::Weights* panel);

template <class Arithmetic>
[[gnu::noinline]] void multiply(const Product& p, int block_weights, size_t block_bytes,
                                Unpack<Arithmetic>* unpack) {
  using Weights = typename Arithmetic::Weights;
  static_assert(kBlockRows / kWideLanes * kSliceColumns / Arithmetic::kColumns * sizeof(Weights) <=
                kProductScratch);
  const size_t row_bytes = p.columns / block_weights * block_bytes;
  const int width = slice_width(p.columns, block_weights);
  auto panel = [&](int row) {
    return reinterpret_cast<Weights*>(p.scratch) + row / kPanel * (width / Arithmetic::kColumns * kBands);
  };
  // Some tokens' inputs fit in the first-level cache beside one panel. More take turns, and each serves a
  // block.
  const int height = p.tokens.size() <= kSomeTokens ? kPanel : kBlockRows;
  for (int top = 0; top < p.rows; top += height) {
    const int rows = std::min(height, p.rows - top);
    Prefetcher ahead(p, row_bytes, top, height);
    for (int left = 0; left < p.columns; left += width) {
      const int columns = std::min(width, p.columns - left);
      const size_t skipped = left / block_weights * block_bytes;
      int length = 0;
      for (int row = 0; row < round_up(rows, kPanel); row += kWideLanes) {
        const int first = std::min(row, rows - 1);
        length = unpack(p.weights + (top + first) * row_bytes + skipped, Band(row_bytes, rows - first),
                        columns, ahead, panel(row) + row % kPanel / kWideLanes);
      }
      for_tiles<Arithmetic::kTokens>(int(p.tokens.size()), [&](int first, auto count) {
        for (int row = 0; row < rows; row += kPanel) {
          multiply_panel<Arithmetic, count>(panel(row), left / Arithmetic::kColumns, length, &p.tokens[first],
                                            p.offset + top + row, rows - row, p.accumulate || left > 0);
        }
      });
    }
  }
}

}  // namespace

Kernel kernel_for(uint32_t format) {
  Kernel kernel{};
  with_unpacked_format(format, [&]<class F>(F) {
    kernel = {&Unpacker<F>::kLayout, few_tokens_product(format), [](const Product& p) {
                multiply<typename Unpacker<F>::Arithmetic>(p, F::kWeights, F::kBytes, unpack<F>);
              }};
  });
  return kernel;
}

}  // namespace strata::cpu
