// One step as a transaction: it lays rows out as spans, and changes the sequences for good only if committed.
#pragma once

#include <list>

#include "engine/executor.h"
#include "engine/sequence.h"

namespace strata {

// What one sequence adds to a step.
struct Rows {
  explicit Rows(Sequence* sequence) : sequence(sequence) {}

  Sequence* sequence;
  std::vector<int32_t> tokens;
  const float* values = nullptr;  // as in strata_work
  bool decode = true, tentative = false;
  uint32_t outputs = 1;  // how many last rows give logits
  std::span<const uint32_t> snapshot_rows;
  std::vector<Logits> logits;  // set by the step
};

class Step {
 public:
  Step(std::span<Rows> rows, const RowRules& rules, StateStore& store, Executor& executor);

  // Computes the step, and checks that its logits are numbers.
  void execute(Pass pass, const StepHooks& hooks = {});
  // The same for the draft head, where only a guess is made from the logits' shortlist.
  void guess();

  std::vector<Sequence> snapshots() const;  // in the order of `rows`
  void commit();

 private:
  // The sequence holds its new tokens and pages at once, and loses them again unless the step is committed.
  struct Part {
    explicit Part(Rows& rows) : rows(rows), start(rows.sequence->length()) {}
    Part(const Part&) = delete;
    ~Part();

    Rows& rows;
    const uint32_t start;
    std::vector<void*> pages[kSides];                // with those of sliding layers after the others
    std::vector<std::array<Memory, kSides>> states;  // after each span
    std::vector<size_t> snapshot_states;
    size_t values_taken = 0;  // rows of them
    bool committed = false;
  };

  void add(Part& part, StateStore& store);
  void add_span(Part& part, uint32_t begin, uint32_t end, StateStore& store);
  void add_values(Part& part, uint32_t begin, uint32_t end);
  void add_places(const Part& part, uint32_t begin, uint32_t end);

  // The arrays of a Slice.
  struct Arrays {
    std::vector<strata_span> spans[kSides];
    std::vector<uint32_t> row_spans, output_rows;
    std::vector<const float*> row_values;
    std::vector<strata_place> places;
    uint32_t decode_rows = 0, decode_outputs = 0;
  };

  const RowRules& rules_;
  Executor& executor_;
  std::list<Part> parts_;
  std::vector<Arrays> slices_{1};
  uint32_t slice_rows_;
  uint32_t window_;
  bool guesses_ = false;
};

}  // namespace strata
