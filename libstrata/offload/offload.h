// The routed experts of one device with its own memory, wherever they are when a step needs them.
#pragma once

#include "base/stopwatch.h"
#include "offload/streamer.h"

namespace strata {

class Offload {
 public:
  struct Options {
    const Program& program;
    const Device& cpu;
    const strata_host& host;
    Counters& counters;
    uint32_t max_rows;
    bool repeatable;
    uint64_t ram;     // for this device's experts
    uint64_t pinned;  // of that
    uint64_t limit;   // of the device's memory, for them
    uint64_t spare;   // of the device's memory, for what comes and goes with each request
    uint64_t wanted;  // of it, for the longest sequence and the largest step
    std::span<const float> scores;
  };

  // `ops` run on `device`, and have host addresses for their weights. Each is given its `offload`.
  Offload(Device& device, std::span<strata_op* const> ops, const Options& options);
  ~Offload();

  void fill();
  std::vector<float> scores() const { return cache_.scores(); }
  uint32_t expert_count() const { return store_.count(); }
  uint32_t pinning() const { return store_.pinning(); }
  bool holds_all() const { return cache_.holds_all(); }

  // Whether this step should go layer by layer, through request() and supply().
  bool wants_streaming(const strata_batch& batch) const;
  bool streams_decode_rows() const { return !can_wait_ || (repeatable_ && !store_.is_pinned()); }
  void release_stages() { streamer_.release(); }

  bool is_in_step() const { return step_.batch.abort; }
  bool is_paused() const { return paused_; }

  // A step, in the order of the calls.
  void begin(const strata_batch& batch, bool drafting, bool streaming);
  void request(const strata_op& op);
  // Runs other steps, which may not stream. No expert enters or leaves the device for them.
  void pause_for(const Poll& steps);
  void supply(const strata_op& op);
  void poll();  // while the host waits for the device
  void serve() { misses_.serve(); }
  void before_last_wait();
  std::exception_ptr end(bool succeeded);  // returns why the CPU's share is missing, if it is

  // While every expert is held nothing waits for a step's uses, so they are counted during the next step, or
  // by this.
  void count_late_uses();

 private:
  struct Step {
    strata_batch batch;
    bool drafting, streaming;
  };

  float link_share() const;
  void keep_threads_awake();
  bool counts_uses() const { return !step_.drafting && !paused_; }  // else a later step does

  const strata_host& host_;
  ExpertStore store_;
  MissServer misses_;
  Uploader uploader_;
  ExpertCache cache_;
  Streamer streamer_;
  std::vector<strata_offload> shared_;
  const bool repeatable_, can_wait_;
  const uint64_t limit_, spare_;
  uint32_t trunk_layers_ = 0;
  Step step_{};
  Stopwatch since_waking_;
  uint32_t uncounted_rows_ = 0;
  bool paused_ = false;
};

}  // namespace strata
