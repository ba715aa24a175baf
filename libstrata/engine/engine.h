// The objects behind the handles of strata.h.
#pragma once

#include <list>

#include "engine/drafter.h"
#include "engine/sequence.h"

namespace strata {
constexpr uint32_t kMostRows = 1 << 16;  // of a slice, so that kernels can count a row's routes in an int
}

struct strata_sampler : strata::Sampler {
  using Sampler::Sampler;
};

struct strata_sequence : strata::Sequence {
  strata_engine* engine;
  std::list<strata_sequence>::iterator entry;  // in the engine's list
};

struct strata_engine {
  strata_engine(const strata_config& config, std::vector<strata::Accelerator> accelerators);

  strata_engine_info describe() const;
  void step(std::span<const strata_work> work);
  void decode(std::span<strata_sequence* const> sequences, std::span<strata_sampler* const> samplers);
  void yield() { yielding_ = true; }
  void abort() { executor_.abort(); }
  std::vector<float> expert_scores();

  strata_sequence* create() { return adopt(store_.empty()); }
  strata_sequence* adopt(strata::Sequence sequence);
  void free(strata_sequence* sequence);
  uint64_t export_to(const strata_sequence& sequence, void* bytes, uint64_t capacity);
  strata_sequence* import_from(std::span<const uint8_t> bytes);

  const std::vector<uint32_t>& places() const { return placement_.places; }
  uint32_t vocabulary() const { return program_.vocabulary(); }

 private:
  void check(std::span<const strata_work> work) const;
  bool is_valid_id(int32_t id) const;
  void check_rows(const strata_work& work) const;
  void run(std::span<const strata_work> work, const strata::Poll& between_layers = {});
  std::vector<strata::Drafts> draft(std::span<const strata_work> work);
  void run_beside(std::span<const strata_work> work, std::vector<strata_work> streams);
  void run_draft_head(const strata_work& work);

  // Members are destroyed from the last up, and each uses only those above it.
  const uint32_t context_, max_rows_, max_outputs_;
  strata::Backends backends_;
  const strata::Program& program_;
  strata::Counters counters_{};
  strata::Placement placement_;
  strata::Picker picker_;
  strata::Executor executor_;
  strata::StateStore store_;
  strata::Drafter drafter_;
  std::list<strata_sequence> sequences_;

  std::mutex turn_;  // held by whoever uses the backends
  std::mutex sequences_mutex_;
  std::atomic<bool> yielding_{false};
};
