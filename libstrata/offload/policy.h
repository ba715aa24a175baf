// Which experts a cache should hold. It knows no device: experts are numbers, and a slot takes any of its
// kind.
#pragma once

#include <cstdint>
#include <queue>
#include <span>
#include <vector>

namespace strata {

class Policy {
 public:
  static constexpr uint32_t kNone = UINT32_MAX;
  struct Use {
    uint32_t expert, count;
  };
  struct Move {
    uint32_t slot, expert, evicted;
  };

  // Each expert's kind, and its score to begin with. There are no slots yet.
  Policy(std::span<const uint32_t> kinds, std::vector<float> scores);

  // Notes the experts that a step of this many rows used.
  void observe(std::span<const Use> uses, uint32_t rows);

  struct Resized {
    std::vector<uint32_t> evicted;  // the experts that were in the slots that are gone
    std::vector<Move> rescued;      // those of them that take the slot of a worse one
  };
  Resized resize(uint32_t kind, uint32_t slots);

  // Fills up to `most_fills` empty slots, and makes the swaps that are likely to repay their copies.
  std::vector<Move> plan(size_t most_fills);

  std::vector<float> scores() const;  // recent uses of each expert

 private:
  // The lowest key is on top, and of equal ones the lowest number.
  using Entry = std::pair<float, uint32_t>;
  using Heap = std::priority_queue<Entry, std::vector<Entry>, std::greater<>>;

  // A step changes few scores, so the heaps last, and an entry is checked when it comes to the top.
  struct Kind {
    std::vector<uint32_t> experts, slots;
    Heap worst;  // each slot, by a score that its expert has had
    Heap best;   // absent experts by their negated scores, among entries that no longer hold
    bool has_heaps = false;
  };

  float score_in(const Kind& kind, uint32_t slot) const;
  void make_heaps(Kind& kind) const;
  Entry worst_slot(Kind& kind) const;
  Entry best_absent(Kind& kind) const;
  Move admit(Kind& kind, uint32_t expert);

  const std::vector<uint32_t> kind_of_;
  std::vector<Kind> kinds_;
  std::vector<float> scores_;  // times `unit_`, which grows so that they need not all decay
  std::vector<uint8_t> held_;
  double unit_ = 1, total_ = 0;
  double focus_ = 1;      // the score of the experts in use, over that of the average expert
  double allowance_ = 0;  // of swaps
};

}  // namespace strata
