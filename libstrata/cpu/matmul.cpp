// The product for prompt rows, which is bound by arithmetic.
//
// Weights are unpacked once into panels, whose lanes are rows of the matrix. A tile of tokens then runs down
// each panel with its sums in registers, and never adds across lanes. Only the unpacking knows the format.
//
// TileDot<magnitude, span> comes from the SIMD layer, and is the fastest exact way to sum `span` products:
//   kBias          what to add to the weights; seeds(inputs), summed with add(), starts a sum that cancels it
//   part(q, i)     the i-th of the kParts operands made from each 32-bit lane of four codes
//   step, finish   multiply operands into a sum, and turn that into floats
//   kTokens        how many tokens' sums fit in registers
#include "cpu/product.h"
#include "cpu/strip.h"
#include "cpu/tile.h"

namespace strata::cpu {
namespace {

using quant::Block;

constexpr int kBlockRows = 64;       // panels of this many rows...
constexpr int kBlockColumns = 1024;  // ...and columns stay in the second-level cache

// Adds `rows` lanes of a tile's results to the tokens' outputs.
template <int kTokens>
STRATA_INLINE void emit(const PanelRow (&sums)[kTokens], const Token* tokens, int offset, int rows,
                        bool add) {
  STRATA_UNROLL for (int t = 0; t < kTokens; ++t) {
    float* out = tokens[t].output + offset;
    if (rows >= kPanel) [[likely]] {
      STRATA_UNROLL for (int v = 0; v < kVectors; ++v, out += kLanes) {
        store(out, fma(splat<Vec>(tokens[t].gain), sums[t].v[v], add ? load<Vec>(out) : Vec{}));
      }
    } else {
      float lanes[kPanel];
      store(lanes, sums[t]);
      for (int i = 0; i < rows; ++i) out[i] = fma(tokens[t].gain, lanes[i], add ? out[i] : 0.0f);
    }
  }
}

// The panels and the tile of every format whose codes Dot can sum.
template <class Dot, int kSpan, bool kHasMinimum>
struct IntegerTile {
  static constexpr int kHalves = 32 / kSpan, kTokens = Dot::kTokens;

  struct Weights {  // 32 columns of a panel
    IntVec codes[8][Dot::kParts][kVectors];
    Vec factors[1 + kHasMinimum][kHalves][kVectors];  // scales, then negated minimums
  };

  struct Inputs {  // 32 columns of a token
    int32_t codes[Dot::kParts][8];
    float scale;
    int32_t seeds[kHalves];
    float sums[kHasMinimum ? kHalves : 1];
  };

  static void pack(const float* values, int first, int count, int, uint8_t* row) {
    Inputs* inputs = reinterpret_cast<Inputs*>(row) + first / 32;
    for (const float* end = values + count; values < end; values += 32, ++inputs) {
      const Group group = quantize(values);
      const Bytes codes = narrow(group.codes);
      for (int i = 0; i < Dot::kParts; ++i) store(inputs->codes[i], Dot::part(std::bit_cast<Ints>(codes), i));
      inputs->scale = group.scale;
      for (int h = 0; h < kHalves; ++h) {
        const Ints in_span = ((quant::number(quant::kAllGroups) / (8 / kHalves) ^ h) - 1) >> 31;
        if constexpr (Dot::kBias != 0) inputs->seeds[h] = reduce(Dot::seeds(codes) & in_span, Dot::add);
        if constexpr (kHasMinimum) {
          const Ints* c = group.codes + 2 * h;
          inputs->sums[h] = group.scale * float(sum(kHalves == 1 ? c[0] + c[1] + c[2] + c[3] : c[0] + c[1]));
        }
      }
    }
  }

  static constexpr Layout kLayout = {[](int columns) { return columns / 32 * sizeof(Inputs); }, pack};

