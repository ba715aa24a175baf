// The register tile behind every float product of prompt rows, attention included.
#pragma once

#include "cpu/math.h"

namespace strata::cpu {

constexpr int kVectors = 2;                // across a panel
constexpr int kPanel = kVectors * kLanes;  // lanes of a panel
constexpr int kTileRows = 6;               // with kVectors, fills 15 of the 16 registers of AVX2

struct alignas(sizeof(Vec)) PanelRow {
  Vec v[kVectors];
};

// sums[i] += scalar(i, k) * panel[k], for each k below `depth`.
template <int kRows>
STRATA_INLINE void multiply_tile(PanelRow (&sums)[kRows], const PanelRow* panel, int depth, auto scalar) {
  _Pragma("GCC unroll 2") for (int k = 0; k < depth; ++k) {
    STRATA_UNROLL for (int i = 0; i < kRows; ++i) {
      const Vec value = splat<Vec>(scalar(i, k));
      STRATA_UNROLL for (int v = 0; v < kVectors; ++v) sums[i].v[v] = fma(value, panel[k].v[v], sums[i].v[v]);
    }
  }
}

}  // namespace strata::cpu
