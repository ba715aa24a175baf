// The CPU's side of a device's mailbox.
#pragma once

#include "base/counters.h"
#include "offload/store.h"

namespace strata {

class MissServer {
 public:
  MissServer(const Device& cpu, const Device& device, ExpertStore& store, uint32_t max_rows,
             Counters& counters);

  strata_mailbox& box() const { return *reinterpret_cast<strata_mailbox*>(memory_.get()); }

  // Computes the misses that the device has posted. Returns whether there were any.
  bool serve(const strata_batch& batch);

  // Computes what the caller has put in the mailbox, and answers the request that the device has yet to post.
  void serve_ahead(uint32_t layer, const strata_batch& batch);

  // Drops a request that the device, now idle, gave up on. Returns whether it had waited in vain.
  bool forget();

  // What the CPU is expected to take for an expert with this many rows, or 0 before it is known.
  double seconds_for(uint64_t expert_bytes, uint32_t rows) const {
    return seconds_per_work_ * work(expert_bytes, rows);
  }

  // Of a decode row's misses, so that the link and the CPU finish together.
  float link_share() const { return link_share_; }

 private:
  static double work(uint64_t bytes, uint32_t rows) { return double(bytes) * (0.85 + 0.15 * rows); }
  void compute(uint32_t layer, const strata_batch& batch);

  const Device& cpu_;
  ExpertStore& store_;
  Counters& counters_;
  Memory memory_;
  std::vector<strata_op> ops_;  // bound to the mailbox
  std::vector<std::shared_ptr<void>> runs_;
  size_t route_floats_ = 0;
  std::vector<uint32_t> rows_of_;
  bool ahead_ = false;
  double seconds_per_work_ = 0;
  float link_share_ = 0.2f;
};

}  // namespace strata
