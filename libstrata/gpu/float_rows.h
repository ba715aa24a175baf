// Decode rows times a matrix of floats, inside the kernels for quantized ones, which a product may mix with
// it. A warp takes one row, for one token or for a few.
#pragma once

#include "gpu/product.h"

namespace strata::gpu {

// The blocks that a matrix of floats needs, for up to `tokens` tokens, of which a warp takes `each`.
inline int float_blocks(const Matrix& m, int tokens, int threads, int each = 1) {
  return divide_up(m.rows * divide_up(tokens, each), threads / 32);
}

// `block` counts from the matrix's first. token_of(i) is the i-th of the block's `count` tokens. It awaits
// the kernel's inputs.
template <int kEach = 1, class TokenOf>
STRATA_INLINE void multiply_float_rows(const Product& p, const Matrix& m, const uint8_t* matrix, int block,
                                       int count, TokenOf token_of) {
  const int lane = threadIdx.x % 32, index = block * (blockDim.x / 32) + threadIdx.x / 32;
  const int warps = divide_up(count, kEach);  // of a row
  const int row = index / warps, first = index % warps * kEach;
  const uint8_t* const weights = matrix + size_t(smaller(row, m.rows - 1)) * m.row_bytes;
  for (unsigned at = 128 * lane; at < m.row_bytes; at += 128 * 32) prefetch(weights + at);
  await_inputs(true);
  if (row >= m.rows) return;
  const float* in[kEach];
  uintptr_t addresses = reinterpret_cast<uintptr_t>(weights);
  STRATA_UNROLL for (int t = 0; t < kEach; ++t) {
    in[t] = p.in[token_of(smaller(first + t, count - 1))];
    addresses |= reinterpret_cast<uintptr_t>(in[t]);
  }
  const bool aligned = !p.swiglu && addresses % 16 == 0;
  float sums[kEach] = {};
  quant::with_format(m.format, [&]<class F>(F) {
    if constexpr (!quant::IsQuantized<F>) {
      int column = 8 * lane;
      STRATA_UNROLL_BY(4) for (; aligned && column + 8 <= p.columns; column += 8 * 32) {
        const Floats w = aligned_eight<F>(weights + column * F::kBytes);
        STRATA_UNROLL for (int t = 0; t < kEach; ++t) {
          const Floats x = aligned_eight<quant::F32>(in[t] + column);
          STRATA_UNROLL for (int i = 0; i < 8; ++i) sums[t] = fmaf(w.lane[i], x.lane[i], sums[t]);
        }
      }
      STRATA_UNROLL_BY(1) for (; column < p.columns; column += 8 * 32) {
        const Floats w = F::eight(weights + column * F::kBytes);
        STRATA_UNROLL for (int t = 0; t < kEach; ++t) {
          const Floats x = p.input(in[t], column);
          STRATA_UNROLL for (int i = 0; i < 8; ++i) sums[t] =
              column + i < p.columns ? fmaf(w.lane[i], x.lane[i], sums[t]) : sums[t];
        }
      }
    }
  });
  STRATA_UNROLL for (int t = 0; t < kEach; ++t) {
    if (first + t >= count) break;
    const int token = token_of(first + t);
    const float sum = warp_sum(sums[t]);
    if (lane == 0) p.emit(token, m.first_column + row, sum);
  }
}

}  // namespace strata::gpu
