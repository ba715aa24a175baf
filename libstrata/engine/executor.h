// Runs the steps of a placed program.
#pragma once

#include "engine/logits.h"
#include "engine/pipeline.h"
#include "engine/workspace.h"

namespace strata {

class Executor {
 public:
  Executor(const Backends& backends, Placement& placement, const strata_config& config, Counters& counters);

  uint32_t slice_rows() const { return slice_rows_; }
  const Offloads& offloads() const { return offloads_; }
  bool can_pause() const { return can_pause_; }  // whether StepHooks::between_layers may be given
  void abort() { pipeline_.abort(); }

  // Returns a row for each output of each slice.
  std::vector<Logits> execute(Pass pass, std::span<Slice> slices, const StepHooks& hooks);

 private:
  std::vector<Logits> run(const Binding& binding, Pass pass, std::span<Slice> slices, const StepHooks& hooks);

  const Placement& placement_;
  Counters& counters_;
  const uint32_t slice_rows_;
  const Offloads offloads_;
  Workspace workspace_;
  Pipeline pipeline_;
  const bool can_pause_;
  std::vector<float> sliced_logits_;
};

// Fills the figures of a strata_step_memory.
strata_step_memory measure_step(const Placement& placement, uint32_t rows, uint32_t outputs);

}  // namespace strata
