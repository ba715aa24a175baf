// How matvec.cu cuts a product into blocks, and where a block keeps things in shared memory.
#pragma once

#include <optional>

#include "gpu/product.h"

namespace strata::gpu {

constexpr int kMostDenseThreads = 384, kMostDenseTokens = 8;  // of a block

// Rows whose length is an even multiple of 16 bytes would meet in the same banks.
STRATA_EVERYWHERE int pitch_of(const Matrix& m) { return m.row_bytes + (m.row_bytes % 32 ? 0 : 16); }

struct DenseLayout {
  int units;
  int part_size, part_bits;    // a result is the sum of 2^part_bits parts of so many units
  int row_bits;                // a block has 2^row_bits rows
  int codebook_at, inputs_at;  // in shared memory, where the weights come first
  int tokens, held;            // of the product, and the most of one block
};

struct DenseLaunch {
  DenseLayout layout;
  int threads, shared_bytes;
  int room;       // the tokens that its kernel is built for
  bool is_batch;  // whether that uses tensor cores
};

// There is none if the rows are too long for shared memory.
std::optional<DenseLaunch> plan_dense(const Gpu& gpu, const Product& product, int tokens);

}  // namespace strata::gpu
