#include "engine/sampler.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/failure.h"
#include "strata_backend.h"

namespace strata {
namespace {

// A token this far below the best has under e^-32 of its weight: a whole vocabulary of them has under 1e-8.
constexpr float kNegligible = 32;
constexpr float kLargest = 1e38f;
constexpr uint32_t kStretch = STRATA_STRETCH_LOGITS, kListed = STRATA_SHORTLIST_STRETCHES;

uint64_t mix(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// The sum of exp(logit - top), less the terms that are too small to matter.
double total_weight(std::span<const float> logits, float top, float negligible) {
  double total = 0;
  for (float logit : logits) {
    if (logit > top - negligible) total += std::exp(logit - top);
  }
  return total;
}

}  // namespace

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
  // pick() follows a step's commit, where nothing may fail, so all that it needs is allocated here.
  stretches_.reserve(kListed);
  stretch_places_.resize(vocabulary / kStretch + 1);
  listed_.resize(kListed * kStretch);
  scores_.reserve(vocabulary);
  candidates_.reserve(vocabulary);
  unread_.reserve(STRATA_RUN_AHEAD + STRATA_WINDOW_ROWS);
  if (o.presence_penalty || o.frequency_penalty) counts_.reserve(std::min(o.max_tokens, vocabulary));
}

bool Sampler::pick(const Logits& logits, std::span<const int32_t> history, int32_t draft,
                   uint32_t batch_drafts) {
  const uint32_t* mask = nullptr;
  const int32_t guided = options_.guide ? options_.guide(options_.context, last_, &mask) : 0;
  if (guided < 0) cancel();
  if (guided <= 0) options_.guide = nullptr;

  strata_token token{};
  // The shortlist gives the same token as all the logits if no candidate is as low as its last stretch's
  // peak.
  const float* shortlist =
      only_lowers_ && (options_.temperature == 0 || options_.top_k) ? logits.shortlist : nullptr;
  const float* last = shortlist ? shortlist + kListed + (kListed - 1) * kStretch : nullptr;
  if (!shortlist || options_.top_k >= kListed * kStretch / 2 ||
      choose_candidates(adjust(view_shortlist(shortlist), history, mask)) <=
          *std::max_element(last, last + kStretch)) {
    choose_candidates(adjust(view_all(logits), history, mask));
  }
  token.id = draw(history.size());
  if (options_.logprobs >= 0) report(view_all(logits), token);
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

std::pair<int32_t, float> Sampler::guess(const Logits& logits, std::span<const int32_t> history) {
  const Scores scores =
      adjust(logits.shortlist ? view_shortlist(logits.shortlist) : view_all(logits), history, nullptr);
  choose_candidates(scores);
  const int32_t id = draw(history.size());
  return {id, float(1 / total_weight(scores, scores[place_of(id)], 8))};
}

Sampler::Scores Sampler::view_all(const Logits& logits) {
  stretches_.clear();
  return {logits.all(), vocabulary_};
}

Sampler::Scores Sampler::view_shortlist(const float* shortlist) {
  stretches_.clear();
  for (uint32_t i = 0; i < kListed; ++i) {
    stretches_.push_back(uint32_t(std::clamp(shortlist[i], 0.0f, float((vocabulary_ - 1) / kStretch))));
    stretch_places_[stretches_.back()] = i;
  }
  std::ranges::sort(stretches_);
  for (uint32_t i = 0; i < kListed; ++i) {
    std::copy_n(shortlist + kListed + std::exchange(stretch_places_[stretches_[i]], i) * kStretch, kStretch,
                &listed_[i * kStretch]);
  }
  return Scores(listed_).first((kListed - 1) * kStretch +
                               std::min(kStretch, vocabulary_ - stretches_.back() * kStretch));
}

int32_t Sampler::token_at(size_t place) const {
  return int32_t(stretches_.empty() ? place : stretches_[place / kStretch] * kStretch + place % kStretch);
}

size_t Sampler::place_of(uint32_t token) const {
  if (stretches_.empty() || token >= vocabulary_) return token;
  const uint32_t i = stretch_places_[token / kStretch];
  return stretches_[i] == token / kStretch ? i * kStretch + token % kStretch : SIZE_MAX;
}

Sampler::Scores Sampler::adjust(Scores logits, std::span<const int32_t> history, const uint32_t* mask) {
  const float repetition = options_.repetition_penalty;
  if (repetition == 1 && !options_.presence_penalty && !options_.frequency_penalty && bias_.empty() && !mask)
    return logits;
  scores_.assign(logits.begin(), logits.end());
  auto change = [&](uint32_t token, auto changed) {
    if (const size_t i = place_of(token); i < scores_.size()) scores_[i] = changed(i);
  };
  for (size_t n = 0; repetition != 1 && n < history.size(); ++n) {
    change(history[n],
           [&](size_t i) { return logits[i] > 0 ? logits[i] / repetition : logits[i] * repetition; });
  }
  for (const auto& used : counts_) {
    change(used.first, [&](size_t i) {
      return scores_[i] - (options_.presence_penalty + options_.frequency_penalty * float(used.second));
    });
  }
  for (const auto& bias : bias_) change(bias.first, [&](size_t i) { return scores_[i] + bias.second; });
  // Only the mask rules a token out, so a grammar can always go on, whatever the biases.
  for (float& score : scores_) score = score > -kLargest ? std::min(score, kLargest) : -kLargest;
  for (size_t i = 0; mask && i < scores_.size(); ++i) {
    const uint32_t id = token_at(i);
    scores_[i] = mask[id / 32] >> id % 32 & 1 ? scores_[i] : -INFINITY;
  }
  return scores_;
}

// Leaves the `count` best scores in `candidates_`, best first.
void Sampler::keep_best(Scores scores, size_t count) {
  candidates_.clear();
  count = std::min(count, scores.size());
  for (size_t i = 0; i < count; ++i) candidates_.push_back({scores[i], token_at(i)});
  std::make_heap(candidates_.begin(), candidates_.end());
  for (auto next = scores.begin() + count; count > 0; ++next) {
    next = std::find_if(next, scores.end(),
                        [worst = candidates_[0].weight](float score) { return score > worst; });
    if (next == scores.end()) break;
    std::pop_heap(candidates_.begin(), candidates_.end());
    candidates_.back() = {*next, token_at(next - scores.begin())};
    std::push_heap(candidates_.begin(), candidates_.end());
  }
  std::sort_heap(candidates_.begin(), candidates_.end());
}

// Keeps the fewest best candidates whose weight reaches top_p, sorting no more of them than that takes.
void Sampler::keep_nucleus() {
  double wanted = 0;
  for (const Candidate& candidate : candidates_) wanted += candidate.weight;
  wanted *= options_.top_p;
  for (size_t kept = 0, sorted = 0; kept < candidates_.size();) {
    if (kept == sorted) {
      sorted = std::min(candidates_.size(), 64 + 4 * sorted);
      std::partial_sort(candidates_.begin() + kept, candidates_.begin() + sorted, candidates_.end());
    }
    if ((wanted -= candidates_[kept++].weight) <= 0) candidates_.resize(kept);
  }
}

// Leaves the best first. Returns the score that a token had to reach.
float Sampler::choose_candidates(Scores scores) {
  keep_best(scores, options_.temperature > 0 ? std::max(options_.top_k, 1u) : 1);
  const Candidate best = candidates_[0];
  if (options_.temperature == 0 || options_.top_k || best.weight == -INFINITY)
    return candidates_.back().weight;
  const float lowest = best.weight - kNegligible * options_.temperature;
  for (size_t i = 0; i < scores.size(); ++i) {
    if (scores[i] >= lowest && token_at(i) != best.id) candidates_.push_back({scores[i], token_at(i)});
  }
  return lowest;
}

int32_t Sampler::draw(uint64_t position) {
  const float temperature = options_.temperature;
  const Candidate best = candidates_[0];
  if (temperature == 0 || best.weight == -INFINITY) return best.id;
  for (Candidate& candidate : candidates_)
    candidate.weight = std::exp((candidate.weight - best.weight) / temperature);
  if (options_.top_p < 1) keep_nucleus();
  if (options_.min_p > 0)
    std::erase_if(candidates_, [&](const Candidate& c) { return c.weight < options_.min_p; });

  return race(position);
}

// Each candidate draws an exponential time at the rate of its weight, and the first wins. The draws are keyed
// by position and token, so drafts and retries cannot shift them, and a draft head that draws the same times
// picks the same token whenever its weights are close.
int32_t Sampler::race(uint64_t position) const {
  const uint64_t key = mix(mix(options_.seed) + position);
  int32_t winner = candidates_[0].id;
  double first = INFINITY;
  for (const auto& [weight, id] : candidates_) {
    const double uniform = double(mix(key + (id + 1ull) * 0x9e3779b97f4a7c15) >> 11) * 0x1p-53;
    if (!(uniform < first * weight)) continue;  // -log(1 - u) is at least u, so most need no logarithm
    if (const double time = -std::log1p(-uniform) / weight; time < first) {
      first = time;
      winner = id;
    }
  }
  return winner;
}

void Sampler::report(Scores logits, strata_token& token) {
  keep_best(logits, std::max(options_.logprobs, 1));
  const float top = candidates_[0].weight;
  const float shift = float(std::log(total_weight(logits, top, kNegligible)));
  token.logprob = logits[token.id] - top - shift;
  for (size_t i = 0; i < size_t(options_.logprobs); ++i) {
    const Candidate entry = i < candidates_.size() ? candidates_[i] : Candidate{-INFINITY, -1};
    token.top_ids[i] = entry.id;
    token.top_logprobs[i] = entry.weight - top - shift;
  }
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
