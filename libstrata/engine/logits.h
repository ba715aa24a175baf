// The logits of a step, as the host gets to see them.
#pragma once

#include "engine/binding.h"

namespace strata {

// One row of finite logits, valid until the next step.
struct Logits {
  float* on_host;
  uint32_t width;
  // These are null unless the row is still on a device.
  const Device* device = nullptr;
  const float* on_device = nullptr;
  const float* shortlist = nullptr;  // as STRATA_OP_SHORTLIST writes it

  const float* all() const;  // fetches them if need be
};

// Gathers the rows of a step's slices, and fails if one holds a logit that is not finite.
class LogitCollector {
 public:
  // `kept` receives the rows if there are several slices, since each overwrites those of the one before.
  LogitCollector(const Placement& placement, const Binding& binding, Pass pass, std::span<const Slice> slices,
                 std::vector<float>& kept);

  const strata_view& wanted() const { return by_shortlist_ ? result_.shortlist : result_.logits; }
  void add(const Slice& slice);  // once `wanted` is on the host

  std::vector<Logits> rows;

 private:
  const Binding::Result& result_;
  const Device* device_;
  const HostBuffers& host_;
  const bool by_shortlist_;
  float* kept_ = nullptr;
};

}  // namespace strata
