// Fetches the next rows of a product's weights, in order, at the pace at which the present ones are read.
//
// Hardware prefetchers stop at the end of each page, and cannot know which expert comes next. A stream for
// each lane gains a tenth on Zen 3, but loses a third on Zen 5.
#pragma once

#include "cpu/math.h"
#include "cpu/product.h"

namespace strata::cpu {

class Prefetcher {
 public:
  // For while the `rows` rows from `top` on are read.
  Prefetcher(const Product& p, size_t row_bytes, int top, int rows) {
    const size_t band = rows * row_bytes, end = p.rows * row_bytes;
    const size_t ahead = top * row_bytes + std::min(end, (kLeastLead + band - 1) / band * band);
    auto address = [&](size_t at) { return at < end ? p.weights + at : p.next_weights + (at - end); };
    next_ = address(ahead);
    to_band_after_ = intptr_t(address(ahead + band)) - intptr_t(next_);
  }

  // With AVX-512, one token outruns the memory, and Zen 5 then drops prefetches. So each line is asked for
  // twice.
  template <int kBytes, bool kOneToken = false>
  STRATA_INLINE void advance() {
    fetch<kBytes>(intptr_t(next_));
    if constexpr (kOneToken && kLanes == 16) fetch<kBytes>(intptr_t(next_) + to_band_after_);
    next_ += kBytes;
    asm volatile("" : "+r"(next_));  // or GCC gathers a block's prefetches into a burst, which stalls
  }

 private:
  static constexpr size_t kLeastLead = 8192;  // bytes; with less, the memory cannot answer in time
  static constexpr int kFirstLevel = 3;       // on Zen 5, the second is up to 8% slower

  template <int kBytes>
  STRATA_INLINE static void fetch(intptr_t from) {
    STRATA_UNROLL for (int line = 0; line < kBytes; line += 64)
        __builtin_prefetch(reinterpret_cast<const void*>(from + line), 0, kFirstLevel);
  }

  const uint8_t* next_;
  intptr_t to_band_after_;
};

}  // namespace strata::cpu
