// Quantization: floats to the blocks of a GGUF format.
#pragma once

#include <cstdint>

namespace strata::quant {

// Encodes `count` finite values as `format`, a GGUF type id: Q8_0, Q4_K, Q6_K, IQ4_NL or Q2_0.
// Returns false, and writes nothing, for any other format or if the values do not fill whole blocks.
// A block too large for its half-precision scale saturates. `blocks` needs no alignment.
bool encode(uint32_t format, const float* values, uint64_t count, uint8_t* blocks);

}  // namespace strata::quant
