// Picking tokens from rows of logits.
#pragma once

#include "gpu/step.h"

namespace strata::gpu {

constexpr int kPickSlices = 32;  // of a row
constexpr int kPicksAtOnce = 16;

// A key for each slice of one row.
struct PickScratch {
  uint64_t bests[kPickSlices], winners[kPickSlices];
};

// `scratch` has room for kPicksAtOnce.
void launch_picks(const Step& step, const strata_pick* picks, int count, PickScratch* scratch);

}  // namespace strata::gpu
