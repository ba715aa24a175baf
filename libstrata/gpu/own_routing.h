// In a step of one decode row, each block of the experts' first product finds its own route, in less time
// than another launch takes. A block without a product records them all. `chosen` is as in choice.h.
#pragma once

#include "gpu/dispatch.h"
#include "gpu/expert_inputs.h"

namespace strata::gpu {

// Only the first warp of block x = 0 has work. The next kernel starts after it, and so finds the routes.
STRATA_INLINE void record_routes(const Router& r, float* chosen) {
  if (blockIdx.x || threadIdx.x >= 32) return;
  prefetch_slots(r.placement);
  await_earlier_kernels();
  choose<false>(r.choice, 0, chosen);
  write_choice(r.choice, 0, chosen);
  dispatch(r, 0, 1, chosen);
  __threadfence();
}

// The first warp finds the `nth` route, while the others round the input. A barrier must follow.
STRATA_INLINE void route_and_round(const Router& r, int nth, float* chosen, Route& found, InputUnit* units) {
  await_inputs(true);
  if (threadIdx.x >= 32) {
    const View& input = r.placement.input;
    const int eighths = units_of(input.width) * (kUnit / 8);
    STRATA_UNROLL_BY(1) for (int i = threadIdx.x - 32; i < round_up(eighths, 32); i += blockDim.x - 32) {
      put_eighth(units, i, eighths, read_eight(input[0] + 8 * i, input.width - 8 * i));
    }
    return;
  }
  choose<false>(r.choice, 0, chosen);
  Intake::follow_own_writes();  // weights take the place of `chosen`
  const Route route = locate(r, 0, threadIdx.x, chosen, [](int) { return 0; });
  if (int(threadIdx.x) == nth) found = route;
}

}  // namespace strata::gpu
