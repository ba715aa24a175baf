// Fetches the next stretch of a product's weights at the pace at which this one is read.
//
// Hardware prefetchers stop at the end of each page, and cannot know which expert comes next. A core gets
// more from its memory by several streams than by one, so a stretch is cut into parts that take turns.
#pragma once

#include "cpu/math.h"
#include "cpu/product.h"

namespace strata::cpu {

class Prefetcher {
 public:
  // A power of two: whole bands, with enough bytes for each part to have pages of its own.
  static int stretch_rows(size_t row_bytes) {
    return std::bit_ceil(std::max<size_t>(kWideLanes, kStretchBytes / row_bytes));
  }

  Prefetcher() = default;
  // For while the `rows` rows from `top` on are read.
  Prefetcher(const Product& p, size_t row_bytes, int top, int rows)
      : next_(top + rows < p.rows ? p.weights + (top + rows) * row_bytes : p.next_weights),
        part_(std::min(rows, p.rows - top) * row_bytes / kParts),
        end_(next_ + kParts * part_) {}

  template <int kBytes>
  STRATA_INLINE void advance() {
    STRATA_UNROLL for (int line = 0; line < kBytes; line += 64)
        __builtin_prefetch(next_ + line, 0, kSecondLevel);
    next_ += part_;
    if (next_ >= end_) next_ += kBytes - kParts * part_;
  }

 private:
  static constexpr size_t kParts = 4, kStretchBytes = 32 << 10;
  static constexpr int kSecondLevel = 2;  // two stretches would not fit in the first-level cache

  const uint8_t* next_ = nullptr;
  size_t part_ = 0;
  const uint8_t* end_ = nullptr;
};

}  // namespace strata::cpu
