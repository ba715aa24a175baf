// Where a product has too few blocks to fill the GPU, several share its columns, and a kernel adds their
// sums.
#pragma once

#include "gpu/product.h"

namespace strata::gpu {

// Each of `parts` blocks takes `columns` columns, and writes its sums `out_floats` after those of the one
// before.
struct Split {
  int columns, parts;
  size_t out_floats;
};

// How many parts the product's columns can be cut into.
int most_parts(const Gpu& gpu, const Product& product);

class SplitProduct {
 public:
  // For the tokens from `first` on, in up to `wanted` parts.
  SplitProduct(Step& step, const Product& product, int first, int count, int wanted);

  void add_parts(Step& step) const;  // after the product's kernel

  Product partial;  // what that kernel computes
  Split split;

 private:
  Product whole_;
  int first_, count_, width_ = 0;
  float* sums_;
};

}  // namespace strata::gpu
