// One step as a transaction: it lays checked work out as rows and spans, and changes the sequences for good
// only if it is committed.
#pragma once

#include "engine/engine.h"

namespace strata {

inline uint32_t row_count(const strata_work& work) { return work.tokens ? work.token_count : 1; }
inline uint32_t output_count(const strata_work& work) {
  return std::max<uint32_t>(work.logit_rows, !!work.sampler);
}
inline int32_t token_of(const strata_work& work, uint32_t row) {
  return work.tokens ? work.tokens[row] : work.sampler->last();
}

class Step {
 public:
  Step(std::span<const strata_work> work, StateStore& store);

  std::array<strata_batch, kSides> batches(const uint32_t* abort) const;

  // Checks the logits, copies them out and picks tokens.
  void read_logits(const Executor& executor, uint32_t vocabulary);

  // Returns the snapshots, whose handles it has also given to the caller.
  std::list<strata_sequence> commit(strata_engine* engine);

 private:
  // One sequence's share. The sequence holds its new tokens and pages at once, and loses them unless
  // committed.
  struct Part {
    explicit Part(const strata_work& work) : work(work), start(work.sequence->length()) {}
    Part(const Part&) = delete;
    ~Part();

    const strata_work& work;
    const uint32_t start;
    std::vector<void*> pages[kSides];
    std::vector<std::array<Memory, kSides>> states;  // after each span
    uint32_t first_output = 0;
    strata_token picked{};
    bool committed = false;
  };

  void add(const strata_work& work, StateStore& store);
  void add_span(Part& part, uint32_t begin, uint32_t end, StateStore& store);

  std::list<Part> parts_;
  std::vector<strata_span> spans_[kSides];
  std::vector<uint32_t> row_spans_, output_rows_;
  uint32_t decode_rows_ = 0, decode_outputs_ = 0;
};

}  // namespace strata
