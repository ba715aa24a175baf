// Picks the tokens of one reply, and queues them for a reader on another thread.
#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <span>
#include <vector>

#include "engine/draft_record.h"
#include "engine/logits.h"
#include "strata.h"

namespace strata {

class Sampler {
 public:
  Sampler(const strata_sampling& options, uint32_t vocabulary);

  uint32_t vocabulary() const { return vocabulary_; }
  int32_t last() const { return last_; }  // -1 before the first token

  uint32_t tokens_left() const { return options_.max_tokens - picked_; }
  DraftRecord& drafts() { return drafts_; }

  // Picks and queues the token that follows `history`, from finite logits. Returns whether the verification
  // batch goes on, which it does if that token is `draft` (-1 after the verification batch's last) and the
  // reply has not ended.
  bool pick(const Logits& logits, std::span<const int32_t> history, int32_t draft, uint32_t batch_drafts);

  // What pick() would choose if these were the model's logits, and its probability by them.
  std::pair<int32_t, float> guess(const Logits& logits, std::span<const int32_t> history);

  // These three may be called from any thread.
  uint32_t state() const;
  uint32_t read(strata_token* tokens, uint32_t& count, uint32_t timeout_ms);
  void cancel();

 private:
  bool is_worth_reading() const;
  struct Candidate {
    float weight;
    int32_t id;
    bool operator<(const Candidate& other) const {
      return weight != other.weight ? weight > other.weight : id < other.id;
    }
  };

  using Scores = std::span<const float>;  // of the tokens in view

  Scores view_all(const Logits& logits);
  Scores view_shortlist(const float* shortlist);
  int32_t token_at(size_t place) const;
  size_t place_of(uint32_t token) const;  // past the end if it is not in view
  Scores adjust(Scores logits, std::span<const int32_t> history, const uint32_t* mask);
  float choose_candidates(Scores scores);
  int32_t draw(uint64_t position);
  int32_t race(uint64_t position) const;
  void keep_best(Scores scores, size_t count);
  void keep_nucleus();
  void report(Scores logits, strata_token& token);

  strata_sampling options_;  // whose arrays are the caller's, and not to be read
  const uint32_t vocabulary_;
  std::vector<std::pair<int32_t, float>> bias_;
  std::vector<int32_t> stop_tokens_;
  std::vector<std::pair<int32_t, uint32_t>> counts_;  // by token; empty without penalties
  uint32_t picked_ = 0;
  DraftRecord drafts_;
  int32_t last_ = -1;
  bool only_lowers_;                 // whether a token outside the shortlist stays below it
  std::vector<uint32_t> stretches_;  // in view, rising; empty if all are
  std::vector<uint32_t> stretch_places_;
  std::vector<float> listed_, scores_;
  std::vector<Candidate> candidates_;

  mutable std::mutex mutex_;
  std::condition_variable ready_;
  std::vector<strata_token> unread_;
  std::chrono::steady_clock::time_point next_read_;
  uint32_t ending_ = STRATA_SAMPLING;
};

}  // namespace strata
