// Picks each sequence's tokens from a step's logits for as long as they equal its drafts.
#pragma once

#include "engine/drafter.h"

namespace strata {

class Verification {
 public:
  // Before the step's commit. It picks the first tokens, and changes nothing yet. Each of `requests` has the
  // sampler of its rows, or none.
  Verification(std::span<const Rows> rows, std::span<const Drafts> drafts,
               std::vector<Picker::Request> requests, Picker& picker);

  // After the commit. It hands the tokens to their samplers, and drops the rows after a wrong draft.
  void finish();

 private:
  uint32_t length_before(size_t i, uint32_t round) const;
  void pick(uint32_t round);
  bool accept(uint32_t round);

  const std::span<const Rows> rows_;
  const std::span<const Drafts> drafts_;
  std::vector<Picker::Request> requests_;
  Picker& picker_;
};

}  // namespace strata
