#pragma once

#include <functional>

namespace strata {

// One row of finite logits, valid until the next step.
struct Logits {
  const float* shortlist;             // null, or as STRATA_OP_SHORTLIST writes it
  std::function<const float*()> all;  // may have to fetch them from a device
};

}  // namespace strata
