#include "engine/step.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "engine/failure.h"

namespace strata {
namespace {

bool all_finite(std::span<const float> values) {
  uint32_t carries = 0;  // an exponent of all ones carries into the sign bit; written so as to vectorise
  for (float value : values) carries |= (std::bit_cast<uint32_t>(value) & 0x7f800000) + 0x00800000;
  return carries >> 31 == 0;
}

}  // namespace

Step::Part::~Part() {
  if (!committed) work.sequence->truncate(start);
}

Step::Step(std::span<const strata_work> all, StateStore& store) {
  store.expect_spans(all.size());
  for (const strata_work& work : all) {
    if (work.flags & STRATA_DECODE) add(work, store);
  }
  decode_rows_ = uint32_t(row_spans_.size()), decode_outputs_ = uint32_t(output_rows_.size());
  for (const strata_work& work : all) {
    if (!(work.flags & STRATA_DECODE)) add(work, store);
  }
}

void Step::add(const strata_work& work, StateStore& store) {
  Part& part = parts_.emplace_back(work);
  Sequence& sequence = *work.sequence;
  const uint32_t rows = row_count(work);
  store.make_room(sequence, part.start + rows);
  for (uint32_t row = 0; row < rows; ++row) sequence.tokens.push_back(token_of(work, row));
  for (Side side : {kHost, kDevice}) {
    for (const Memory& page : sequence.pages[side]) part.pages[side].push_back(page.get());
  }

  uint32_t begin = 0;
  for (uint32_t end : std::span(work.snapshot_rows, work.snapshot_count))
    add_span(part, std::exchange(begin, end), end, store);
  if (begin < rows) add_span(part, begin, rows, store);

  part.first_output = uint32_t(output_rows_.size());
  for (uint32_t back = output_count(work); back > 0; --back)
    output_rows_.push_back(uint32_t(row_spans_.size()) - back);
}

void Step::add_span(Part& part, uint32_t begin, uint32_t end, StateStore& store) {
  const Sequence& sequence = *part.work.sequence;
  const std::array<Memory, kSides> after = {store.take_recurrent(kHost), store.take_recurrent(kDevice)};
  for (Side side : {kHost, kDevice}) {
    spans_[side].push_back(
        {.row = uint32_t(row_spans_.size()),
         .rows = end - begin,
         .position = part.start + begin,
         .replay = begin ? 0 : sequence.replay,
         .tentative = (part.work.flags & STRATA_TENTATIVE) != 0,
         .reserved = 0,
         .tokens = sequence.tokens.data(),
         .pages = part.pages[side].data(),
         .state_in = begin ? part.states.back()[side].get() : sequence.recurrent[side].get(),
         .state_out = after[side].get()});
  }
  part.states.push_back(after);
  row_spans_.insert(row_spans_.end(), end - begin, uint32_t(spans_[kHost].size() - 1));
}

std::array<strata_batch, kSides> Step::batches(const uint32_t* abort) const {
  auto batch = [&](const std::vector<strata_span>& spans) -> strata_batch {
    return {sizeof(strata_batch), uint32_t(row_spans_.size()),
            decode_rows_,         uint32_t(output_rows_.size()),
            decode_outputs_,      uint32_t(spans.size()),
            spans.data(),         row_spans_.data(),
            output_rows_.data(),  abort};
  };
  return {batch(spans_[kHost]), batch(spans_[kDevice])};
}

void Step::read_logits(const Executor& executor, uint32_t vocabulary) {
  for (Part& part : parts_) {
    const strata_work& work = part.work;
    for (uint32_t i = 0; i < output_count(work); ++i) {
      const float* logits = executor.logits(part.first_output + i);
      if (!all_finite({logits, vocabulary})) {
        fail(STRATA_BACKEND_FAILED,
             "the model computed a logit that is not a finite number; its weights may be damaged");
      }
      if (work.logit_rows) std::copy_n(logits, vocabulary, work.logits + size_t(i) * vocabulary);
      if (work.sampler && i + 1 == output_count(work))
        part.picked = work.sampler->pick(logits, work.sequence->tokens, work.mask);
    }
  }
}

std::list<strata_sequence> Step::commit(strata_engine* engine) {
  std::list<strata_sequence> snapshots;
  for (const Part& part : parts_) {
    for (uint32_t i = 0; i < part.work.snapshot_count; ++i) {
      Sequence snapshot = *part.work.sequence;
      snapshot.truncate(part.start + part.work.snapshot_rows[i]);
      snapshot.replay = 0;
      std::ranges::copy(part.states[i], snapshot.recurrent);
      snapshots.push_back({std::move(snapshot), engine, {}});
    }
  }
  auto snapshot = snapshots.begin();
  for (Part& part : parts_) {
    const strata_work& work = part.work;
    part.committed = true;
    std::ranges::move(part.states.back(), work.sequence->recurrent);
    work.sequence->replay = work.flags & STRATA_TENTATIVE ? row_count(work) : 0;
    for (uint32_t i = 0; i < work.snapshot_count; ++i, ++snapshot)
      snapshot->entry = snapshot, work.snapshots[i] = &*snapshot;
    if (work.sampler) work.sampler->accept(part.picked);
  }
  return snapshots;
}

}  // namespace strata
