// Choosing a token from a row of scores. It is written once, for the host and for a GPU's block of threads.
//
// Tokens are ordered by a key: the score, and then the lower id. Top-k and top-p each keep the tokens above
// some key, so nothing is sorted, and the work is a few passes over the row. Sums are integers, and the
// exponential is our own, so the result does not depend on who computes it, or in what order.
//
// `Scores` has two methods:
//   best()                              the largest key
//   reduce(floor, first, visit, merge)  calls visit(total, key) for each key above `floor`, on any number of
//                                       totals that start as `first`, and returns them merged
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "strata_backend.h"

#if defined(STRATA_GPU)
#include "gpu/vendor/device.h"
#define STRATA_SAMPLING_INLINE STRATA_INLINE
#else
#define STRATA_SAMPLING_INLINE inline
#endif

namespace strata::sampling {

// A token this far below the best has under e^-32 of its weight: a whole vocabulary of them has under 1e-8.
constexpr float kNegligible = 32;
constexpr float kLargestScore = 1e38f;  // so that the difference of two is finite
constexpr float kUnitMass = 0x1p40f;    // the best token's; those of 2^22 tokens still add up in 64 bits

// A score as an integer in the same order.
STRATA_SAMPLING_INLINE uint32_t rank_of(float score) {
  score += 0.0f;  // makes -0 into 0
  uint32_t bits;
  memcpy(&bits, &score, sizeof bits);
  return bits ^ (uint32_t(int32_t(bits) >> 31) | 1u << 31);
}

STRATA_SAMPLING_INLINE uint64_t key_of(uint32_t rank, uint32_t token) {
  return uint64_t(rank) << 32 | ~token;
}
STRATA_SAMPLING_INLINE int32_t token_of(uint64_t key) { return int32_t(~uint32_t(key)); }

STRATA_SAMPLING_INLINE float score_of(uint64_t key) {
  const uint32_t rank = uint32_t(key >> 32);
  const uint32_t bits = rank >> 31 ? rank ^ 1u << 31 : ~rank;
  float score;
  memcpy(&score, &bits, sizeof score);
  return score;
}

// The floor above which lie the tokens with at least this score, but none that a mask rules out.
STRATA_SAMPLING_INLINE uint64_t floor_at(float score) {
  return uint64_t(rank_of(score > -FLT_MAX ? score : -FLT_MAX)) << 32;
}

STRATA_SAMPLING_INLINE bool is_allowed(const uint32_t* mask, uint32_t token) {
  return !mask || (mask[token / 32] >> token % 32 & 1);
}

// The result is finite, so only a mask rules a token out, and a grammar can go on whatever the biases.
STRATA_SAMPLING_INLINE float adjusted(float logit, const strata_adjustment& change, float repetition) {
  if (change.repeated) logit = logit > 0 ? logit / repetition : logit * repetition;
  const float score = logit - change.penalty + change.bias;
  if (!(score > -kLargestScore)) return -kLargestScore;
  return score < kLargestScore ? score : kLargestScore;
}

// Each token's weight against the best one's, at a temperature.
class Weights {
 public:
  STRATA_SAMPLING_INLINE Weights(uint64_t best, float temperature)
      : top_(score_of(best)), inverse_(temperature > FLT_MIN ? 1 / temperature : 1 / FLT_MIN) {}

  // exp(x) = 2^n exp(r), where |r| <= ln(2) / 2, and there six terms of the series give a float's precision.
  STRATA_SAMPLING_INLINE float operator()(uint64_t key) const {
    constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
    constexpr float kLog2High = 0.693359375f;
    constexpr float kLog2Low = -2.12194440e-4f;
    const float unbounded = (score_of(key) - top_) * inverse_;
    const float x = unbounded > -2 * kNegligible ? unbounded : -2 * kNegligible;
    const float rounded = x * 1.44269504f + kRounder;
    const float n = rounded - kRounder;
    const float r = x - n * kLog2High - n * kLog2Low;
    const float series =
        1 + r * (1 + r * (0.5f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f))))));
    uint32_t bits;
    memcpy(&bits, &rounded, sizeof bits);
    bits = (bits + 127) << 23;
    float power;
    memcpy(&power, &bits, sizeof power);
    return series * power;
  }

  STRATA_SAMPLING_INLINE uint64_t mass(uint64_t key) const { return int64_t((*this)(key)*kUnitMass); }

 private:
  float top_, inverse_;
};

