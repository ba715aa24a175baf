// What one reply has shown about its drafts.
#pragma once

#include <array>

#include "strata.h"

namespace strata {

// The share of recent drafts of one kind that were right, starting from a guess.
class Acceptance {
 public:
  Acceptance(float guess) : right_(kWeight * guess) {}

  float rate() const { return right_ / tried_; }
  void note(bool right) {
    right_ = kMemory * right_ + float(right);
    tried_ = kMemory * tried_ + 1;
  }

 private:
  static constexpr float kWeight = 3, kMemory = 0.95f;  // the guess counts as three drafts
  float right_, tried_ = kWeight;
};

struct DraftRecord {
  explicit DraftRecord(const strata_sampling& o)
      : sources(o.drafters), fixed_count(o.draft_count), context(o.context), propose(o.propose) {}

  uint32_t sources, fixed_count;
  void* context;
  decltype(strata_sampling::propose) propose;

  std::array<Acceptance, 5> by_confidence{0.2f, 0.4f, 0.6f, 0.75f, 0.9f};    // of the head
  std::array<Acceptance, 6> by_match{0.1f, 0.25f, 0.4f, 0.6f, 0.75f, 0.9f};  // of lookup
  Acceptance head{0.7f}, caller{0.7f};
  double caller_seconds = 0;  // for each token that it proposes
  bool caller_asked = false;
  uint32_t idle_steps = 0;  // since the head or the caller was last asked
};

}  // namespace strata
