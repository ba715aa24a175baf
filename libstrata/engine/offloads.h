// The routed experts of every device that has its own memory.
#pragma once

#include "engine/placement.h"
#include "offload/offload.h"

namespace strata {

class Offloads {
 public:
  // Gives each routed op of `placement` on such a device its `offload`.
  Offloads(const Backends& backends, Placement& placement, const strata_config& config, uint32_t slice_rows,
           Counters& counters);

  Offload* operator[](Side side) const { return by_side_[side].get(); }  // null if the side has none
  std::span<Offload* const> all() const { return all_; }

  uint32_t expert_count() const { return expert_count_; }
  uint32_t pinning() const;
  std::vector<float> scores() const;
  void count_late_uses() const;

 private:
  std::array<std::unique_ptr<Offload>, kSides> by_side_;
  std::vector<Offload*> all_;
  uint32_t expert_count_ = 0;
};

}  // namespace strata
