// Picks tokens from logits, wherever that is quickest. All three ways give the same token:
//
//   1. on the host, from the shortlist, if no token outside it can be a candidate
//   2. on the device that holds the logits, if it can pick
//   3. on the host, from all the logits
#pragma once

#include "engine/host_scores.h"
#include "engine/logits.h"
#include "engine/sampler.h"

namespace strata {

class Picker {
 public:
  struct Request {
    Sampler* sampler = nullptr;  // null: there is nothing to pick
    const Logits* logits = nullptr;
    std::span<const int32_t> history = {};
    strata_token token = {};  // the result
  };

  // It takes all its memory here, since picks may follow a step's commit.
  Picker(const Placement& placement, uint32_t vocabulary);

  // No sampler has changed afterwards, except that it has its mask.
  void pick(std::span<Request> requests);

  // What the sampler would pick if these were the model's logits, and its probability by them.
  std::pair<int32_t, float> guess(const Sampler& sampler, const Logits& logits,
                                  std::span<const int32_t> history);

 private:
  bool pick_from_shortlist(Request& request, const strata_pick& pick);
  void pick_from_all(Request& request, const strata_pick& pick);
  void queue_on_device(Request& request, strata_pick pick);
  void run_on_device();

  const uint32_t vocabulary_;
  Adjustments adjustments_;
  HostScores scores_;

  // Picks, masks and adjustments are gathered in `staged_`, and go to `inputs_` in one copy.
  const Device* device_ = nullptr;
  Memory staged_, inputs_, scratch_, results_;
  uint64_t capacity_ = 0, used_ = 0;
  std::vector<Request*> queued_;
};

}  // namespace strata
