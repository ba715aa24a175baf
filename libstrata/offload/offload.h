// The routed experts of one device with its own memory, wherever they are when a step needs them.
#pragma once

#include "offload/streamer.h"

namespace strata {

class Offload {
 public:
  struct Options {
    const Device& cpu;
    const strata_host& host;
    Counters& counters;
    uint32_t max_rows;
    bool repeatable;
    uint64_t ram;     // for this device's experts
    uint64_t limit;   // of the device's memory, for them
    uint64_t spare;   // of the device's memory, for what comes and goes with each request
    uint64_t wanted;  // of it, for the longest sequence and the largest step
    std::span<const float> scores;
  };

  // `ops` run on `device`, and have host addresses for their weights. Each is given its `offload`.
  Offload(Device& device, std::span<strata_op* const> ops, const Options& options);

  void fill() { cache_.fill(limit_, spare_); }
  std::vector<float> scores() const { return cache_.scores(); }
  bool holds_all() const { return cache_.holds_all(); }

  // Whether this step should go layer by layer, through supply().
  bool wants_streaming(const strata_batch& batch) const;
  void release_stages() { streamer_.release(); }

  void begin(const strata_batch& batch, bool drafting, bool streaming);
  void supply(const strata_op& op, const strata_batch& batch);
  void poll(const strata_batch& batch);  // while the host waits for the device
  void serve(const strata_batch& batch) { misses_.serve(batch); }
  void before_last_wait();
  bool end(const strata_batch& batch,
           bool succeeded);  // returns whether the device waited for the CPU in vain

 private:
  float link_share() const;

  ExpertStore store_;
  MissServer misses_;
  ExpertCache cache_;
  Streamer streamer_;
  std::vector<strata_offload> shared_;
  const bool repeatable_;
  const uint64_t limit_, spare_;
  uint32_t trunk_layers_ = 0;
  bool drafting_ = false, streaming_ = false;
};

}  // namespace strata
