// Decode rows times a small matrix, on the matrix unit. A wave holds a piece of 16 rows by kDepth columns in
// registers, as halves, before its inputs are ready. It multiplies that by up to kPieceTokens tokens at a
// time.
#pragma once

#include "gpu/matmul.h"

namespace strata::gpu {

constexpr int kPieceTokens = 8;

using UsualFloats = quant::BF16;  // for which the kernels are also built alone

// Of a matrix whose columns are a multiple of 32, and whose floats are aligned. A group of floats is eight of
// every 32 columns, with which neighbouring lanes read neighbouring memory.
// With `Known`, the matrix has floats of that format. Its kernel is then short and has no far jumps.
template <class Known = void>
STRATA_INLINE void load_piece(const Matrix& m, int top, int left, int columns_left, OwnGroups& weights) {
  auto row_of = [&](int n) { return m.data + size_t(smaller(top + own_row(n), m.rows - 1)) * m.row_bytes; };
  auto load = [&]<class F>(F) {
    if constexpr (quant::IsQuantized<F>) {
      STRATA_UNROLL for (int n = 0; n < kOwnGroups; ++n) {
        const int group = smaller(own_group(n), columns_left / 32 - 1);
        widen_group<F>(row_of(n), left / 32 + group, columns_left - 32 * own_group(n), weights[n]);
      }
    } else {
      constexpr int kQuads = F::kBytes / 2;  // of eight columns
      Quad raw[4 * kOwnGroups][kQuads] = {};
      STRATA_UNROLL for (int n = 0; n < 4 * kOwnGroups * kQuads; ++n) {
        const int group = n / kQuads / 4, column = n / kQuads % 4 * 32;
        const Quad* const from =
            reinterpret_cast<const Quad*>(row_of(group) + unsigned(left + 8 * own_group(group)) * F::kBytes);
        if (column < columns_left)
          raw[n / kQuads][n % kQuads] = read_once(from + column / 8 * kQuads + n % kQuads);
      }
      STRATA_UNROLL for (int n = 0; n < 4 * kOwnGroups; ++n) {
        const Quad halves = narrow_eight<F>(raw[n]);
        STRATA_UNROLL for (int i = 0; i < 4; ++i) weights[n / 4][n % 4 * 4 + i] = halves.word[i];
      }
    }
  };
  if constexpr (std::is_void_v<Known>) {
    quant::with_format(m.format, load);
  } else {
    load(Known{});
  }
}

// The tokens' kDepth columns lie `pitch` halves apart. Only the sums of columns below
// kPieceTokens mean anything.
template <class Known = void>
STRATA_INLINE Tile multiply_piece(const Matrix& m, const OwnGroups& weights, const Half* tokens, int pitch) {
  const int group_step = std::is_void_v<Known> && quant::is_quantized(m.format) ? 32 : 8,
            eighth_step = 40 - group_step;
  OwnGroups inputs;
  STRATA_UNROLL for (int n = 0; n < 4 * kOwnGroups; ++n) {
    const int group = n / 4;
    const Half* from =
        tokens + own_row(group) % kPieceTokens * pitch + own_group(group) * group_step + n % 4 * eighth_step;
    const Quad halves = *reinterpret_cast<const Quad*>(from);
    STRATA_UNROLL for (int i = 0; i < 4; ++i) inputs[group][n % 4 * 4 + i] = halves.word[i];
  }
  Tile tile = {};
  STRATA_UNROLL for (int k = 0; k < kDepth / 16; ++k)
      tile.add(own_operand(weights, k), own_operand(inputs, k));
  return tile;
}

using PieceSums = float[kPieceTokens][16];

STRATA_INLINE void store_piece(const Tile& tile, PieceSums& sums) {
  STRATA_UNROLL for (int i = 0; i < kSums; ++i) {
    if (Tile::column(i) < kPieceTokens) sums[Tile::column(i)][Tile::row(i)] = tile.sum[i];
  }
}

}  // namespace strata::gpu
