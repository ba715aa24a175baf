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
  if (!committed) rows.sequence->truncate(start);
}

Step::Step(std::span<Rows> all, StateStore& store) {
  store.expect_spans(all.size());
  for (Rows& rows : all) parts_.emplace_back(rows);
  for (Part& part : parts_) {
    if (part.rows.decode) add(part, store);
  }
  decode_rows_ = uint32_t(row_spans_.size()), decode_outputs_ = uint32_t(output_rows_.size());
  for (Part& part : parts_) {
    if (!part.rows.decode) add(part, store);
  }
}

void Step::add(Part& part, StateStore& store) {
  const Rows& rows = part.rows;
  Sequence& sequence = *rows.sequence;
  const uint32_t count = uint32_t(rows.tokens.size());
  store.make_room(sequence, part.start + count);
  sequence.tokens.insert(sequence.tokens.end(), rows.tokens.begin(), rows.tokens.end());
  for (Side side : {kHost, kDevice}) {
    for (const Memory& page : sequence.pages[side]) part.pages[side].push_back(page.get());
  }

  uint32_t begin = 0;
  for (uint32_t end : rows.snapshot_rows) add_span(part, std::exchange(begin, end), end, store);
  if (begin < count) add_span(part, begin, count, store);

  part.first_output = uint32_t(output_rows_.size());
  for (uint32_t back = rows.outputs; back > 0; --back)
    output_rows_.push_back(uint32_t(row_spans_.size()) - back);
}

void Step::add_span(Part& part, uint32_t begin, uint32_t end, StateStore& store) {
  const Sequence& sequence = *part.rows.sequence;
  const std::array<Memory, kSides> after = {store.take_recurrent(kHost), store.take_recurrent(kDevice)};
  for (Side side : {kHost, kDevice}) {
    spans_[side].push_back(
        {.row = uint32_t(row_spans_.size()),
         .rows = end - begin,
         .position = part.start + begin,
         .replay = begin ? 0 : sequence.replay,
         .tentative = part.rows.tentative,
         .reserved = 0,
         .tokens = sequence.tokens.data(),
         .pages = part.pages[side].data(),
         .state_in = begin ? part.states.back()[side].get() : sequence.recurrent[side].get(),
         .state_out = after[side].get()});
  }
  part.states.push_back(after);
  row_spans_.insert(row_spans_.end(), end - begin, uint32_t(spans_[kHost].size() - 1));
}

void Step::execute(Executor& executor, Pass pass, uint32_t vocabulary) {
  auto batch = [&](const std::vector<strata_span>& spans) -> strata_batch {
    return {.size = sizeof(strata_batch),
            .rows = uint32_t(row_spans_.size()),
            .decode_rows = decode_rows_,
            .outputs = uint32_t(output_rows_.size()),
            .decode_outputs = decode_outputs_,
            .span_count = uint32_t(spans.size()),
            .spans = spans.data(),
            .row_spans = row_spans_.data(),
            .output_rows = output_rows_.data(),
            .abort = executor.abort_word()};
  };
  executor.execute(pass, {batch(spans_[kHost]), batch(spans_[kDevice])});
  for (Part& part : parts_) {
    for (uint32_t i = 0; i < part.rows.outputs; ++i) {
      if (!all_finite(
              {part.rows.logits.emplace_back(executor.logits(pass, part.first_output + i)), vocabulary})) {
        fail(STRATA_BACKEND_FAILED,
             "the model computed a logit that is not a finite number; its weights may be damaged");
      }
    }
  }
}

std::vector<Sequence> Step::snapshots() const {
  std::vector<Sequence> snapshots;
  for (const Part& part : parts_) {
    for (size_t i = 0; i < part.rows.snapshot_rows.size(); ++i) {
      Sequence& snapshot = snapshots.emplace_back(*part.rows.sequence);
      snapshot.truncate(part.start + part.rows.snapshot_rows[i]);
      snapshot.replay = 0;
      std::ranges::copy(part.states[i], snapshot.recurrent);
    }
  }
  return snapshots;
}

void Step::commit() {
  for (Part& part : parts_) {
    part.committed = true;
    std::ranges::move(part.states.back(), part.rows.sequence->recurrent);
    part.rows.sequence->replay = part.rows.tentative ? uint32_t(part.rows.tokens.size()) : 0;
  }
}

}  // namespace strata
