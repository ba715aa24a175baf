// Fetches the next rows of a product's weights, in order, at the pace at which the present ones are read.
//
// Hardware prefetchers stop at the end of each page, and cannot know which expert comes next.
#pragma once

#include "cpu/math.h"
#include "cpu/product.h"

namespace strata::cpu {

class Prefetcher {
 public:
  // For while the `rows` neighbouring rows from `top` on are read.
  Prefetcher(const Product& p, size_t row_bytes, int top, int rows)
      : next_(top + rows < p.rows ? p.weights + (top + rows) * row_bytes : p.next_weights) {}

  // For while each lane reads a stream of its own from `first` on, `spacing` bytes after the lane before.
  Prefetcher(const uint8_t* first, size_t spacing) : next_(first + kLead), spacing_(spacing) {}

  static void start_streams(const uint8_t* first, size_t spacing) {
    for (int lane = 0; lane < kWideLanes; ++lane) fetch<kLead>(first + lane * spacing);
  }

  // Streams take turns.
  template <int kBytes>
  STRATA_INLINE void advance() {
    fetch<kBytes>(next_);
    next_ += !spacing_ ? kBytes : ++turn_ % kWideLanes ? spacing_ : kBytes - (kWideLanes - 1) * spacing_;
    asm volatile("" : "+r"(next_));  // or GCC gathers a block's prefetches into a burst, which stalls
  }

 private:
  static constexpr int kLead = 320;       // bytes; from 256 to 450 do as well
  static constexpr int kSecondLevel = 2;  // long rows would not fit in the first-level cache

  template <int kBytes>
  STRATA_INLINE static void fetch(const uint8_t* from) {
    STRATA_UNROLL for (int line = 0; line < kBytes; line += 64)
        __builtin_prefetch(from + line, 0, kSecondLevel);
  }

  const uint8_t* next_;
  ptrdiff_t spacing_ = 0;
  unsigned turn_ = 0;
};

}  // namespace strata::cpu
