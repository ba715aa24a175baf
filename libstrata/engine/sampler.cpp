#include "engine/sampler.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/failure.h"
#include "sampling/choose.h"

namespace strata {

Sampler::Sampler(const strata_sampling& o, uint32_t vocabulary)
    : options_(o), vocabulary_(vocabulary), drafts_(o) {
  require(o.draft_count < STRATA_WINDOW_ROWS, "a verification batch holds at most ", STRATA_WINDOW_ROWS - 1,
          " drafts");
  require(o.propose || !(o.drafters & STRATA_FROM_CALLER), "STRATA_FROM_CALLER needs `propose`");
  require(o.max_tokens > 0, "max_tokens must be at least 1");
  require(o.temperature >= 0 && std::isfinite(o.temperature), "temperature must be finite and not negative");
  require(o.top_p >= 0 && o.top_p <= 1 && o.min_p >= 0 && o.min_p <= 1,
          "top_p and min_p must be from 0 to 1");
  require(std::isfinite(o.presence_penalty) && std::isfinite(o.frequency_penalty),
          "penalties must be finite");
  require(o.repetition_penalty > 0 && std::isfinite(o.repetition_penalty),
          "repetition_penalty must be above 0");
  require(o.logprobs >= -1 && o.logprobs <= STRATA_TOP_LOGPROBS, "logprobs must be at most ",
          STRATA_TOP_LOGPROBS);
  require((!o.bias_count || (o.bias_tokens && o.bias_values)) && (!o.stop_count || o.stop_tokens),
          "an array is NULL");
  for (uint32_t i = 0; i < o.bias_count; ++i) {
    require(uint32_t(o.bias_tokens[i]) < vocabulary, "the biased token id ", o.bias_tokens[i],
            " is outside the vocabulary of ", vocabulary);
    require(o.bias_values[i] < INFINITY, "a token's bias must be finite, or minus infinity");
    bias_.emplace_back(o.bias_tokens[i], o.bias_values[i]);
  }
  stop_tokens_.assign(o.stop_tokens, o.stop_tokens + o.stop_count);
  only_lowers_ = o.presence_penalty >= 0 && o.frequency_penalty >= 0 && o.repetition_penalty >= 1 &&
                 std::ranges::all_of(bias_, [](const auto& bias) { return bias.second <= 0; });
  // accept() follows a step's commit, where nothing may fail, so all that it needs is allocated here.
  if (o.guide) mask_.reserve((vocabulary + 31) / 32);
  unread_.reserve(STRATA_RUN_AHEAD + STRATA_WINDOW_ROWS);
  if (o.presence_penalty || o.frequency_penalty) counts_.reserve(std::min(o.max_tokens, vocabulary));
}

void Sampler::fetch_mask() {
  if (std::exchange(mask_is_current_, true)) return;
  const uint32_t* mask = nullptr;
  const int32_t answer = options_.guide ? options_.guide(options_.context, last_, &mask) : 0;
  if (answer < 0) cancel();
  if (answer <= 0) options_.guide = nullptr;
  mask_.assign(mask, mask ? mask + (vocabulary_ + 31) / 32 : mask);
}

strata_pick Sampler::describe(std::span<const int32_t> history, Adjustments& adjustments) const {
  const strata_sampling& o = options_;
  adjustments.clear();
  if (o.repetition_penalty != 1) {
    for (int32_t token : history) {
      if (uint32_t(token) < vocabulary_) adjustments.of(token).repeated = 1;
    }
  }
  for (const auto& [token, count] : counts_)
    adjustments.of(token).penalty = o.presence_penalty + o.frequency_penalty * float(count);
  for (const auto& [token, bias] : bias_) adjustments.of(token).bias += bias;
  return {.logits = nullptr,
          .scores = nullptr,
          .mask = mask_.empty() ? nullptr : mask_.data(),
          .adjustments = adjustments.list().data(),
          .result = nullptr,
          .key = sampling::mix(sampling::mix(o.seed) + history.size()),
          .vocabulary = vocabulary_,
          .adjustment_count = uint32_t(adjustments.list().size()),
          .temperature = o.temperature,
          .top_p = o.top_p,
          .min_p = o.min_p,
          .repetition_penalty = o.repetition_penalty,
          .top_k = o.top_k,
          .logprobs = o.logprobs};
}

bool Sampler::accept(strata_token token, int32_t draft, uint32_t batch_drafts) {
  mask_is_current_ = false;
  last_ = token.id;
  if (options_.presence_penalty || options_.frequency_penalty) {
    const auto found = std::ranges::find(counts_, token.id, &std::pair<int32_t, uint32_t>::first);
    ++(found == counts_.end() ? counts_.emplace_back(token.id, 0) : *found).second;
  }
  ++picked_;
  token.accepted = token.id == draft;

  std::unique_lock lock(mutex_);
  if (ending_ != STRATA_SAMPLING) return false;
  if (picked_ == options_.max_tokens) ending_ = STRATA_AT_LIMIT;
  if (std::ranges::count(stop_tokens_, token.id)) ending_ = STRATA_STOPPED;
  const bool goes_on = token.accepted && ending_ == STRATA_SAMPLING;
  token.drafted = goes_on ? 0 : batch_drafts;
  unread_.push_back(token);
  const bool wakes = !goes_on && is_worth_reading();
  lock.unlock();
  if (wakes) ready_.notify_all();
  return goes_on;
}

uint32_t Sampler::state() const {
  const std::lock_guard lock(mutex_);
  return ending_ == STRATA_SAMPLING && unread_.size() >= STRATA_RUN_AHEAD ? uint32_t(STRATA_PAUSED) : ending_;
}

// Waking a reader takes a core from the kernels, so a fast model's tokens go over a few at a time.
bool Sampler::is_worth_reading() const {
  return ending_ != STRATA_SAMPLING || unread_.size() >= STRATA_RUN_AHEAD / 2 ||
         (!unread_.empty() && std::chrono::steady_clock::now() >= next_read_);
}

uint32_t Sampler::read(strata_token* tokens, uint32_t& count, uint32_t timeout_ms) {
  using namespace std::chrono;
  const auto deadline = steady_clock::now() + milliseconds(timeout_ms);
  std::unique_lock lock(mutex_);
  for (const auto until : {std::min(next_read_, deadline), deadline})
    ready_.wait_until(lock, until, [&] { return is_worth_reading(); });
  if (!unread_.empty()) next_read_ = steady_clock::now() + milliseconds(10);
  count = uint32_t(std::min<size_t>(count, unread_.size()));
  std::copy_n(unread_.begin(), count, tokens);
  unread_.erase(unread_.begin(), unread_.begin() + count);
  return unread_.empty() ? ending_ : uint32_t(STRATA_SAMPLING);
}

void Sampler::cancel() {
  if (const std::lock_guard lock(mutex_); ending_ == STRATA_SAMPLING) ending_ = STRATA_CANCELLED;
  ready_.notify_all();
}

}  // namespace strata
