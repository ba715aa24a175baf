// How often each expert is used in the long run. The cache's policy follows the last hundred rows, which say
// little about the thousands of a prompt.
#pragma once

#include "offload/policy.h"

namespace strata {

class Demand {
 public:
  explicit Demand(uint32_t experts) : uses_(experts) {}

  void observe(std::span<const Policy::Use> uses, uint32_t rows) {
    for (const auto& [expert, count] : uses) uses_[expert] += float(count);
    rows_ += float(rows);
    if (rows_ < kRemembered) return;
    for (float& count : uses_) count /= 2;
    rows_ /= 2;
  }

  // Of a step's rows, how many are likely to use the expert.
  float expected(uint32_t expert, uint32_t rows) const { return uses_[expert] * float(rows) / rows_; }

 private:
  static constexpr float kRemembered = 16384;  // rows: a few documents

  std::vector<float> uses_;
  float rows_ = 256;  // as if that many had used nothing, so that a few rows prove no favourite
};

}  // namespace strata
