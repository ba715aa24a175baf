// What AVX2 and AVX-512 share: a band is transposed as it is loaded, and the K-quants' scales are read from
// that.
#pragma once

#include "cpu/codes.h"

namespace strata::cpu {

// Four words from each row: lane r of words[i] is the i-th of row r.
STRATA_INLINE void load_columns(Block from, const Band& band, WideInts* words) {
  STRATA_UNROLL for (int r = 0; r < 4; ++r) words[r] =
      gather_fours([&](int i) { return from + band.offsets[r + 4 * i]; });
  transpose_fours(words);
}

template <>
class BandScales<quant::Q4_K> {
 public:
  STRATA_INLINE BandScales(Block block, const Band& band) {
    WideInts head[4];
    load_columns(block, band, head);
    split_halves(head[0], units_);
    STRATA_UNROLL for (int i = 0; i < 2; ++i) {
      sixes_[i][0] = head[1 + i] & 0x3f3f3f3f;
      sixes_[i][1] = (head[3] >> 4 * i & 0x0f0f0f0f) | (head[1 + i] >> 2 & 0x30303030);
    }
  }

  STRATA_INLINE WideFloats scale(unsigned g, int) const { return factor(g, 0); }
  STRATA_INLINE WideFloats minimum(unsigned g, int) const { return factor(g, 1); }

 private:
  STRATA_INLINE WideFloats factor(unsigned g, int which) const {
    return units_[which] * to_floats(byte_to<0>(sixes_[which][g / 4], g % 4));
  }

  WideFloats units_[2];
  WideInts sixes_[2][2];
};

template <>
struct BandScales<quant::Q5_K> : BandScales<quant::Q4_K> {
  using BandScales<quant::Q4_K>::BandScales;
};

template <>
class BandScales<quant::Q6_K> {
 public:
  STRATA_INLINE BandScales(Block block, const Band& band) {
    auto units = [&](int i) {
      return quant::half_at(block + 208, quant::EightRows{band.offsets + 8 * i, 0});
    };
    unit_ = side_by_side(units) * 0x1p-24f;
    load_columns(block + 192, band, bytes_);
  }

  STRATA_INLINE WideFloats scale(unsigned g, int half) const {
    return unit_ * to_floats(byte_to<3>(bytes_[g / 2], g % 2 * 2 + half));
  }

 private:
  WideFloats unit_;  // of a signed byte at the top of its lane
  WideInts bytes_[4];
};

}  // namespace strata::cpu
