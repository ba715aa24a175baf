// GATED_DELTA, as its two kernels see it: one takes rows in turn, and one takes a prompt's in chunks.
#pragma once

#include "gpu/convolution.h"

namespace strata::gpu {

struct Delta {
  View mixed, gates, gate, out;
  const float *rates, *biases, *norm;
  int heads, key_heads, width;
  float epsilon;
  bool silu, grouped;
  size_t state_offset;

  STRATA_INLINE int sharing() const { return heads / key_heads; }
  STRATA_INLINE int key_head_of(int head) const { return grouped ? head / sharing() : head % key_heads; }
  // The nth of the heads that read a key head.
  STRATA_INLINE int head_of(int key_head, int n) const {
    return grouped ? key_head * sharing() + n : n * key_heads + key_head;
  }
  // Columns of `gates`.
  STRATA_INLINE int beta_of(int head) const { return grouped ? head + head / sharing() * sharing() : head; }
  STRATA_INLINE int alpha_of(int head) const { return beta_of(head) + (grouped ? sharing() : heads); }
};

STRATA_INLINE float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

// Of a head that a warp holds, four values to a lane.
STRATA_INLINE float squared_length(const float (&x)[4]) {
  return warp_sum(fmaf(x[0], x[0], x[1] * x[1]) + fmaf(x[2], x[2], x[3] * x[3])) + 1e-6f;
}

Delta delta_of(const strata_op& op, const Loader& loader);
void run_delta(Step& step, const Delta& d);

// For a step of decode rows alone: the convolution that makes `mixed` too, and all in one launch.
void decode_delta(Step& step, const Convolution& c, const Delta& d);

// Takes each prompt's state, which is in its first span's `state_out`, through its rows.
void advance_in_chunks(Step& step, const Delta& d);

}  // namespace strata::gpu
