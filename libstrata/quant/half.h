// IEEE half precision in plain C++, for code that cannot assume a conversion instruction.
#pragma once

#include <cstdint>

namespace strata {

// Static: builds for different instruction sets include this file, and must not share a body.
static inline float half_to_float(uint16_t half) {
  const uint32_t sign = uint32_t(half & 0x8000) << 16, rest = uint32_t(half & 0x7fff) << 13;
  if (rest >= 0x0f800000) return __builtin_bit_cast(float, sign | rest | 0x7f800000);
  const float magnitude = __builtin_bit_cast(float, rest) * 0x1p112f;  // rebiases subnormals too
  return __builtin_bit_cast(float, sign | __builtin_bit_cast(uint32_t, magnitude));
}

// Rounds to nearest, ties to even.
static inline uint16_t float_to_half(float value) {
  const uint32_t bits = __builtin_bit_cast(uint32_t, value);
  const uint32_t sign = (bits >> 16) & 0x8000, rest = bits & 0x7fffffff;
  if (rest > 0x7f800000) return uint16_t(sign | 0x7e00);
  if (rest >= 0x477ff000) return uint16_t(sign | 0x7c00);
  if (rest < 0x38800000) {  // adding 0.5 leaves the rounded subnormal in the low bits
    return uint16_t(sign | (__builtin_bit_cast(uint32_t, __builtin_bit_cast(float, rest) + 0.5f) & 0x7ff));
  }
  return uint16_t(sign | ((rest - 0x38000000 + 0xfff + ((rest >> 13) & 1)) >> 13));
}

}  // namespace strata
