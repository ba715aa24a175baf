// The product in plain floats, with no shared memory and no special instruction. It stands in for a kernel
// that fails its self-test, and takes rows that are too long for shared memory.
#include "gpu/product.h"

namespace strata::gpu {
namespace {

constexpr int kWarps = 8;

// Block (token, rows of one matrix). A warp takes a row.
__global__ void __launch_bounds__(32 * kWarps) multiply(Product p, int first, int first_block) {
  await_inputs(true);  // the next product may read the routes at once
  const int token = first + blockIdx.x, block = first_block + blockIdx.y, lane = threadIdx.x % 32;
  const Matrix m = p.matrix_of(block, p.shared_route && (token + 1) % p.in.per_row == 0);
  const uint8_t* const matrix = p.routes ? p.routes[token].matrices[m.slot] : m.data;
  const int row = (block - m.first_block) * kWarps + threadIdx.x / 32;
  if (!matrix || row >= m.rows) return;
  const uint8_t* const weights = matrix + size_t(row) * m.row_bytes;
  float sum = 0;
  for (int column = 8 * lane; column < p.columns; column += 8 * 32) {
    Floats w{};
    quant::with_format(m.format, [&]<class F>(F) {
      if constexpr (quant::IsQuantized<F>) {
        const Group group = unpack<F>(weights, column / 32);
        uint32_t codes[2] = {};
        STRATA_UNROLL for (int i = 0; i < 8; ++i) codes[i % 2] |= i / 2 == lane % 4 ? group.codes.word[i] : 0;
        const float scale = lane & 2 ? group.scale[1] : group.scale[0],
                    minimum = lane & 2 ? group.minimum[1] : group.minimum[0];
        w = Floats::of([&](int i) { return scale * float(int8_t(codes[i / 4] >> i % 4 * 8)) - minimum; });
      } else {
        w = F::eight(weights + column * F::kBytes);
      }
    });
    const Floats x = p.input(p.in[token], column);
    STRATA_UNROLL for (int i = 0; i < 8; ++i) sum =
        column + i < p.columns ? fmaf(w.lane[i], x.lane[i], sum) : sum;
  }
  sum = warp_sum(sum);
  if (lane == 0) p.emit(token, m.first_column + row, sum);
}

}  // namespace

void multiply_plainly(Step& step, Product p, int first, int count) {
  const int blocks = p.deal_blocks(kWarps);
  for (int block = 0; block < blocks; block += kMostBlocksInY)
    step.launch(multiply, dim3(count, smaller(kMostBlocksInY, blocks - block)), 32 * kWarps, 0, p, first,
                block);
}

}  // namespace strata::gpu
