// Brings a prompt's missing experts to the device, a layer at a time, into memory lent for the step.
//
// A long prompt uses nearly all of them, so they are all sent, a layer ahead of the computation. For a short
// one the host looks at each layer's routes: the CPU takes the experts with the fewest rows while the others
// cross.
#pragma once

#include "offload/cache.h"
#include "offload/miss_server.h"

namespace strata {

class Streamer {
 public:
  // With `sends_all` the CPU never takes an expert.
  Streamer(const Device& device, ExpertStore& store, ExpertCache& cache, MissServer& mail, Counters& counters,
           bool sends_all)
      : device_(device),
        store_(store),
        cache_(cache),
        misses_(mail),
        counters_(counters),
        sends_all_(sends_all) {}

  // For a step that runs these layers, in this order.
  void begin(const strata_batch& batch, uint32_t first_layer, uint32_t end_layer);
  // Just before the run that starts with `op` is launched.
  void supply(const strata_op& op, const strata_batch& batch, const Poll& poll);
  void end();  // the compute queue is empty
  void release() {
    stages_[0] = stages_[1] = nullptr;
    stage_bytes_ = 0;
  }

 private:
  std::vector<uint32_t> missing(uint32_t layer) const;
  void send(uint32_t layer, std::span<const uint32_t> experts);
  void split(const strata_op& op, const strata_batch& batch, const Poll& poll);

  const Device& device_;
  ExpertStore& store_;
  ExpertCache& cache_;
  MissServer& misses_;
  Counters& counters_;
  const bool sends_all_;
  bool active_ = false, in_bulk_ = false;
  uint32_t end_layer_ = 0;
  uint64_t stage_bytes_ = 0;
  Memory stages_[2];
  std::optional<Event> arrivals_[2];
};

}  // namespace strata
