// A draft saves a plain step if it and those before it are right, and costs a row either way. So one is
// checked when that chance exceeds the measured cost of a row, and asked for when it is likely to.
#include "engine/drafter.h"

#include <algorithm>
#include <utility>

#include "base/failure.h"

namespace strata {
namespace {

constexpr uint32_t kMostDrafts = STRATA_WINDOW_ROWS - 1;
constexpr uint32_t kPlainEvery = 48;  // steps; one without drafts keeps the measure of cost current
constexpr uint32_t kProbeEvery = 32;  // steps; a drafter that does not pay gets another try
constexpr uint32_t kLongestMatch = 16;
constexpr float kSureLookup = 0.7f;  // likelier than the head, and free

Acceptance& kind_of_match(DraftRecord& record, uint32_t length) {
  return record.by_match[length <= 3 ? length - 1 : length <= 5 ? 3 : length <= 9 ? 4 : 5];
}

// Where the longest, and then latest, earlier copy of the last tokens ends; and its length.
std::pair<size_t, uint32_t> longest_match(std::span<const int32_t> tokens) {
  std::pair<size_t, uint32_t> best{0, 0};
  for (size_t end = tokens.size() - 1; end > 0 && best.second < kLongestMatch; --end) {
    uint32_t length = 0;
    while (length < std::min<size_t>(end, kLongestMatch) &&
           tokens[end - 1 - length] == tokens[tokens.size() - 1 - length])
      ++length;
    if (length > best.second) best = {end, length};
  }
  return best;
}

}  // namespace

Detour::Detour(Sequence& sequence)
    : sequence_(sequence), length_(sequence.length()), replay_(sequence.replay) {
  std::ranges::copy(sequence.recurrent, recurrent_);
}

Detour::~Detour() {
  sequence_.truncate(length_);
  sequence_.replay = replay_;
  std::ranges::move(recurrent_, sequence_.recurrent);
}

void Drafter::propose(std::span<Drafts> all) {
  if (all.size() != batch_) {
    batch_ = all.size();
    plain_seconds_ = 0;
  }
  const bool measuring = plain_seconds_ == 0 || steps_since_plain_ >= kPlainEvery;
  std::vector<Drafts*> for_head;
  for (Drafts& drafts : all) {
    if (!drafts.sampler) continue;
    const DraftRecord& record = drafts.sampler->drafts();
    drafts.limit = std::min(drafts.limit, record.fixed_count ? record.fixed_count
                                          : measuring        ? 0
                                                             : kMostDrafts);
    if (drafts.limit == 0) continue;
    const bool has_head = (record.sources & STRATA_FROM_HEAD) && program_.has_draft_head();
    {
      const Detour detour(*drafts.sequence);
      drafts.sequence->tokens.push_back(drafts.sampler->last());
      if (record.sources & STRATA_FROM_CALLER) ask_caller(drafts);
      if ((record.sources & STRATA_FROM_LOOKUP) && drafts.guesses.empty()) look_up(drafts);
    }
    const bool sure = drafts.count && drafts.guesses[0].kind->rate() >= kSureLookup;
    Drafts afresh{drafts.sequence, drafts.sampler, drafts.limit, {}, true};
    if (has_head && !sure && worth_asking(afresh, record.head, head_seconds_)) {
      for_head.push_back(&(drafts = afresh));
    }
  }
  ask_head(for_head);
}

// Returns whether the step will check the token, and has room for another.
bool Drafter::offer(Drafts& drafts, int32_t token, Acceptance& kind) const {
  drafts.guesses.push_back({token, &kind});
  if (!drafts.sampler->drafts().fixed_count && drafts.chance * kind.rate() <= row_cost_) return false;
  drafts.chance *= kind.rate();
  return ++drafts.count < drafts.limit;
}

// Whether to spend `seconds` on one more draft.
bool Drafter::worth_asking(Drafts& drafts, const Acceptance& kind, double seconds) const {
  DraftRecord& record = drafts.sampler->drafts();
  const bool pays = record.fixed_count || drafts.chance * kind.rate() > row_cost_ + seconds / plain_seconds_;
  if (!pays && (drafts.count || ++record.idle_steps < kProbeEvery)) return false;
  record.idle_steps = 0;
  return true;
}

void Drafter::look_up(Drafts& drafts) const {
  std::vector<int32_t>& tokens = drafts.sequence->tokens;
  auto [next, length] = longest_match(tokens);
  for (bool more = length > 0; more; ++length) {
    tokens.push_back(tokens[next++]);  // a match may run on into its own drafts, as in a repeating pattern
    more = offer(drafts, tokens.back(), kind_of_match(drafts.sampler->drafts(), length));
  }
}

void Drafter::ask_caller(Drafts& drafts) const {
  DraftRecord& record = drafts.sampler->drafts();
  uint32_t limit = 0;
  for (Drafts trial = drafts;
       limit < drafts.limit && worth_asking(trial, record.caller, record.caller_seconds);) {
    trial.chance *= record.caller.rate();
    trial.count = ++limit;
  }
  if (limit == 0) return;
  int32_t tokens[kMostDrafts];
  const Stopwatch stopwatch;
  const int32_t count = record.propose(record.context, drafts.sequence->tokens.data(),
                                       drafts.sequence->length(), tokens, limit);
  // The first call is no guide to the others: a draft model reads the whole prompt in it.
  if (std::exchange(record.caller_asked, true)) blend(record.caller_seconds, stopwatch.seconds() / limit);
  if (count < 0 || uint32_t(count) > limit ||
      std::any_of(tokens, tokens + count, [&](uint32_t id) { return id >= program_.token_limit(); })) {
    record.sources &= ~STRATA_FROM_CALLER;
    return;
  }
  for (int i = 0; i < count && offer(drafts, tokens[i], record.caller); ++i) {
  }
}

void Drafter::step_head(std::span<Rows> rows, bool guesses) {
  Step step(rows, program_.rows(), store_, executor_);
  guesses ? step.guess() : step.execute(kDraftHead);
  step.commit();
}

void Drafter::ask_head(std::vector<Drafts*> asking) {
  std::list<Detour> detours;
  for (Drafts* drafts : asking) detours.emplace_back(*drafts->sequence);
  while (!asking.empty()) {
    const Stopwatch stopwatch;
    std::vector<Rows> rows;
    for (Drafts* drafts : asking) {
      rows.emplace_back(drafts->sequence).tokens = {drafts->count ? drafts->guesses.back().token
                                                                  : drafts->sampler->last()};
    }
    try {
      step_head(rows, true);
    } catch (const Failure& failure) {
      if (failure.status != STRATA_OUT_OF_MEMORY) throw;
      return;  // the step itself may still fit
    }
    std::vector<Drafts*> going_on;
    for (size_t i = 0; i < asking.size(); ++i) {
      Drafts& drafts = *asking[i];
      DraftRecord& record = drafts.sampler->drafts();
      const auto [token, confidence] =
          picker_.guess(*drafts.sampler, rows[i].logits[0], drafts.sequence->tokens);
      Acceptance& kind = record.by_confidence[std::min(4, int(confidence * 5))];
      if (offer(drafts, token, kind) && worth_asking(drafts, record.head, head_seconds_))
        going_on.push_back(&drafts);
    }
    blend(head_seconds_, stopwatch.seconds() / double(asking.size()));
    asking = std::move(going_on);
  }
}

void Drafter::note_cost(std::span<const Drafts> all, double seconds) {
  uint32_t extra = 0;
  for (const Drafts& drafts : all) {
    if (!drafts.sampler) return;  // prompt rows say nothing about decode rows
    extra += drafts.count;
  }
  const double count = double(all.size());
  if (extra == 0) {
    blend(plain_seconds_, seconds / count);
    steps_since_plain_ = 0;
    row_cost_ -= 0.002f * (row_cost_ > 0.3f);  // so that one slow spell does not end drafting for good
  } else if (plain_seconds_ > 0) {
    blend(row_cost_, std::clamp((seconds / plain_seconds_ - count) / extra, 0.02, 1.0));
    ++steps_since_plain_;
  }
}

}  // namespace strata
