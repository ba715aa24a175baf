#include "engine/host_scores.h"

#include <numeric>

namespace strata {

using namespace sampling;

HostScores::HostScores(uint32_t vocabulary)
    : vocabulary_(vocabulary),
      stretches_((vocabulary + kStretch - 1) / kStretch),
      peaks_(stretches_.size()),
      places_(stretches_.size()),
      ranks_(stretches_.size() * kStretch) {
  narrowed_.reserve(STRATA_SHORTLIST_STRETCHES * kStretch);
}

void HostScores::load_all(const float* logits, const strata_pick& pick) {
  count_ = stretches_.size();
  std::iota(stretches_.begin(), stretches_.end(), 0);
  load(logits, pick);
}

void HostScores::load_shortlist(const float* shortlist, const strata_pick& pick) {
  count_ = STRATA_SHORTLIST_STRETCHES;
  for (size_t place = 0; place < count_; ++place)
    stretches_[place] = uint32_t(std::clamp(shortlist[place], 0.0f, float(stretches_.size() - 1)));
  load(shortlist + count_, pick);
}

void HostScores::narrow(const strata_pick& pick) {
  if (pick.temperature == 0 || pick.top_k < 2 || pick.top_k > count_ || count_ > STRATA_SHORTLIST_STRETCHES)
    return;
  uint32_t peaks[STRATA_SHORTLIST_STRETCHES];
  std::nth_element(peaks, peaks + pick.top_k - 1, std::copy_n(peaks_.data(), count_, peaks), std::greater());
  std::vector<uint64_t> keys = std::move(narrowed_);
  auto keep = [&](int, uint64_t key) { keys.push_back(key); };
  floor_ = uint64_t(peaks[pick.top_k - 1]) << 32;
  reduce(floor_, 0, keep, nullptr);
  narrowed_ = std::move(keys);
  count_ = 0;
}

// `logits` are those of the stretches in view.
void HostScores::load(const float* logits, const strata_pick& pick) {
  const uint32_t ruled_out = rank_of(-INFINITY);
  narrowed_.clear();
  floor_ = 0;
  for (size_t place = 0; place < count_; ++place) {
    const uint32_t stretch = stretches_[place];
    const uint32_t width = std::min(kStretch, vocabulary_ - stretch * kStretch);
    uint32_t* const ranks = &ranks_[place * kStretch];
    places_[stretch] = uint32_t(place);
    for (uint32_t i = 0; i < width; ++i) ranks[i] = rank_of(logits[place * kStretch + i]);
    std::fill(ranks + width, ranks + kStretch, ruled_out);
    if (!pick.mask) continue;
    for (uint32_t i = 0; i < kStretch; ++i) ranks[i] = pick.mask[stretch] >> i & 1 ? ranks[i] : ruled_out;
  }
  for (const strata_adjustment& change : std::span(pick.adjustments, pick.adjustment_count)) {
    const uint32_t place = places_[change.token / kStretch];
    const bool in_view = place < count_ && stretches_[place] == change.token / kStretch;
    if (!in_view || !is_allowed(pick.mask, change.token)) continue;
    const size_t at = place * kStretch + change.token % kStretch;
    ranks_[at] = rank_of(adjusted(logits[at], change, pick.repetition_penalty));
  }
  best_ = 0;
  for (size_t place = 0; place < count_; ++place) {
    const uint32_t* const ranks = &ranks_[place * kStretch];
    uint32_t peak = 0;
    for (uint32_t i = 0; i < kStretch; ++i) peak = std::max(peak, ranks[i]);
    peaks_[place] = peak;
    if (peak < best_ >> 32) continue;
    const uint32_t first = uint32_t(std::find(ranks, ranks + kStretch, peak) - ranks);
    best_ = std::max(best_, key_of(peak, stretches_[place] * kStretch + first));
  }
}

}  // namespace strata
