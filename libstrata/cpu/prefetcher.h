// Fetches the next rows of a product's weights, in order, at the pace at which the present ones are read.
//
// Hardware prefetchers stop at the end of each page, and cannot know which expert comes next. Fetching
// further ahead, or in several streams, loses a tenth on a machine whose memory others use too.
#pragma once

#include "cpu/math.h"
#include "cpu/product.h"

namespace strata::cpu {

class Prefetcher {
 public:
  // For while the `rows` rows from `top` on are read.
  Prefetcher(const Product& p, size_t row_bytes, int top, int rows)
      : next_(top + rows < p.rows ? p.weights + (top + rows) * row_bytes : p.next_weights) {}

  template <int kBytes>
  STRATA_INLINE void advance() {
    STRATA_UNROLL for (int line = 0; line < kBytes; line += 64)
        __builtin_prefetch(next_ + line, 0, kSecondLevel);
    next_ += kBytes;
    asm volatile("" : "+r"(next_));  // or GCC gathers a block's prefetches into a burst, which stalls
  }

 private:
  static constexpr int kSecondLevel = 2;  // long rows would not fit in the first-level cache

  const uint8_t* next_;
};

}  // namespace strata::cpu
