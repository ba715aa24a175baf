#include "quant/decode.h"

#include <algorithm>

#include "quant/formats.h"

namespace strata::quant {
namespace {

template <IsQuantized F>
void decode_as(Block block, uint64_t count, float* values) {
  for (const float* end = values + count; values < end; block += F::kBytes) {
    for (int g = 0; g < F::kWeights / 32; ++g) {
      int8_t codes[32];
      store(codes, biased_codes<F, 0>(block, g));
      for (int half = 0; half < 2; ++half, values += 16) {
        const float scale = F::scale(block, g, half);
        float minimum = 0;
        if constexpr (F::kHasMinimum) minimum = F::minimum(block, g, half);
        for (int i = 0; i < 16; ++i) values[i] = scale * codes[16 * half + i] - minimum;
      }
    }
  }
}

template <class F>
void decode_as(Block block, uint64_t count, float* values) {
  for (uint64_t i = 0; i < count; i += 8) {
    const Floats eight = some_floats<F>(block + i * F::kBytes, count - i);
    std::memcpy(values + i, &eight, std::min<uint64_t>(8, count - i) * sizeof(float));
  }
}

}  // namespace

Geometry geometry(uint32_t format) {
  Geometry found;
  with_format(format, [&]<class F>(F) { found = {F::kWeights, F::kBytes}; });
  return found;
}

void decode(uint32_t format, const uint8_t* blocks, uint64_t count, float* values) {
  with_format(format, [&]<class F>(F) { decode_as<F>(blocks, count, values); });
}

}  // namespace strata::quant
