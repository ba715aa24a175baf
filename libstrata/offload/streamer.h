// Brings the missing experts that a prompt uses to the device, a layer at a time, into memory lent for the
// step.
//
// Which experts a layer uses is known only once its router has run. So the host looks at each layer's routes,
// and sends the experts in them, except for those with the fewest rows, which the CPU computes meanwhile.
// To keep the link busy while the device computes, the experts that the next layer is nearly sure to use are
// sent ahead.
#pragma once

#include "base/stopwatch.h"
#include "offload/cache.h"
#include "offload/miss_server.h"

namespace strata {

class Streamer {
 public:
  // With `sends_all` the CPU never takes an expert.
  Streamer(const Device& device, ExpertStore& store, ExpertCache& cache, Uploader& uploader,
           MissServer& misses, Counters& counters, bool sends_all)
      : device_(device),
        store_(store),
        cache_(cache),
        uploader_(uploader),
        misses_(misses),
        counters_(counters),
        sends_all_(sends_all) {}

  // For a step that runs these layers, in this order.
  void begin(const strata_batch& batch, uint32_t first_layer, uint32_t end_layer);
  // These two come before the run that starts with `op` is launched. Between them the device is idle, and its
  // table holds only the resident experts.
  void request(const strata_op& op, const strata_batch& batch, const Poll& poll);
  void supply(const strata_op& op, const strata_batch& batch);
  void end();  // the compute queue is empty

  void release();  // the stages' memory

 private:
  struct Loan {
    uint32_t expert;
    int matrix;
    const uint8_t* copy;
  };

  // Room for one layer's experts. Two take turns.
  struct Stage {
    Memory memory;
    uint64_t used = 0;
    std::vector<Loan> loans;
    Uploader::Ticket arrival = 0;
  };

  Stage& stage_of(uint32_t layer) { return stages_[looks_ahead_ ? layer % 2 : 0]; }
  std::vector<uint32_t> missing(uint32_t layer) const;
  void make_stages(const strata_batch& batch, uint32_t first_layer);
  void fetch(const strata_view& view, size_t rows, float* to) const;
  std::vector<uint32_t> count_routes(const strata_op& op, size_t rows) const;
  void leave_to_cpu(uint32_t layer, size_t rows, std::span<const uint32_t> rows_of,
                    std::vector<uint32_t>& experts);
  std::vector<uint32_t> likely(uint32_t layer, size_t rows, double seconds, bool all) const;
  void send(uint32_t layer, std::vector<uint32_t> experts);
  void compute_on_cpu(const strata_op& op, size_t rows);

  const Device& device_;
  ExpertStore& store_;
  ExpertCache& cache_;
  Uploader& uploader_;
  MissServer& misses_;
  Counters& counters_;
  const bool sends_all_;

  bool active_ = false, looks_ahead_ = false;
  uint32_t first_layer_ = 0, end_layer_ = 0;
  uint32_t drops_ = 0;  // the uploader's, when the step began
  Stage stages_[2];
  uint64_t stage_bytes_ = 0;
  Memory routes_;  // of the current layer, in mapped memory
  uint64_t route_bytes_ = 0;
  std::vector<uint8_t> on_cpu_;  // for each of its experts; empty if the CPU takes none
  Stopwatch since_supply_;
};

}  // namespace strata
