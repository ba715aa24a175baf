// How matvec_routed.cu cuts a product into blocks, and where a block keeps things in shared memory.
#pragma once

#include <optional>

#include "gpu/product.h"

namespace strata::gpu {

constexpr int kRowsMargin = 16;  // bytes on either side of a warp's rows, since copies and loads are aligned

// Two such blocks fill a processor's registers.
STRATA_EVERYWHERE constexpr int most_warps(int tokens) { return tokens == 1 ? 16 : 12; }

// A matrix, and how it is cut.
struct Cut {
  STRATA_EVERYWHERE int warp_rows() const { return 2 * 32 >> slice_bits; }

  Matrix m;
  int slice_bits, copy_bits;
  int blocks, block_rows;
};

// Places in shared memory are in bytes.
struct RoutedLayout {
  Cut cuts[4];                            // of the product's matrices
  int blocks;                             // of a routed matrix
  int inputs_at, weights_at, warp_bytes;  // the codebook comes first
  int token_bytes;
};

struct RoutedLaunch {
  RoutedLayout layout;
  dim3 grid;
  int held;  // the most tokens of a block
  int warps, shared_bytes;
  bool is_one_round;  // the routed experts' blocks all run at once
};

// There is none if the rows are too long for shared memory.
std::optional<RoutedLaunch> plan_routed(const Step& step, const Product& product);

}  // namespace strata::gpu
