// Formats that take fewer instructions to unpack if a group's codes may come out of order. The inputs are
// then put in the same order, which is done once for many rows.
//
// They rely on NVIDIA's byte permutation, which takes a nibble for each pick.
#pragma once

#include "gpu/units.h"

namespace strata::gpu {

// Place i of a group holds its column source(i).
template <class F>
concept IsShuffled = requires { F::source(0); };

template <class F>
struct Shuffled : F {};

template <class F>
STRATA_INLINE Bytes shuffle_group(const Bytes& group) {
  return Bytes::of([&](int n) {
    auto word = [&](int i) { return group.word[F::source(4 * n + i) / 4]; };
    auto two = [&](int i) {
      return pick_bytes(word(i), word(i + 1),
                        F::source(4 * n + i) % 4 + (4 + F::source(4 * n + i + 1) % 4) * 16);
    };
    return pick_bytes(two(0), two(2), 0x5410);
  });
}

#if defined(STRATA_CUDA) || defined(STRATA_SIMT)

// A weight is one pick: two bits for its level, and one for its sign. Signs that are four bits apart stay so.
template <>
struct Shuffled<quant::IQ2_S> : quant::IQ2_S {
  STRATA_INLINE static constexpr int source(int i) { return i / 16 * 16 + i % 4 * 4 + i / 4 % 4; }

  // A level's upper nibble is its number. Byte k gets those of weights k and k + 4.
  STRATA_INLINE static uint32_t pack(uint64_t entry) {
    return (uint32_t(entry) >> 4 & 0x03030303) | (uint32_t(entry >> 32) & 0x30303030);
  }

  STRATA_INLINE static Bytes codes(Address b, int g, const auto& packed) {
    constexpr uint64_t kLevels = quant::packed({8, 25, 43, 0, -8, -25, -43, 0});
    const uint32_t low = load<uint32_t>(b + 2 + 4 * g), high = spread_pairs(quant::byte_at(b + 66, g));
    return Bytes::of([&](int n) {
      const int half = n / 4, k = n % 4;
      // A word has the picks of weights k = 2 and 0, or of 3 and 1.
      const uint32_t levels = pick_bytes(entry_at(packed, low, high, 2 * half),
                                         entry_at(packed, low, high, 2 * half + 1), k % 2 ? 0x5173 : 0x4062);
      const uint32_t signs = uint32_t(quant::short_at(b + 34, 2 * g + half)) * 0x40001 >> k % 2;
      const uint32_t picks = levels | (signs & 0x44444444);
      return pick_bytes(in_register(uint32_t(kLevels)), kLevels >> 32, k < 2 ? picks >> 16 : picks);
    });
  }
};

// Each nibble is a pick among the negative levels' magnitudes, and with its top bit flipped among the
// positive levels. One of the two gives zero.
template <class F>
  requires std::is_same_v<F, quant::IQ4_NL> || std::is_same_v<F, quant::IQ4_XS>
struct Shuffled<F> : F {
  STRATA_INLINE static constexpr int source(int i) { return i / 2 + i % 2 * 16; }

  STRATA_INLINE static Bytes codes(Address b, int g) {
    constexpr uint64_t kMagnitudes = ~F::kLow + 0x0101010101010101;
    constexpr uint32_t kTops = 128 * kEachByte;
    return Bytes::of([&](int n) {
      const uint32_t picks = quant::short_at(F::indices(b, g), n);
      auto from = [](uint64_t table, uint32_t picks) {
        return pick_or_zero(in_register(uint32_t(table)), table >> 32, picks);
      };
      return ((kTops - from(kMagnitudes, picks)) ^ kTops) | from(F::kHigh, picks ^ 0x8888);
    });
  }
};

#endif

}  // namespace strata::gpu
