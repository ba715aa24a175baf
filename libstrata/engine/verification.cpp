#include "engine/verification.h"

#include "base/failure.h"

namespace strata {

Verification::Verification(std::span<const Rows> rows, std::span<const Drafts> drafts,
                           std::vector<Picker::Request> requests, Picker& picker)
    : rows_(rows), drafts_(drafts), requests_(std::move(requests)), picker_(picker) {
  pick(0);
}

// The tokens that precede the one that is picked in this round.
uint32_t Verification::length_before(size_t i, uint32_t round) const {
  return rows_[i].sequence->length() - drafts_[i].count + round;
}

void Verification::pick(uint32_t round) {
  for (size_t i = 0; i < requests_.size(); ++i) {
    if (!requests_[i].sampler) continue;
    requests_[i].logits = &rows_[i].logits[rows_[i].outputs - drafts_[i].count - 1 + round];
    requests_[i].history = std::span(rows_[i].sequence->tokens).first(length_before(i, round));
  }
  picker_.pick(requests_);
}

// Returns whether any sequence goes on to another round.
bool Verification::accept(uint32_t round) {
  bool goes_on = false;
  for (size_t i = 0; i < requests_.size(); ++i) {
    Sampler* const sampler = requests_[i].sampler;
    if (!sampler) continue;
    const Drafts& drafts = drafts_[i];
    if (round < drafts.guesses.size()) {
      const bool right = requests_[i].token.id == drafts.guesses[round].token;
      drafts.guesses[round].kind->note(right);
      if (drafts.from_head) sampler->drafts().head.note(right);
    }
    const int32_t draft = round < drafts.count ? drafts.guesses[round].token : -1;
    if (sampler->accept(requests_[i].token, draft, drafts.count)) {
      goes_on = true;
    } else {
      rows_[i].sequence->keep(length_before(i, round));
      requests_[i].sampler = nullptr;
    }
  }
  return goes_on;
}

void Verification::finish() {
  for (uint32_t round = 0; accept(round); ++round) {
    try {
      pick(round + 1);
    } catch (const Failure&) {
      // The step stands, with the tokens so far. If the device is still at fault, the next step says so.
      for (size_t i = 0; i < requests_.size(); ++i) {
        if (requests_[i].sampler) rows_[i].sequence->keep(length_before(i, round));
      }
      return;
    }
  }
}

}  // namespace strata