// The finaliser of SplitMix64.
STRATA_SAMPLING_INLINE uint64_t mix(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// A floor with exactly `count` tokens above it, or `lowest` if there are too few above that. The search
// starts at the top, where a pass can skip nearly all of the row.
template <class Scores>
STRATA_SAMPLING_INLINE uint64_t floor_of_best(const Scores& scores, uint32_t count, uint64_t lowest) {
  uint64_t too_high = scores.best();
  uint64_t too_low = 0;
  uint64_t stride = 1ull << 51;  // a sixteenth of the score, or less
  while (too_high > lowest) {
    uint64_t floor = too_low + (too_high - too_low) / 2;
    if (!too_low) floor = too_high - lowest > stride ? too_high - stride : lowest;
    const uint32_t above = scores.reduce(
        floor, 0u, [](uint32_t& total, uint64_t) { ++total; }, [](uint32_t a, uint32_t b) { return a + b; });
    if (above == count) return floor;
    (above > count ? too_low : too_high) = floor;
    if (stride < 1ull << 63) stride *= 2;
  }
  return lowest;
}

STRATA_SAMPLING_INLINE bool is_greedy(const strata_pick& pick, uint64_t best) {
  return pick.temperature == 0 || pick.top_k == 1 || score_of(best) < -FLT_MAX;
}

STRATA_SAMPLING_INLINE bool has_top_k(const strata_pick& pick) {
  return pick.top_k && pick.top_k < pick.vocabulary;
}

// The floor of the tokens that are not negligible.
STRATA_SAMPLING_INLINE uint64_t lowest_floor(const strata_pick& pick, uint64_t best) {
  return floor_at(score_of(best) - kNegligible * pick.temperature);
}

// The floor of the tokens that top-k leaves, less the negligible ones.
template <class Scores>
STRATA_SAMPLING_INLINE uint64_t floor_of_candidates(const Scores& scores, const strata_pick& pick) {
  if (is_greedy(pick, scores.best())) return scores.best() - 1;
  const uint64_t lowest = lowest_floor(pick, scores.best());
  return has_top_k(pick) ? floor_of_best(scores, pick.top_k, lowest) : lowest;
}

// Each token draws an exponential time at the rate of its weight, and the first wins. The draws are keyed by
// position and token, so drafts and retries cannot shift them, and a draft head that draws the same times
// picks the same token whenever its weights are close.
template <class Scores>
STRATA_SAMPLING_INLINE uint64_t race(const Scores& scores, const strata_pick& pick, uint64_t floor) {
  struct Leader {
    double time;
    uint64_t key;
    float bound;  // a little more than `time`, since doubles are slow on most GPUs
  };
  const Weights weight_of(scores.best(), pick.temperature);
  auto draw = [seed = pick.key](uint64_t key) {
    return mix(seed + (token_of(key) + 1ull) * 0x9e3779b97f4a7c15);
  };
  auto finish = [](uint64_t key, uint64_t drawn, float weight) {
    const double time = -log1p(-double(drawn >> 11) * 0x1p-53) / weight;
    return Leader{time, key, float(time) * 1.001f};
  };
  auto earlier = [](Leader a, Leader b) {
    const bool first = a.time < b.time || (a.time == b.time && a.key > b.key);
    // On AMD, a choice of whole structs would go through scratch memory.
    return Leader{first ? a.time : b.time, first ? a.key : b.key, first ? a.bound : b.bound};
  };
  auto visit = [&, least = pick.min_p](Leader& leader, uint64_t key) {
    const float weight = weight_of(key);
    if (weight < least) return;
    const uint64_t drawn = draw(key);
    // -log(1 - u) is at least u, so few need the logarithm.
    if (float(int32_t(drawn >> 40)) * 0x1p-24f > leader.bound * weight) return;
    leader = earlier(leader, finish(key, drawn, weight));
  };
  return scores.reduce(floor, finish(scores.best(), draw(scores.best()), 1), visit, earlier).key;
}

struct Masses {
  uint64_t all, above;
};

// Of the tokens above `floor`, and of those among them that are above `key`.
template <class Scores>
STRATA_SAMPLING_INLINE Masses weigh(const Scores& scores, float temperature, uint64_t floor, uint64_t key) {
  const Weights weights(scores.best(), temperature);
  auto visit = [&](Masses& total, uint64_t other) {
    const uint64_t mass = weights.mass(other);
    total.all += mass;
    total.above += other > key ? mass : 0;
  };
  auto add = [](const Masses& a, const Masses& b) { return Masses{a.all + b.all, a.above + b.above}; };
  return scores.reduce(floor, Masses{}, visit, add);
}

// The key of the token that is drawn among those above `floor`. A winner that top-p keeps has also won among
// those that it keeps. If it does not keep the winner, it keeps nothing below it, and the rest race again.
// `winner` is that of the first race, or 0 if that is still to be run.
template <class Scores>
STRATA_SAMPLING_INLINE uint64_t draw(const Scores& scores, const strata_pick& pick, uint64_t floor,
                                     uint64_t winner = 0) {
  if (floor == scores.best() - 1) return scores.best();
  for (uint64_t total = 0;; winner = 0) {
    if (!winner) winner = race(scores, pick, floor);
    if (pick.top_p >= 1 || winner == scores.best()) return winner;
    const Masses masses = weigh(scores, pick.temperature, total ? winner : floor, winner);
    if (!total) total = masses.all;
    if (double(masses.above) < double(pick.top_p) * double(total)) return winner;
    floor = winner;
  }
}

// The log-probability of the token that has `logit`, by the model's own `logits`. The best alternatives go
// to note(place, token, log-probability).
template <class Scores, class Note>
STRATA_SAMPLING_INLINE float report(const Scores& logits, float logit, int alternatives, Note note) {
  const float top = score_of(logits.best());
  const uint64_t total = weigh(logits, 1, floor_at(top - kNegligible), 0).all;
  const float shift = float(log(double(total) / kUnitMass));
  const uint64_t floor = alternatives > 1 ? floor_of_best(logits, alternatives, floor_at(-FLT_MAX)) : 0;
  auto larger = [](uint64_t a, uint64_t b) { return a > b ? a : b; };
  uint64_t key = logits.best();
  for (int place = 0; place < alternatives; ++place) {
    if (place) {
      auto visit = [&, last = key](uint64_t& next, uint64_t other) {
        if (other < last) next = larger(next, other);
      };
      key = logits.reduce(floor, uint64_t(0), visit, larger);
    }
    note(place, token_of(key), key ? score_of(key) - top - shift : -INFINITY);
  }
  return logit - top - shift;
}

}  // namespace strata::sampling
