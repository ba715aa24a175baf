// Cells of paged state: one head's key or value at one position, in groups of 32 padded with zeros.
#pragma once

#include "gpu/step.h"

namespace strata::gpu {

STRATA_EVERYWHERE int cell_bytes(uint32_t format, int width) {
  return divide_up(width, 32) * (format == STRATA_Q8_0 ? 34 : format == STRATA_F16 ? 64 : 128);
}

// A warp calls this together, and each lane writes eight of up to kWidestHead values.
STRATA_INLINE void write_cell(uint8_t* cell, uint32_t format, const float* values, int width) {
  const int lane = threadIdx.x % 32;
  const Floats x = read_eight(values + 8 * lane, width - 8 * lane);
  const Quarter quarter = quantize(x);
  if (8 * lane >= round_up(width, 32)) return;
  if (format == STRATA_F32) {
    reinterpret_cast<Floats*>(cell)[lane] = x;
  } else if (format == STRATA_F16) {
    reinterpret_cast<Quad*>(cell)[lane] = to_halves(x);
  } else {
    uint16_t* group = reinterpret_cast<uint16_t*>(cell + lane / 4 * 34);
    if (lane % 4 == 0) group[0] = uint16_t(pack_halves(quarter.scale, 0));
    STRATA_UNROLL for (int i = 0; i < 4; ++i) group[1 + lane % 4 * 4 + i] =
        uint16_t(quarter.codes[i / 2] >> i % 2 * 16);
  }
}

}  // namespace strata::gpu
