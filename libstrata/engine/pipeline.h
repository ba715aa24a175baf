// Takes a step's slices through a binding's runs: launches, the transfers between them, and the waits.
#pragma once

#include "engine/binding.h"
#include "engine/offloads.h"

namespace strata {

// Work for the host in the course of a step. Either may be empty.
struct StepHooks {
  Poll while_waiting;   // once everything is launched
  Poll between_layers;  // of a borrowed binding, while its device is idle; it may run decode steps
};

class Pipeline {
 public:
  struct Job {
    const Binding& binding;
    Pass pass;
    bool streaming;
    const StepHooks& hooks;
    const strata_view& result;                    // is brought to the host's copy of its buffer
    std::function<void(const Slice&)> when_done;  // is called after each slice
  };

  Pipeline(const Placement& placement, const Offloads& offloads);

  void abort() { set_abort(1); }
  void point_at_abort_words(Slice& slice) const;

  void run(const Job& job, std::span<const Slice> slices);

 private:
  using Runs = std::span<const Binding::Run>;

  uint32_t& abort_word(Side side) const { return *reinterpret_cast<uint32_t*>(abort_words_[side].get()); }
  bool is_aborted() const { return std::atomic_ref(abort_word(kHost)).load(); }
  void set_abort(uint32_t value);
  void fail_if_aborted();
  void drain();
  void run_slices(const Job& job, std::span<const Slice> slices);
  void run_stage(const Job& job, Runs runs, const Slice& slice, bool fetched);
  void launch_runs(const Job& job, Runs runs, std::span<const Side> sides, const Slice& slice, bool fetched);
  void fetch(const Binding::Run& run, const Slice& slice);
  void finish(Side side);

  const Placement& placement_;
  const Offloads& offloads_;
  std::array<Memory, kSides> abort_words_;
  std::array<bool, kSides> busy_{};
};

}  // namespace strata
