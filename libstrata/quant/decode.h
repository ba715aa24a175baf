// Block formats as data: their geometry, and their weights as floats.
#pragma once

#include <cstdint>

namespace strata::quant {

struct Geometry {
  uint32_t weights = 0, bytes = 0;  // of a block; zero for an unknown format
  uint64_t bytes_of(uint64_t count) const { return count / weights * bytes; }
};

Geometry geometry(uint32_t format);

// `count` is a whole number of blocks of a known format.
void decode(uint32_t format, const uint8_t* blocks, uint64_t count, float* values);

}  // namespace strata::quant
