// Speculation: guessing the next tokens, as many as pay, so that one step can check them all.
#pragma once

#include "base/stopwatch.h"
#include "engine/picker.h"
#include "engine/step.h"

namespace strata {

// One sequence's drafts for a step. Without a sampler, it takes none.
struct Drafts {
  Sequence* sequence = nullptr;
  Sampler* sampler = nullptr;
  uint32_t limit = 0;

  struct Guess {
    int32_t token;
    Acceptance* kind;
  };
  std::vector<Guess> guesses;
  bool from_head = false;
  uint32_t count = 0;  // how many of them the step checks; the next is scored for free
  float chance = 1;    // that those are all right
};

// Whatever happens to a sequence while this lives is undone.
class Detour {
 public:
  explicit Detour(Sequence& sequence);
  Detour(const Detour&) = delete;
  ~Detour();

 private:
  Sequence& sequence_;
  uint32_t length_, replay_;
  Memory recurrent_[kSides];
};

class Drafter {
 public:
  Drafter(const Program& program, Executor& executor, StateStore& store, Picker& picker)
      : program_(program), executor_(executor), store_(store), picker_(picker) {}

  void propose(std::span<Drafts> all);
  void step_head(std::span<Rows> rows, bool guesses);  // or else all logits are wanted

  // Learns the cost of a row from a step that has just run.
  void note_cost(std::span<const Drafts> all, double seconds);

 private:
  bool offer(Drafts& drafts, int32_t token, Acceptance& kind) const;
  bool worth_asking(Drafts& drafts, const Acceptance& kind, double seconds) const;
  void look_up(Drafts& drafts) const;
  void ask_caller(Drafts& drafts) const;
  void ask_head(std::vector<Drafts*> asking);

  const Program& program_;
  Executor& executor_;
  StateStore& store_;
  Picker& picker_;

  // Costs are measured against one sequence's share of a step without drafts.
  size_t batch_ = 0;
  double plain_seconds_ = 0, head_seconds_ = 0;
  float row_cost_ = 0.3f;
  uint32_t steps_since_plain_ = 0;
};

}  // namespace strata
