// The objects behind the handles of strata.h.
#pragma once

#include <list>

#include "base/pool.h"
#include "engine/drafter.h"
#include "engine/sampler.h"
#include "engine/sequence.h"
#include "offload/ngram_reader.h"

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
  void run(std::span<const strata_work> work);
  void run_draft_head(const strata_work& work);

  // Members are destroyed from the last up, and each uses only those above it.
  const uint32_t context_, max_rows_, max_outputs_;
  const strata::Program program_;
  const uint32_t threads_;
  strata::Pool pool_;
  const std::string cpu_build_;
  strata::NgramReader ngrams_;
  const strata::Device cpu_, reader_;
  const std::vector<strata::Accelerator> accelerators_;
  strata::Counters counters_{};
  strata::Placement placement_;
  strata::Executor executor_;
  strata::StateStore store_;
  strata::Drafter drafter_;
  std::list<strata_sequence> sequences_;

  std::mutex turn_;  // held by whoever uses the backends
  std::mutex sequences_mutex_;
  std::atomic<bool> yielding_{false};
};
