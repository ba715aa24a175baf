// A small copy of the output matrix, from which the draft head guesses.
#pragma once

#include "gpu/product.h"

namespace strata::gpu {

// Lane l of warp w has row l * warps + w. A weight is about mean + deviation * step * (code - 1.5).
struct Sketch {
  Quad* codes;     // by warp, 64 columns and lane; null if there is no sketch
  float* steps;    // by warp and lane
  float* moments;  // each column's mean, and then each one's mean square
  int columns, warps;
};

// With fewer than four bits for a weight, the matrix itself is hardly more to read.
STRATA_EVERYWHERE constexpr bool is_worth_a_sketch(int block_weights, int block_bytes) {
  return block_weights > 1 && 2 * block_bytes >= block_weights;
}

// 0 if the op has none.
size_t sketch_bytes(const Gpu& gpu, const strata_op& op, std::span<const strata_op> following);
Sketch prepare_sketch(const strata_op& op, const Loader& loader);

// Takes the product's place, or returns false if this step needs the product.
bool guess(Step& step, const Product& product, const Sketch& sketch);

}  // namespace strata::gpu
