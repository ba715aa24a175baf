#include "engine/picker.h"

#include <cstring>

namespace strata {
namespace {

using namespace sampling;

constexpr size_t kPicksAtOnce = 16;  // on a device; each takes scratch as large as a row of logits
constexpr uint64_t kPickBytes = aligned(kPicksAtOnce * sizeof(strata_pick));

uint64_t mask_bytes(uint32_t vocabulary) { return (vocabulary + 31) / 32 * sizeof(uint32_t); }

}  // namespace

Picker::Picker(const Placement& placement, uint32_t vocabulary)
    : vocabulary_(vocabulary), adjustments_(vocabulary), scores_(vocabulary) {
  const auto shortlist = std::ranges::find(placement.ops, uint32_t(STRATA_OP_SHORTLIST), &strata_op::kind);
  if (shortlist == placement.ops.end()) return;
  const Device* device = placement.devices[shortlist - placement.ops.begin()];
  if (!device->can_pick()) return;
  device_ = device;
  capacity_ = kPickBytes + kPicksAtOnce * aligned(mask_bytes(vocabulary)) +
              aligned(vocabulary * sizeof(strata_adjustment));
  staged_ = device->allocate(capacity_, STRATA_MAPPED_MEMORY);
  inputs_ = device->allocate(capacity_);
  scratch_ = device->allocate(kPicksAtOnce * vocabulary * sizeof(float));
  results_ = device->allocate(kPicksAtOnce * sizeof(strata_token), STRATA_MAPPED_MEMORY);
  queued_.reserve(kPicksAtOnce);
}

void Picker::pick(std::span<Request> requests) {
  queued_.clear();
  used_ = kPickBytes;
  for (Request& request : requests) {
    if (!request.sampler) continue;
    request.token = {};
    request.sampler->fetch_mask();
    const strata_pick pick = request.sampler->describe(request.history, adjustments_);
    if (pick_from_shortlist(request, pick)) continue;
    if (device_ && request.logits->device == device_) {
      queue_on_device(request, pick);
    } else {
      pick_from_all(request, pick);
    }
  }
  run_on_device();
}

// No logit outside the shortlist is above the peak of its last stretch, and no score either, if the sampler
// only lowers them.
bool Picker::pick_from_shortlist(Request& request, const strata_pick& pick) {
  const float* const shortlist = request.logits->shortlist;
  if (!shortlist || pick.logprobs >= 0 || !request.sampler->only_lowers()) return false;
  scores_.load_shortlist(shortlist, pick);
  scores_.narrow(pick);
  const uint64_t floor = floor_of_candidates(scores_, pick);
  const float* const end = shortlist + STRATA_SHORTLIST_STRETCHES * (1 + STRATA_STRETCH_LOGITS);
  const float lowest = score_of(std::max(floor, scores_.floor()) + 1);
  if (!(lowest > *std::max_element(end - STRATA_STRETCH_LOGITS, end))) return false;
  request.token.id = token_of(draw(scores_, pick, floor));
  return true;
}

void Picker::pick_from_all(Request& request, const strata_pick& pick) {
  const float* const logits = request.logits->all();
  strata_token& token = request.token;
  scores_.load_all(logits, pick);
  token.id = token_of(draw(scores_, pick, floor_of_candidates(scores_, pick)));
  if (pick.logprobs < 0) return;
  if (pick.mask || pick.adjustment_count) scores_.load_all(logits, {});
  token.logprob = report(scores_, logits[token.id], pick.logprobs, [&](int place, int32_t id, float logprob) {
    token.top_ids[place] = id;
    token.top_logprobs[place] = logprob;
  });
}

void Picker::queue_on_device(Request& request, strata_pick pick) {
  const uint64_t mask = pick.mask ? mask_bytes(vocabulary_) : 0;
  const uint64_t adjustments = pick.adjustment_count * sizeof(strata_adjustment);
  if (queued_.size() == kPicksAtOnce || used_ + aligned(mask) + aligned(adjustments) > capacity_)
    run_on_device();
  auto stage = [&]<class T>(const T* data, uint64_t bytes) -> const T* {
    if (!bytes) return nullptr;
    std::memcpy(staged_.get() + used_, data, bytes);
    return reinterpret_cast<const T*>(inputs_.get() + std::exchange(used_, used_ + aligned(bytes)));
  };
  const size_t place = queued_.size();
  pick.logits = request.logits->on_device;
  pick.scores = reinterpret_cast<float*>(scratch_.get()) + place * vocabulary_;
  pick.mask = stage(pick.mask, mask);
  pick.adjustments = stage(pick.adjustments, adjustments);
  pick.result = reinterpret_cast<strata_token*>(results_.get()) + place;
  *pick.result = {};
  reinterpret_cast<strata_pick*>(staged_.get())[place] = pick;
  queued_.push_back(&request);
}

void Picker::run_on_device() {
  if (queued_.empty()) return;
  device_->copy(STRATA_TO_DEVICE, inputs_.get(), staged_.get(), used_);
  try {
    device_->pick(reinterpret_cast<const strata_pick*>(inputs_.get()), uint32_t(queued_.size()));
  } catch (...) {
    device_->drain();
    throw;
  }
  device_->finish();
  for (size_t i = 0; i < queued_.size(); ++i)
    queued_[i]->token = reinterpret_cast<strata_token*>(results_.get())[i];
  queued_.clear();
  used_ = kPickBytes;
}

// A draft need not be exact, so the shortlist always does.
std::pair<int32_t, float> Picker::guess(const Sampler& sampler, const Logits& logits,
                                        std::span<const int32_t> history) {
  constexpr float kWorthCounting = 8;  // below the draft's own score
  strata_pick pick = sampler.describe(history, adjustments_);
  pick.mask = nullptr;
  if (logits.shortlist) {
    scores_.load_shortlist(logits.shortlist, pick);
    scores_.narrow(pick);
  } else {
    scores_.load_all(logits.all(), pick);
  }
  const uint64_t key = draw(scores_, pick, floor_of_candidates(scores_, pick));
  const uint64_t total = weigh(scores_, 1, floor_at(score_of(key) - kWorthCounting), 0).all;
  return {token_of(key), float(double(Weights(scores_.best(), 1).mass(key)) / double(total))};
}

}  // namespace strata
