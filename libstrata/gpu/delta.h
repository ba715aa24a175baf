// GATED_DELTA, as its two kernels see it: one takes rows in turn, and one takes a prompt's in chunks.
#pragma once

#include "gpu/step.h"

namespace strata::gpu {

struct Delta {
  View mixed, gates, gate, out;
  const float *rates, *biases, *norm;
  int heads, key_heads, width;
  float epsilon;
  bool silu;
  size_t state_offset;
};

STRATA_INLINE float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

// Of a head that a wave holds, four values to a lane.
STRATA_INLINE float squared_length(const float (&x)[4]) {
  return wave_sum(fmaf(x[0], x[0], x[1] * x[1]) + fmaf(x[2], x[2], x[3] * x[3])) + 1e-6f;
}

// Takes each prompt's state, which is in its first span's `state_out`, through its rows.
void advance_in_chunks(Step& step, const Delta& d);

}  // namespace strata::gpu
