// Decode rows times a matrix of floats, inside the kernels for quantized ones, which a product may mix with
// it. A warp takes one row for one token.
#pragma once

#include "gpu/product.h"

namespace strata::gpu {

// The blocks that a matrix of floats needs, for up to `tokens` tokens.
inline int float_blocks(const Matrix& m, int tokens, int threads) {
  return divide_up(m.rows * tokens, threads / 32);
}

// `block` counts from the matrix's first. token_of(i) is the i-th of the block's `count` tokens. It awaits
// the kernel's inputs.
STRATA_INLINE void multiply_float_rows(const Product& p, const Matrix& m, const uint8_t* matrix, int block,
                                       int count, auto token_of) {
  const int lane = threadIdx.x % 32, index = block * (blockDim.x / 32) + threadIdx.x / 32;
  const int row = index / count;
  const uint8_t* const weights = matrix + size_t(smaller(row, m.rows - 1)) * m.row_bytes;
  for (unsigned at = 128 * lane; at < m.row_bytes; at += 128 * 32) prefetch(weights + at);
  await_inputs(true);
  if (row >= m.rows) return;
  const int token = token_of(index % count);
  const float* const in = p.in[token];
  const bool aligned =
      !p.swiglu && (reinterpret_cast<uintptr_t>(weights) | reinterpret_cast<uintptr_t>(in)) % 16 == 0;
  float sum = 0;
  quant::with_format(m.format, [&]<class F>(F) {
    if constexpr (!quant::IsQuantized<F>) {
      int column = 8 * lane;
      STRATA_UNROLL_BY(4) for (; aligned && column + 8 <= p.columns; column += 8 * 32) {
        const Floats w = aligned_eight<F>(weights + column * F::kBytes),
                     x = aligned_eight<quant::F32>(in + column);
        STRATA_UNROLL for (int i = 0; i < 8; ++i) sum = fmaf(w.lane[i], x.lane[i], sum);
      }
      STRATA_UNROLL_BY(1) for (; column < p.columns; column += 8 * 32) {
        const Floats w = F::eight(weights + column * F::kBytes), x = p.input(in, column);
        STRATA_UNROLL for (int i = 0; i < 8; ++i) sum =
            column + i < p.columns ? fmaf(w.lane[i], x.lane[i], sum) : sum;
      }
    }
  });
  sum = warp_sum(sum);
  if (lane == 0) p.emit(token, m.first_column + row, sum);
}

}  // namespace strata::gpu
