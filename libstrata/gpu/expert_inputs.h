// Decode rows, rounded to bytes for their products with quantized experts.
#pragma once

#include "gpu/product.h"

namespace strata::gpu {

// A unit of one token.
struct alignas(16) InputUnit {
  Quad codes[2][kUnitGroups];  // by half and group
  float scales[kUnitGroups];
  float sums[kUnitGroups];  // of the codes, times the scale

  STRATA_INLINE Bytes group(int g) const {
    const Quad halves[2] = {codes[0][g], codes[1][g]};
    return Bytes::of([&](int i) { return halves[i / 4].word[i % 4]; });
  }
};

STRATA_EVERYWHERE int rounded_bytes(int columns) { return units_of(columns) * sizeof(InputUnit); }

// Rounds eight columns. A warp calls this together, and lanes from `end` on write nothing.
STRATA_INLINE void put_eighth(InputUnit* units, int eighth, int end, const Floats& x) {
  const Quarter quarter = quantize(x);
  const float sum = sum_of_group(quarter);
  if (eighth >= end) return;
  const unsigned place = eighth;
  const unsigned g = place / 4 % kUnitGroups;
  InputUnit& unit = units[place / (kUnit / 8)];
  STRATA_UNROLL for (int i = 0; i < 2; ++i) unit.codes[place / 2 % 2][g].word[place % 2 * 2 + i] =
      quarter.codes[i];
  if (place % 4) return;
  unit.scales[g] = quarter.scale;
  unit.sums[g] = sum;
}

}  // namespace strata::gpu
