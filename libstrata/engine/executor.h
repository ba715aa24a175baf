// Runs the steps of a placed program.
#pragma once

#include "engine/binding.h"
#include "engine/logits.h"
#include "offload/offload.h"

namespace strata {

// Rows that go through the program together, as each side sees them: with the addresses of its own state.
using Slice = std::array<strata_batch, kSides>;

class Executor {
 public:
  Executor(Placement& placement, std::span<const Accelerator> accelerators, const strata_host& host,
           const strata_config& config, Counters& counters);

  uint32_t slice_rows() const { return slice_rows_; }
  uint32_t expert_count() const { return expert_count_; }
  std::vector<float> expert_scores() const;
  void abort() { set_abort(1); }

  // Returns a row for each output of each slice.
  std::vector<Logits> execute(Pass pass, std::span<Slice> slices);

 private:
  uint32_t& abort_word(Side side) const { return *reinterpret_cast<uint32_t*>(abort_words_[side].get()); }
  void set_abort(uint32_t value);
  void start_offloads(std::span<const Accelerator> accelerators, const strata_host& host,
                      const strata_config& config, Counters& counters);
  Binding& binding_for(Pass pass, std::span<const Slice> slices);
  void fetch(const Binding& binding, const Binding::Run& run, const Slice& slice);
  void run_stage(const Binding& binding, std::span<const Binding::Run> runs, const Slice& slice, bool fetched,
                 const Poll& last);
  void finish(Side side, const Slice& slice);
  void collect(const Binding& binding, Pass pass, const Slice& slice, bool lazily,
               std::vector<Logits>& logits);

  Placement& placement_;
  const uint32_t slice_rows_;
  uint32_t expert_count_ = 0;
  std::array<Memory, kSides> abort_words_;
  std::array<std::unique_ptr<Offload>, kSides> offloads_;
  HostBuffers host_;
  // On a device, prompts borrow their buffers from the experts, and so have a binding that comes and goes.
  std::optional<Binding> lasting_, borrowed_;
  std::array<bool, kSides> busy_{};
  std::vector<float> sliced_logits_;
};

}  // namespace strata
