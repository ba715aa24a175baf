// A format's codes and scales in the order that products want: a lane for each row of the matrix.
#pragma once

#include <algorithm>
#include <utility>

#include "quant/formats.h"

namespace strata::cpu {

using quant::Block;

// The kWideLanes rows of a matrix that are unpacked together. Lanes past its end repeat its last row.
struct Band {
  Band(size_t row_bytes, int rows) {
    for (int r = 0; r < kWideLanes; ++r) offsets[r] = std::min(r, rows - 1) * row_bytes;
  }

  int64_t offsets[kWideLanes];
};

// The codes of one row, from the start of a block. at(g) is code - kZero + kBias for the kWideGroups groups
// from g on, of which those from `end` on are not read.
template <class F, int kBias>
struct RowCodes {
  STRATA_INLINE explicit RowCodes(Block blocks) : blocks(blocks) {}

  STRATA_INLINE WideBytes at(int g, int end) const {
    constexpr unsigned kGroups = F::kWeights / 32;
    auto codes = [&](int i) __attribute__((always_inline)) {
      return i && g + i >= end ? Bytes{}
                               : F::codes(blocks + (g + i) / kGroups * F::kBytes, (g + i) % kGroups);
    };
    return side_by_side(codes) + uint8_t(kBias - F::kZero);
  }

  Block blocks;
};

// The same for a band. get() gives eight quads, of four codes to a lane, for each of the groups.
template <class F, int kBias>
class BandCodes {
 public:
  STRATA_INLINE BandCodes(Block blocks, const Band& band)
      : BandCodes(blocks, band, std::make_index_sequence<kWideLanes>{}) {}

  STRATA_INLINE void get(int g, int end, WideInts* quads) const {
    STRATA_UNROLL for (int r = 0; r < kWideLanes; ++r) quads[r] = bits_as<WideInts>(rows_[r].at(g, end));
    transpose(quads);
  }

 private:
  using Row = RowCodes<F, kBias>;

  template <size_t... kRows>
  STRATA_INLINE BandCodes(Block blocks, const Band& band, std::index_sequence<kRows...>)
      : rows_{Row(blocks + band.offsets[kRows])...} {}

  Row rows_[kWideLanes];
};

// The scales and minimums of a band, from the start of a block. Small blocks are read as they are asked for.
template <class F>
struct BandScales {
  STRATA_INLINE WideFloats scale(int g, int half) const {
    return side_by_side([&](int i) { return F::scale(block_of(g), rows(g, i), half); });
  }
  STRATA_INLINE WideFloats minimum(int g, int half) const {
    return side_by_side([&](int i) { return F::minimum(block_of(g), rows(g, i), half); });
  }

  static constexpr unsigned kGroups = F::kWeights / 32;
  STRATA_INLINE Block block_of(int g) const { return blocks + g / kGroups * F::kBytes; }
  STRATA_INLINE quant::EightRows rows(int g, int i) const { return {band.offsets + 8 * i, int(g % kGroups)}; }

  Block blocks;
  const Band& band;
};

// Large blocks are read a row at a time, and transposed.
template <class F>
  requires(F::kWeights == 256)
class BandScales<F> {
 public:
  STRATA_INLINE BandScales(Block block, const Band& band) {
    STRATA_UNROLL for (int first = 0; first < kKinds; first += kWideGroups) {
      WideInts* lanes = lanes_ + 8 * first;
      STRATA_UNROLL for (int r = 0; r < kWideLanes; ++r) {
        auto kind = [&](int i)
                        __attribute__((always_inline)) { return read(block + band.offsets[r], first + i); };
        lanes[r] = bits_as<WideInts>(side_by_side(kind));
      }
      transpose(lanes);
    }
  }

  STRATA_INLINE WideFloats scale(int g, int half) const { return bits_as<WideFloats>(lanes_[8 * half + g]); }
  STRATA_INLINE WideFloats minimum(int g, int half) const { return scale(g, kHalves + half); }

 private:
  static constexpr int kHalves = 32 / F::kSpan, kKinds = (1 + F::kHasMinimum) * kHalves;

  STRATA_INLINE static Floats read(Block block, int kind) {
    if constexpr (F::kHasMinimum) {
      if (kind >= kHalves) return F::minimum(block, quant::kAllGroups, kind - kHalves);
    }
    return kind < kHalves ? F::scale(block, quant::kAllGroups, kind) : Floats{};
  }

  WideInts lanes_[8 * std::max(kKinds, kWideGroups)];
};

// Whether a format's quads hold every fourth of 16 weights, and not four neighbours.
template <class F>
constexpr bool kStridedQuads = false;

}  // namespace strata::cpu
