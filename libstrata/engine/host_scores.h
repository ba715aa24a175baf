// The `Scores` of sampling/choose.h, on the host: all of a row's logits, or those of its shortlist.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "sampling/choose.h"

namespace strata {

class HostScores {
 public:
  explicit HostScores(uint32_t vocabulary);

  // These take the logits with the pick's mask and adjustments, which must lie in the host's memory.
  void load_all(const float* logits, const strata_pick& pick);
  void load_shortlist(const float* shortlist, const strata_pick& pick);

  // Leaves out most of what top-k would, so that its search and the draw have few keys to go through.
  void narrow(const strata_pick& pick);

  uint64_t floor() const { return floor_; }  // of what it left in view

  uint64_t best() const { return best_; }

  template <class T, class Visit, class Merge>
  T reduce(uint64_t floor, T total, Visit visit, Merge) const {
    for (uint64_t key : narrowed_) {
      if (key > floor) visit(total, key);
    }
    for (size_t place = 0; place < count_; ++place) {
      if (peaks_[place] < floor >> 32) continue;
      for (uint32_t i = 0; i < kStretch; ++i) {
        const uint64_t key = sampling::key_of(ranks_[place * kStretch + i], stretches_[place] * kStretch + i);
        if (key > floor) visit(total, key);
      }
    }
    return total;
  }

 private:
  static constexpr uint32_t kStretch = STRATA_STRETCH_LOGITS;
  static_assert(kStretch == 32, "a stretch has one word of a mask");

  void load(const float* logits, const strata_pick& pick);

  const uint32_t vocabulary_;
  size_t count_ = 0;                         // of stretches in view
  std::vector<uint32_t> stretches_, peaks_;  // their numbers, and their best ranks
  std::vector<uint32_t> places_;             // of each stretch among them; stale for one that is not
  std::vector<uint32_t> ranks_;
  std::vector<uint64_t> narrowed_;  // keys that are in view in place of any stretch
  uint64_t best_ = 0, floor_ = 0;
};

}  // namespace strata
