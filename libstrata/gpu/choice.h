// ROUTE: a warp picks a row's best experts. It is the block's first warp, and works in shared memory.
#pragma once

#include "gpu/step.h"

namespace strata::gpu {

constexpr int kKeysAtOnce = 16, kRivalsAtOnce = 8;

struct Choice {
  Choice() = default;
  explicit Choice(View routes) : out(routes) {}
  Choice(const strata_op& op, const float* bias)
      : scores(op.in[0]),
        scale(op.scale),
        out(op.out),
        sigmoids(op.flags & STRATA_SIGMOID),
        bias(bias),
        groups(op.flags & STRATA_IN_GROUPS ? op.heads : 0),
        kept_groups(op.key_heads) {}

  View scores;  // absent if `out` is given
  float scale = 0;
  View out;
  bool sigmoids = false;
  const float* bias = nullptr;
  int groups = 0, kept_groups = 0;
};

// A key is a score as an integer in the same order, and never 0. A candidate has that above its expert's
// complement, so of equal scores the first is ahead.
using Candidate = uint64_t;

STRATA_INLINE uint32_t key_of(float score) {
  const uint32_t bits = bits_as<uint32_t>(score), key = bits ^ (int32_t(bits) >> 31 | 1u << 31);
  return key ? key : 1;
}

STRATA_INLINE float score_of(uint32_t key) { return bits_as<float>(key >> 31 ? key ^ 1u << 31 : ~key); }

// A key that at least `count` lanes reach.
STRATA_INLINE uint32_t reached_by(int count, uint32_t own) {
  int above = 0;
  STRATA_UNROLL for (int lane = 0; lane < 32; ++lane) above += shuffle(own, lane) > own;
  return count > 32 ? 1 : ~warp_largest(above < count ? ~own : 0);
}

STRATA_INLINE float rank_of(const Choice& c, int row, int expert) {
  const float rank = c.sigmoids ? sigmoid(c.scores[row][expert]) : c.scores[row][expert];
  return rank + (c.bias ? c.bias[expert] : 0.0f);
}

// A bit for each group of experts that is out. A lane takes a group, which counts as its two best ranks.
STRATA_INLINE uint32_t beaten_groups(const Choice& c, int row) {
  const int lane = threadIdx.x, size = c.scores.width / c.groups;
  float first = -INFINITY, second = -INFINITY;
  STRATA_UNROLL_BY(8) for (int i = 0; i < size; ++i) {
    const float rank = rank_of(c, row, smaller(lane, c.groups - 1) * size + i);
    second = fmaxf(second, fminf(first, rank));
    first = fmaxf(first, rank);
  }
  const float total = first + second;
  int better = 0;
  for (int group = 0; group < c.groups; ++group) {
    const float other = bits_as<float>(shuffle(bits_as<uint32_t>(total), group));
    better += other > total || (other == total && group < lane);
  }
  return warp_vote(better >= c.kept_groups);
}

// The keys of every 32nd expert from `first` on, and 0 past the last. Each kind of load is made for all at
// once, or each would wait for the one before.
template <bool kGrouped>
STRATA_INLINE void find_keys(const Choice& c, int row, int first, uint32_t beaten,
                             uint32_t (&keys)[kKeysAtOnce]) {
  const int left = c.scores.width - first;
  const float* const scores = c.scores[row] + first;
  float ranks[kKeysAtOnce];
  STRATA_UNROLL for (int n = 0; n < kKeysAtOnce; ++n) ranks[n] = 32 * n < left ? scores[32 * n] : 0.0f;
  if (c.sigmoids) {
    STRATA_UNROLL for (float& rank : ranks) rank = sigmoid(rank);
  }
  if (c.bias) {
    STRATA_UNROLL for (int n = 0; n < kKeysAtOnce; ++n) ranks[n] +=
        32 * n < left ? c.bias[first + 32 * n] : 0.0f;
  }
  STRATA_UNROLL for (int n = 0; n < kKeysAtOnce; ++n) {
    const bool is_out =
        kGrouped && 32 * n < left && (beaten >> (first + 32 * n) / (c.scores.width / c.groups) & 1);
    keys[n] = 32 * n < left ? key_of(is_out ? -INFINITY : ranks[n] + 0.0f) : 0;
  }
}

// Leaves the best experts in `chosen`, and then their weights, not yet normalised. Few reach the bar that the
// lanes' own best ones set, and each of those counts the ones that beat it. The step waits for this one warp,
// so its loops are kept short.
template <bool kGrouped>
STRATA_INLINE void choose(const Choice& c, int row, float* chosen) {
  const int lane = threadIdx.x, used = c.out.width / 2, width = round_up(c.scores.width, kKeysAtOnce * 32);
  uint32_t* keys = reinterpret_cast<uint32_t*>(chosen + 2 * used);
  Candidate* candidates = reinterpret_cast<Candidate*>(keys + width);
  const uint32_t beaten = kGrouped ? beaten_groups(c, row) : 0;
  uint32_t own = 0, found[kKeysAtOnce];
  STRATA_UNROLL_BY(1) for (int first = lane; first < width; first += kKeysAtOnce * 32) {
    find_keys<kGrouped>(c, row, first, beaten, found);
    STRATA_UNROLL for (int n = 0; n < kKeysAtOnce; ++n) {
      keys[first + 32 * n] = found[n];
      if (found[n] > own) own = found[n];
    }
  }
  const uint32_t bar = reached_by(used, own);
  const float top = score_of(warp_largest(own));
  int count = 0;
  STRATA_UNROLL_BY(1) for (int first = lane; first < width; first += kKeysAtOnce * 32) {
    uint32_t reaching = 0;
    STRATA_UNROLL for (int n = 0; n < kKeysAtOnce; ++n) reaching |= (keys[first + 32 * n] >= bar) << n;
    STRATA_UNROLL_BY(1) while (const uint32_t lanes = warp_vote(reaching)) {
      const uint32_t expert = first + 32 * __popc(~reaching & (reaching - 1));
      if (reaching)
        candidates[count + __popc(lanes & ((1u << lane) - 1))] = Candidate(keys[expert]) << 32 | ~expert;
      count += __popc(lanes);
      reaching &= reaching - 1;
    }
  }
  if (lane < kRivalsAtOnce) candidates[count + lane] = 0;
  warp_sync();
  STRATA_UNROLL_BY(1) for (int i = lane; i < count; i += 32) {
    const Candidate candidate = candidates[i];
    int place = 0;
    STRATA_UNROLL_BY(1) for (int j = 0; j < count; j += kRivalsAtOnce) {
      STRATA_UNROLL for (int n = 0; n < kRivalsAtOnce; ++n) place += candidates[j + n] > candidate;
    }
    if (place >= used) continue;
    const uint32_t expert = ~uint32_t(candidate);
    chosen[place] = float(expert);
    chosen[used + place] =
        c.sigmoids ? sigmoid(c.scores[row][expert]) : expf(score_of(candidate >> 32) - top);
  }
  warp_sync();
}

// Normalises the weights, and writes the op's result.
STRATA_INLINE void write_choice(const Choice& c, int row, float* chosen) {
  const int lane = threadIdx.x, used = c.out.width / 2;
  float total = 0;
  STRATA_UNROLL_BY(1) for (int i = lane; i < used; i += 32) total += chosen[used + i];
  const float factor = c.scale / (warp_sum(total) + (c.sigmoids ? 1e-20f : 0));
  STRATA_UNROLL_BY(1) for (int i = lane; i < used; i += 32) {
    c.out[row][i] = chosen[i];
    c.out[row][used + i] = chosen[used + i] *= factor;
  }
}

// Of `chosen`.
inline int shared_bytes_for(const Choice& c) {
  return (c.out.width + round_up(c.scores.width, kKeysAtOnce * 32)) * sizeof(float) +
         (c.scores.width + kRivalsAtOnce) * sizeof(Candidate);
}

}  // namespace strata::gpu
