// Two or four tokens on int8 tensor cores, for lanes that each hold a whole group of two rows.
//
// A tensor core adds up the products of four neighbouring lanes, and has eight columns of results. Each of
// the four gets two of those columns, in which the inputs of the other three are zero. So a lane's sums are
// of its own group alone, and come back to it: no weight or scale changes lanes. In return, every fourth lane
// must have the same inputs.
#pragma once

#include "gpu/product.h"
#include "gpu/vendor/tile_bytes.h"

namespace strata::gpu {

constexpr int kMostInBatch = 4;      // tokens
constexpr int kLeastBatchRows = 16;  // of a block: two for each of the eight lanes with the same inputs

// One group of every token, so that a loop over groups has one address to keep.
template <int kTokens>
struct alignas(16) BatchGroup {
  Quad codes[kTokens][2];
  Packed<kTokens> scales;
  Packed<kTokens> sums;  // of the codes, times the scale
};

template <int kTokens>
struct BatchUnit {
  BatchGroup<kTokens> groups[kUnitGroups];
  Quad gap;  // puts the units of a warp in different banks
};

inline int batch_bytes(int tokens, int columns) {
  return units_of(columns) * (tokens == 2 ? sizeof(BatchUnit<2>) : sizeof(BatchUnit<kMostInBatch>));
}

// The result has one row, of BatchUnits.
Rounded round_to_batch(Step& step, const Product& product, int tokens);

// Renumbers a block's threads. Where each 2^bits of the new numbers share their inputs, every fourth lane
// does.
STRATA_INLINE unsigned batch_thread(int bits) {
  const unsigned lane = threadIdx.x % 32, turn = bits < 5 ? 5 - bits : 0;
  return threadIdx.x - lane + (lane >> turn | lane << (5 - turn)) % 32;
}

// A lane's share of the right operands, as they pass through a unit's groups. A warp uses this together.
template <int kTokens>
class BatchOperands;

#if defined(STRATA_BYTE_TILES)

template <int kTokens>
class BatchOperands {
 public:
  STRATA_INLINE explicit BatchOperands(const BatchUnit<kTokens>& unit)
      : group_(unit.groups), own_(unit.groups->codes[threadIdx.x / 4 % 2]) {}

  STRATA_INLINE void load_next() {
    const bool is_on_diagonal = threadIdx.x % 32 / 8 == threadIdx.x % 4;
    STRATA_UNROLL for (int i = 0; i < kTokens; ++i) {
      if (is_on_diagonal) codes_[i / 2][i % 2] = own_[i / 2 * 4 + i % 2];
    }
    scales_ = group_->scales;
    sums_ = group_->sums;
    ++group_;
    own_ += sizeof *group_ / sizeof(Quad);
  }

  template <class S>
  STRATA_INLINE void multiply(const Group (&w)[2], float (&totals)[kTokens][2]) const {
    constexpr ByteTile kStart{kBiasBits, kBiasBits, kBiasBits, kBiasBits};
    constexpr ByteOperand kOnes{kEachByte, kEachByte, kEachByte, kEachByte};
    const Bytes &upper = w[0].codes, &lower = w[1].codes;
    STRATA_UNROLL for (int first = 0; first < kTokens; first += 2) {
      ByteTile dots[2] = {kStart, kStart}, firsts = kStart;
      STRATA_UNROLL for (int n = 0; n < 8; n += 2) {
        const ByteOperand a{upper.word[n], lower.word[n], upper.word[n + 1], lower.word[n + 1]};
        const uint32_t* const x = codes_[first / 2][n / 4].word + n % 4;
        ByteTile& tile = dots[S::kHalves ? n / 4 : 0];
        tile = tile.plus(a, x[0], x[1]);
        if (S::kHalves && S::kMinimum && n < 4) firsts = firsts.plus(kOnes, x[0], x[1]);
      }
      STRATA_UNROLL for (int i = 0; i < 4; ++i) {
        const int t = first + i % 2, row = i / 2;
        totals[t][row] = add_group<S>(totals[t][row], {{dots[0].sum[i], dots[1].sum[i]}, firsts.sum[i]},
                                      w[row].scale, w[row].minimum, scales_.at[t], sums_.at[t]);
      }
    }
  }

 private:
  const BatchGroup<kTokens>* group_;
  const Quad* own_;
  Quad codes_[kTokens / 2][2] = {};  // for each two tokens
  Packed<kTokens> scales_, sums_;
};

#endif

}  // namespace strata::gpu
