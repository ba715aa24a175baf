// An expert's score is its uses, halved as rows go by. The best absent expert replaces the worst held one if
// it is clearly better. Where routing has no favourites no swap pays, so their number follows the measured
// focus.
#include "offload/policy.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

namespace strata {
namespace {

constexpr double kHalfLife = 96;      // rows
constexpr double kLongestStep = 192;  // rows; a longer prompt weighs no more
constexpr double kMargin = 0.5;       // uses
constexpr double kSwapsPerMiss = 0.6, kMostSwaps = 96;

// The `most` lowest of key(0) to key(count - 1) that are below `bar`, in order and with their arguments.
std::vector<std::pair<float, uint32_t>> lowest(size_t most, size_t count, float bar, auto key) {
  std::vector<std::pair<float, uint32_t>> heap;
  for (uint32_t i = 0; i < count; ++i) {
    const float value = key(i);
    if (!(value < bar)) continue;
    heap.emplace_back(value, i);
    std::ranges::push_heap(heap);
    if (heap.size() > most) {
      std::ranges::pop_heap(heap);
      heap.pop_back();
    }
    if (heap.size() == most) bar = heap[0].first;
  }
  std::ranges::sort_heap(heap);
  return heap;
}

}  // namespace

Policy::Policy(std::span<const uint32_t> kinds, std::vector<float> scores)
    : scores_(std::move(scores)), held_(kinds.size()) {
  for (uint32_t expert = 0; expert < kinds.size(); ++expert) {
    kinds_.resize(std::max<size_t>(kinds_.size(), kinds[expert] + 1));
    kinds_[kinds[expert]].experts.push_back(expert);
  }
  total_ = std::accumulate(scores_.begin(), scores_.end(), 0.0);
}

void Policy::observe(std::span<const Use> uses, uint32_t rows) {
  if (uses.empty()) return;
  const double counted = std::min<double>(rows, kLongestStep);
  unit_ *= std::exp2(counted / kHalfLife);
  if (unit_ > 1e12) {
    scores_ = scores();
    total_ /= unit_;
    unit_ = 1;
  }
  const double each = unit_ * counted / rows, average = total_ / double(scores_.size());
  double routes = 0, misses = 0, met = 0;
  for (const auto& [expert, count] : uses) {
    routes += count;
    misses += !held_[expert];
    met += double(count) * scores_[expert];
    scores_[expert] += float(each * count);
  }
  total_ += each * routes;
  if (average > 0) focus_ += 0.1 * (met / routes / average - focus_);
  allowance_ =
      std::min(kMostSwaps, allowance_ + misses * kSwapsPerMiss * std::clamp(focus_ - 1.1, 0.002, 1.0));
}

// The `most` slots whose experts are least worth keeping, with the score that it takes to displace each.
std::vector<std::pair<float, uint32_t>> Policy::worst_slots(const Kind& kind, size_t most) const {
  const float margin = float(kMargin * unit_);
  return lowest(most, kind.slots.size(), INFINITY, [&](uint32_t slot) {
    return kind.slots[slot] == kNone ? -INFINITY : scores_[kind.slots[slot]] + margin;
  });
}

Policy::Resized Policy::resize(uint32_t number, uint32_t count) {
  Kind& kind = kinds_[number];
  Resized result;
  for (size_t slot = count; slot < kind.slots.size(); ++slot) {
    if (kind.slots[slot] == kNone) continue;
    result.evicted.push_back(kind.slots[slot]);
    held_[kind.slots[slot]] = false;
  }
  kind.slots.resize(count, kNone);
  if (result.evicted.empty()) return result;
  std::ranges::sort(result.evicted, std::greater(), [&](uint32_t expert) { return scores_[expert]; });
  for (const auto& [bar, slot] : worst_slots(kind, result.evicted.size())) {
    const uint32_t expert = result.evicted[result.rescued.size()];
    if (scores_[expert] <= bar) break;
    result.rescued.push_back({slot, expert, kind.slots[slot]});
    apply(kind, result.rescued.back());
  }
  return result;
}

void Policy::apply(Kind& kind, const Move& move) {
  if (move.evicted != kNone) held_[move.evicted] = false;
  kind.slots[move.slot] = move.expert;
  held_[move.expert] = true;
}

std::vector<Policy::Move> Policy::plan(size_t most_fills) {
  struct Option {
    float gain;
    Kind* kind;
    Move move;
  };
  std::vector<Option> options;
  for (Kind& kind : kinds_) {
    const size_t empty = std::ranges::count(kind.slots, kNone);
    const size_t wanted = std::min(empty, most_fills) + size_t(allowance_);
    if (wanted == 0) continue;
    const auto worst = worst_slots(kind, wanted);
    if (worst.empty()) continue;
    const auto best = lowest(worst.size(), kind.experts.size(), -worst[0].first, [&](uint32_t i) {
      constexpr float kUnlessHeld[] = {0, INFINITY};  // a branch would be mispredicted half the time
      return kUnlessHeld[held_[kind.experts[i]]] - scores_[kind.experts[i]];
    });
    for (size_t i = 0; i < best.size() && -best[i].first > worst[i].first; ++i) {
      const uint32_t slot = worst[i].second;
      options.push_back({-best[i].first - std::max(worst[i].first, 0.0f),
                         &kind,
                         {slot, kind.experts[best[i].second], kind.slots[slot]}});
    }
  }
  std::ranges::stable_sort(options, std::greater(), &Option::gain);
  std::vector<Move> moves;
  for (const auto& [gain, kind, move] : options) {
    if (move.evicted == kNone ? most_fills == 0 : allowance_ < 1) continue;
    if (move.evicted == kNone) {
      --most_fills;
    } else {
      --allowance_;
    }
    apply(*kind, move);
    moves.push_back(move);
  }
  return moves;
}

std::vector<float> Policy::scores() const {
  std::vector<float> scores = scores_;
  for (float& score : scores) score = score > 1e-9 * unit_ ? float(score / unit_) : 0;
  return scores;
}

}  // namespace strata