  template <int kCount>
  [[gnu::noinline]] static void multiply(const Weights* panel, size_t first, size_t groups,
                                         const Token* tokens, int offset, int rows, bool add) {
    const Inputs* inputs[kCount];
    STRATA_UNROLL for (int t = 0; t < kCount; ++t) inputs[t] =
        reinterpret_cast<const Inputs*>(tokens[t].input) + first;
    PanelRow totals[kCount] = {};
    for (size_t g = 0; g < groups; ++g) {
      const Weights& w = panel[g];
      _Pragma("GCC unroll 2") for (int h = 0; h < kHalves; ++h) {
        IntVec sums[kCount][kVectors];
        STRATA_UNROLL for (int t = 0; t < kCount; ++t) {
          STRATA_UNROLL for (IntVec& sum : sums[t]) sum =
              splat<IntVec>(Dot::kBias ? inputs[t][g].seeds[h] : 0);
        }
        STRATA_UNROLL for (int step = 0; step < kSpan / 4 * Dot::kParts; ++step) {
          const int quad = 4 * h + step / Dot::kParts, part = step % Dot::kParts;
          STRATA_UNROLL for (int t = 0; t < kCount; ++t) {
            const IntVec input = splat<IntVec>(inputs[t][g].codes[part][quad]);
            STRATA_UNROLL for (int v = 0; v < kVectors; ++v) {
              sums[t][v] = Dot::step(sums[t][v], w.codes[quad][part][v], input);
            }
          }
        }
        STRATA_UNROLL for (int t = 0; t < kCount; ++t) {
          STRATA_UNROLL for (int v = 0; v < kVectors; ++v) {
            Vec& total = totals[t].v[v];
            total = fma(Dot::finish(sums[t][v]), w.factors[0][h][v] * inputs[t][g].scale, total);
            if constexpr (kHasMinimum)
              total = fma(w.factors[1][h][v], splat<Vec>(inputs[t][g].sums[h]), total);
          }
        }
      }
    }
    emit(totals, tokens, offset, rows, add);
  }
};

struct FloatTile {
  static constexpr int kTokens = kTileRows;
  static constexpr const Layout& kLayout = kFloatLayout;

  struct Weights {
    PanelRow columns[32];
  };

  template <int kCount>
  [[gnu::noinline]] static void multiply(const Weights* panel, size_t first, size_t groups,
                                         const Token* tokens, int offset, int rows, bool add) {
    const float* inputs[kCount];
    for (int t = 0; t < kCount; ++t) inputs[t] = reinterpret_cast<const float*>(tokens[t].input) + 32 * first;
    PanelRow totals[kCount] = {};
    multiply_tile(totals, reinterpret_cast<const PanelRow*>(panel), int(32 * groups),
                  [&](int t, int k) { return inputs[t][k]; });
    emit(totals, tokens, offset, rows, add);
  }
};

// Stores eight values as the lanes of a panel that begin at `lane`.
STRATA_INLINE void store_lanes(void* vectors, int lane, auto eight) {
  store(static_cast<int32_t*>(vectors) + lane, eight);
}

// unpack() fills eight lanes of a panel from `columns` weights of eight rows.
template <class F>
struct Unpacker {
  using Tile = FloatTile;

  static void unpack(const Block (&rows)[8], int columns, Tile::Weights* panel, int lane) {
    for (int column = 0; column < round_up(columns, 32); column += 8) {
      Ints square[8];
      STRATA_UNROLL for (int r = 0; r < 8; ++r) {
        square[r] =
            std::bit_cast<Ints>(quant::some_floats<F>(rows[r] + column * F::kBytes, columns - column));
      }
      transpose(square);
      STRATA_UNROLL for (int i = 0; i < 8; ++i)
          store_lanes(&panel[column / 32].columns[column % 32 + i], lane, square[i]);
    }
  }
};

template <quant::IsQuantized F>
struct Unpacker<F> {
  // Codes that count from zero are centred, so that their sums are as small as they can be.
  static constexpr int kCentre = F::kHasMinimum ? (F::kHighest + 1) / 2 : 0, kGroups = F::kWeights / 32;
  using Dot = TileDot<std::max(kCentre - F::kLowest, F::kHighest - kCentre), F::kSpan>;
  using Tile = IntegerTile<Dot, F::kSpan, F::kHasMinimum>;

  STRATA_INLINE static auto factor(int which, Block block, auto g, int half) {
    if constexpr (F::kHasMinimum) {
      if (which) return F::scale(block, g, half) * float(kCentre) - F::minimum(block, g, half);
    }
    return F::scale(block, g, half);
  }

