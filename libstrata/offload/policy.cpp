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

}  // namespace

Policy::Policy(std::span<const uint32_t> kinds, std::vector<float> scores)
    : kind_of_(kinds.begin(), kinds.end()), scores_(std::move(scores)), held_(kinds.size()) {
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
    for (Kind& kind : kinds_) kind.has_heaps = false;
  }
  const double each = unit_ * counted / rows, average = total_ / double(scores_.size());
  double routes = 0, misses = 0, met = 0;
  for (const auto& [expert, count] : uses) {
    routes += count;
    misses += !held_[expert];
    met += double(count) * scores_[expert];
    scores_[expert] += float(each * count);
    if (held_[expert]) continue;
    Kind& kind = kinds_[kind_of_[expert]];
    if (kind.best.size() > 2 * kind.experts.size()) kind.has_heaps = false;
    if (kind.has_heaps) kind.best.emplace(-scores_[expert], expert);
  }
  total_ += each * routes;
  if (average > 0) focus_ += 0.1 * (met / routes / average - focus_);
  allowance_ =
      std::min(kMostSwaps, allowance_ + misses * kSwapsPerMiss * std::clamp(focus_ - 1.1, 0.002, 1.0));
}

float Policy::score_in(const Kind& kind, uint32_t slot) const {
  return kind.slots[slot] == kNone ? -INFINITY : scores_[kind.slots[slot]];
}

void Policy::make_heaps(Kind& kind) const {
  if (kind.has_heaps) return;
  std::vector<Entry> slots, absent;
  for (uint32_t slot = 0; slot < kind.slots.size(); ++slot) slots.emplace_back(score_in(kind, slot), slot);
  for (uint32_t expert : kind.experts) {
    if (!held_[expert]) absent.emplace_back(-scores_[expert], expert);
  }
  kind.worst = Heap({}, std::move(slots));
  kind.best = Heap({}, std::move(absent));
  kind.has_heaps = true;
}

// The slot whose expert is least worth keeping, with the score that it takes to displace that.
Policy::Entry Policy::worst_slot(Kind& kind) const {
  make_heaps(kind);
  while (!kind.worst.empty()) {
    const auto [noted, slot] = kind.worst.top();
    if (noted == score_in(kind, slot)) return {noted + float(kMargin * unit_), slot};
    kind.worst.pop();
    kind.worst.emplace(score_in(kind, slot), slot);
  }
  return {INFINITY, kNone};
}

Policy::Entry Policy::best_absent(Kind& kind) const {
  make_heaps(kind);
  for (; !kind.best.empty(); kind.best.pop()) {
    const uint32_t expert = kind.best.top().second;
    if (!held_[expert]) return {scores_[expert], expert};
  }
  return {-INFINITY, kNone};
}

// Into the worst slot, whose score can only rise by that.
Policy::Move Policy::admit(Kind& kind, uint32_t expert) {
  const uint32_t slot = worst_slot(kind).second, evicted = kind.slots[slot];
  if (evicted != kNone) {
    kind.best.emplace(-scores_[evicted], evicted);
    held_[evicted] = false;
  }
  kind.slots[slot] = expert;
  held_[expert] = true;
  return {slot, expert, evicted};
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
  kind.has_heaps = false;
  std::ranges::sort(result.evicted, std::greater(), [&](uint32_t expert) { return scores_[expert]; });
  for (uint32_t expert : result.evicted) {
    if (scores_[expert] <= worst_slot(kind).first) break;
    result.rescued.push_back(admit(kind, expert));
  }
  return result;
}

std::vector<Policy::Move> Policy::plan(size_t most_fills) {
  std::vector<Move> moves;
  while (most_fills > 0 || allowance_ >= 1) {
    Kind* chosen = nullptr;
    float most_gain = -1;
    for (Kind& kind : kinds_) {
      const float bar = worst_slot(kind).first;
      if (bar == -INFINITY ? most_fills == 0 : allowance_ < 1) continue;
      const float score = best_absent(kind).first, gain = score - std::max(bar, 0.0f);
      if (score <= bar || gain <= most_gain) continue;
      chosen = &kind;
      most_gain = gain;
    }
    if (!chosen) break;
    moves.push_back(admit(*chosen, best_absent(*chosen).second));
    if (moves.back().evicted == kNone) {
      --most_fills;
    } else {
      --allowance_;
    }
  }
  return moves;
}

std::vector<float> Policy::scores() const {
  std::vector<float> scores = scores_;
  for (float& score : scores) score = score > 1e-9 * unit_ ? float(score / unit_) : 0;
  return scores;
}

}  // namespace strata
