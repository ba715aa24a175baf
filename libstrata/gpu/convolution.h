// CONVOLVE for one channel. docs/ops.md has the state's layout, and how a verification batch is replayed.
#pragma once

#include "gpu/step.h"

namespace strata::gpu {

struct Convolution {
  View in, out;
  const float* taps;
  int tap_count, dilation;
  uint32_t flags;
  size_t state_offset;
};

// The spans of a sequence are consecutive rows, so only the state of the first one, `head`, is ever read.
class Channel {
 public:
  STRATA_INLINE Channel(const Convolution& c, const Span& head, int channel)
      : c_(c),
        channel_(channel),
        history_((c.tap_count - 1) * c.dilation),
        first_row_(head.row),
        before_(reinterpret_cast<const float*>(head.state_in + c.state_offset) +
                size_t(head.replay + history_) * c.out.width) {}

  // What an earlier step wrote may be fetched before the inputs are ready.
  STRATA_INLINE void prefetch_state() const {
    prefetch(c_.taps + channel_ * c_.tap_count);
    STRATA_UNROLL_BY(1)
    for (int back = 1; back <= history_; ++back) prefetch(before_ - back * c_.out.width + channel_);
  }

  // Up to kRows rows, from `first` to before `end`.
  template <int kRows>
  STRATA_INLINE void convolve(int first, int end) const {
    float totals[kRows] = {};
    auto add = [&](int k, auto input_of) {
      const float tap = c_.taps[channel_ * c_.tap_count + k];
      STRATA_UNROLL for (int i = 0; i < kRows; ++i) totals[i] = fmaf(tap, input_of(i), totals[i]);
    };
    // Inside a prompt, neighbouring rows share most of their inputs.
    if (kRows > kUsualTaps && c_.tap_count == kUsualTaps && c_.dilation == 1 &&
        first - history_ >= first_row_ && first + kRows <= end) {
      float window[kRows + kUsualTaps - 1];
      STRATA_UNROLL for (int i = 0; i < kRows + kUsualTaps - 1; ++i) window[i] =
          c_.in[first - history_ + i][channel_];
      STRATA_UNROLL for (int k = 0; k < kUsualTaps; ++k) add(k, [&](int i) { return window[i + k]; });
    } else {
      STRATA_UNROLL_BY(4)
      for (int k = 0; k < c_.tap_count; ++k)
        add(k, [&](int i) { return input(smaller(first + i, end - 1) - history_ + k * c_.dilation); });
    }
    STRATA_UNROLL for (int i = 0; i < kRows; ++i) {
      if (first + i >= end) break;
      const float total = c_.flags & STRATA_SILU ? silu(totals[i]) : totals[i];
      float& out = c_.out[first + i][channel_];
      out = c_.flags & STRATA_ACCUMULATE ? out + total : total;
    }
  }

  // Writes a span's state, kRows rows at a time, of which this thread takes the `nth` of every `every`.
  template <int kRows>
  STRATA_INLINE void keep(const Span& span, int nth, int every) const {
    float* after = reinterpret_cast<float*>(span.state_out + c_.state_offset) + channel_;
    const int end = span.row + span.rows, begin = (span.tentative ? span.row : end) - history_;
    STRATA_UNROLL_BY(1) for (int first = begin + nth * kRows; first < end; first += every * kRows) {
      float kept[kRows];
      STRATA_UNROLL for (int i = 0; i < kRows; ++i) kept[i] = input(smaller(first + i, end - 1));
      STRATA_UNROLL for (int i = 0; i < kRows; ++i) {
        if (first + i < end) after[size_t(first + i - begin) * c_.out.width] = kept[i];
      }
    }
  }

 private:
  static constexpr int kUsualTaps = 4;

  STRATA_INLINE float input(int row) const {
    return (row >= first_row_ ? c_.in[row] : before_ + ptrdiff_t(row - first_row_) * c_.out.width)[channel_];
  }

  const Convolution& c_;
  int channel_, history_, first_row_;
  const float* before_;
};

}  // namespace strata::gpu
