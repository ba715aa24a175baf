// What strata_engine_info reports of the work so far. Any thread may read it.
#pragma once

#include <atomic>
#include <cstdint>

namespace strata {

struct Counters {
  std::atomic<uint64_t> resident_experts, routes, missed_routes, cpu_routes, bytes_to_device, repeated_steps;
  std::atomic<double> prompt_seconds, decode_seconds, draft_seconds, cpu_expert_seconds, link_seconds;
};

}  // namespace strata
