// One reply's options for sampling, and the queue that hands its tokens to a reader on another thread.
#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <span>
#include <vector>

#include "engine/adjustments.h"
#include "engine/draft_record.h"

namespace strata {

class Sampler {
 public:
  Sampler(const strata_sampling& options, uint32_t vocabulary);

  uint32_t vocabulary() const { return vocabulary_; }
  int32_t last() const { return last_; }  // -1 before the first token

  uint32_t tokens_left() const { return options_.max_tokens - picked_; }
  DraftRecord& drafts() { return drafts_; }

  bool only_lowers() const { return only_lowers_; }  // whether no score is above its logit

  // Asks the caller for the next token's mask, unless that has been done.
  void fetch_mask();

  // The pick of the token that follows `history`, but for its logits. It points into `adjustments`.
  strata_pick describe(std::span<const int32_t> history, Adjustments& adjustments) const;

  // Queues a token. Returns whether the verification batch goes on, which it does if the token is `draft` (-1
  // after the last) and the reply has not ended.
  bool accept(strata_token token, int32_t draft, uint32_t batch_drafts);

  // These three may be called from any thread.
  uint32_t state() const;
  uint32_t read(strata_token* tokens, uint32_t& count, uint32_t timeout_ms);
  void cancel();

 private:
  bool is_worth_reading() const;
  strata_sampling options_;  // whose arrays are the caller's, and not to be read
  const uint32_t vocabulary_;
  std::vector<std::pair<int32_t, float>> bias_;
  std::vector<int32_t> stop_tokens_;
  std::vector<std::pair<int32_t, uint32_t>> counts_;  // by token; empty without penalties
  uint32_t picked_ = 0;
  DraftRecord drafts_;
  int32_t last_ = -1;
  bool only_lowers_;
  bool mask_is_current_ = false;
  std::vector<uint32_t> mask_;  // empty if all tokens are allowed

  mutable std::mutex mutex_;
  std::condition_variable ready_;
  std::vector<strata_token> unread_;
  std::chrono::steady_clock::time_point next_read_;
  uint32_t ending_ = STRATA_SAMPLING;
};

}  // namespace strata