  static void unpack(const Block (&rows)[8], int columns, typename Tile::Weights* panel, int lane) {
    const size_t bytes = size_t(columns) / F::kWeights * F::kBytes;
    for (size_t at = 0; at < bytes; at += F::kBytes, panel += kGroups) {
      Ints codes[kGroups][8], factors[1 + F::kHasMinimum][Tile::kHalves][8];
      for (int r = 0; r < 8; ++r) {
        const Block block = rows[r] + at;
        const StripCodes<F, Dot::kBias - kCentre> strip(block);
        STRATA_UNROLL for (int g = 0; g < kGroups; ++g) {
          codes[g][r] =
              std::bit_cast<Ints>(group_of_row(strip.at(g - g % kRowGroups, kGroups), g % kRowGroups));
        }
        STRATA_UNROLL for (int i = 0; i < (1 + F::kHasMinimum) * Tile::kHalves; ++i) {
          const int which = i / Tile::kHalves, h = i % Tile::kHalves;
          if constexpr (kGroups == 8) {
            factors[which][h][r] = std::bit_cast<Ints>(factor(which, block, quant::kAllGroups, h));
          } else {
            for (int g = 0; g < kGroups; ++g)
              store_lanes(panel[g].factors[which][h], lane + r, factor(which, block, g, h));
          }
        }
      }
      for (int g = 0; g < kGroups; ++g) {
        transpose(codes[g]);
        STRATA_UNROLL for (int i = 0; i < 8 * Dot::kParts; ++i) {
          const int quad = i / Dot::kParts, part = i % Dot::kParts;
          store_lanes(panel[g].codes[quad][part], lane, Dot::part(codes[g][quad], part));
        }
      }
      for (int i = 0; kGroups == 8 && i < (1 + F::kHasMinimum) * Tile::kHalves; ++i) {
        const int which = i / Tile::kHalves, h = i % Tile::kHalves;
        transpose(factors[which][h]);
        STRATA_UNROLL for (int g = 0; g < 8; ++g)
            store_lanes(panel[g].factors[which][h], lane, factors[which][h][g]);
      }
    }
  }
};

template <class Tile>
using Unpack = void(const Block (&rows)[8], int columns, typename Tile::Weights* panel, int lane);

template <class Tile>
[[gnu::noinline]] void multiply_blocks(const Product& p, int block_weights, size_t block_bytes,
                                       Unpack<Tile>* unpack) {
  static_assert(kBlockRows / kPanel * kBlockColumns / 32 * sizeof(typename Tile::Weights) <= kProductScratch);
  auto* panels = reinterpret_cast<typename Tile::Weights*>(p.scratch);
  const size_t row_bytes = p.columns / block_weights * block_bytes;
  const int width =
      round_up(divide_up(p.columns, divide_up(p.columns, kBlockColumns)), std::max(32, block_weights));
  for (int top = 0; top < p.rows; top += kBlockRows) {
    const int rows = std::min(kBlockRows, p.rows - top);
    for (int left = 0; left < p.columns; left += width) {
      const int columns = std::min(width, p.columns - left), groups = divide_up(columns, 32);
      const Block corner = p.weights + top * row_bytes + left / block_weights * block_bytes;
      const size_t bytes = columns / block_weights * block_bytes;
      for (int row = 0; row < round_up(rows, kPanel); row += 8) {
        Block eight[8];  // lanes past the end repeat the last row
        for (int r = 0; r < 8; ++r) {
          eight[r] = corner + std::min(row + r, rows - 1) * row_bytes;
          for (size_t line = 0; line < bytes; line += 64)
            __builtin_prefetch(eight[r] + 8 * row_bytes + line, 0, 2);
        }
        unpack(eight, columns, panels + row / kPanel * groups, row % kPanel);
      }
      for_tiles<Tile::kTokens>(int(p.tokens.size()), [&](int first, auto count) {
        for (int row = 0; row < rows; row += kPanel) {
          Tile::template multiply<count>(panels + row / kPanel * groups, left / 32, groups, &p.tokens[first],
                                         p.offset + top + row, rows - row, p.accumulate || left > 0);
        }
      });
    }
  }
}

}  // namespace

Kernel prompt_kernel(uint32_t format) {
  Kernel kernel{};
  quant::with_format(format, [&]<class F>(F) {
    using Tile = typename Unpacker<F>::Tile;
    kernel = {&Tile::kLayout, [](const Product& p) {
                multiply_blocks<Tile>(p, F::kWeights, F::kBytes, Unpacker<F>::unpack);
              }};
  });
  return kernel;
}

}  // namespace strata::cpu
