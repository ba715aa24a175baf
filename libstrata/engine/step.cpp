#include "engine/step.h"

#include <algorithm>
#include <utility>

namespace strata {

Step::Part::~Part() {
  if (!committed) rows.sequence->truncate(start);
}

Step::Step(std::span<Rows> all, const RowRules& rules, StateStore& store, Executor& executor)
    : rules_(rules), executor_(executor), window_(store.window()) {
  store.expect_spans(all.size());
  uint32_t total = 0;
  for (Rows& rows : all) {
    parts_.emplace_back(rows);
    total += uint32_t(rows.tokens.size());
  }
  const uint32_t slices = (total + executor.slice_rows() - 1) / executor.slice_rows();
  slice_rows_ = (total + slices - 1) / slices;
  for (bool decode : {true, false}) {
    for (Part& part : parts_) {
      if (part.rows.decode == decode) add(part, store);
    }
  }
}

void Step::add(Part& part, StateStore& store) {
  const Rows& rows = part.rows;
  Sequence& sequence = *rows.sequence;
  const uint32_t count = uint32_t(rows.tokens.size());
  store.make_room(sequence, part.start + count);
  sequence.append(rows.tokens, int32_t(rules_.placeholder));
  for (Side side = 0; side < kSides; ++side) {
    for (const Memory& page : sequence.pages[side]) part.pages[side].push_back(page.get());
    if (!sequence.window_pages[side].empty()) part.pages[side].resize(pages_for(sequence.length()));
    for (const Memory& page : sequence.window_pages[side]) part.pages[side].push_back(page.get());
  }

  auto snapshot = rows.snapshot_rows.begin();
  for (uint32_t begin = 0; begin < count;) {
    if (const size_t used = slices_.back().row_spans.size();
        used && used + (rows.tentative ? count : 1) > slice_rows_)
      slices_.emplace_back();
    const uint32_t room = rows.tentative ? count : slice_rows_ - uint32_t(slices_.back().row_spans.size());
    const uint32_t end = std::min(begin + room, snapshot < rows.snapshot_rows.end() ? *snapshot : count);
    add_span(part, std::exchange(begin, end), end, store);
    if (snapshot < rows.snapshot_rows.end() && end == *snapshot) {
      part.snapshot_states.push_back(part.states.size() - 1);
      ++snapshot;
    }
  }
}

void Step::add_span(Part& part, uint32_t begin, uint32_t end, StateStore& store) {
  const Sequence& sequence = *part.rows.sequence;
  Arrays& arrays = slices_.back();
  const uint32_t row = uint32_t(arrays.row_spans.size());
  // From slice to slice two blocks take turns, so that a step of many slices needs no more than that.
  const size_t before_last = part.states.size() - 2;
  const bool reuses =
      row == 0 && part.states.size() >= 2 && !std::ranges::count(part.snapshot_states, before_last);
  std::array<Memory, kSides> after;
  for (Side side = 0; side < kSides; ++side) {
    after[side] = reuses ? part.states[before_last][side] : store.take_recurrent(side);
    arrays.spans[side].push_back(
        {.row = row,
         .rows = end - begin,
         .position = part.start + begin,
         .replay = begin ? 0 : sequence.replay,
         .tentative = part.rows.tentative,
         .window_pages = uint32_t(sequence.window_pages[side].size()),
         .tokens = sequence.tokens.data(),
         .pages = part.pages[side].empty() ? nullptr : part.pages[side].data(),
         .state_in = begin ? part.states.back()[side].get() : sequence.recurrent[side].get(),
         .state_out = after[side].get()});
  }
  part.states.push_back(after);
  arrays.row_spans.insert(arrays.row_spans.end(), end - begin, uint32_t(arrays.spans[kHost].size() - 1));
  // An output is the last of the rows that it joins.
  const uint32_t stride = rules_.per_output;
  const uint32_t first_output = uint32_t(part.rows.tokens.size()) - part.rows.outputs * stride + stride - 1;
  for (uint32_t i = std::max(begin, first_output); i < end; i += stride)
    arrays.output_rows.push_back(row + i - begin);
  if (part.rows.values) add_values(part, begin, end);
  if (rules_.have_places) add_places(part, begin, end);
  if (part.rows.decode) {
    arrays.decode_rows = uint32_t(arrays.row_spans.size());
    arrays.decode_outputs = uint32_t(arrays.output_rows.size());
  }
}

void Step::add_values(Part& part, uint32_t begin, uint32_t end) {
  Arrays& arrays = slices_.back();
  arrays.row_values.resize(arrays.row_spans.size() - (end - begin));
  for (uint32_t i = begin; i < end; ++i) {
    const bool has_values = rules_.placeholder < 0 || part.rows.tokens[i] < 0;
    arrays.row_values.push_back(has_values ? part.rows.values + part.values_taken * rules_.value_width
                                           : nullptr);
    part.values_taken += has_values;
  }
}

void Step::add_places(const Part& part, uint32_t begin, uint32_t end) {
  const int32_t first = int32_t(part.start + begin) - STRATA_PAGE_TOKENS;
  for (int32_t position = first; position < int32_t(part.start + end); ++position)
    slices_.back().places.push_back(part.rows.sequence->embedded.place_of(position));
}

void Step::execute(Pass pass, const StepHooks& hooks) {
  if (pass == kDraftHead) window_ = 0;  // its rows are taken back, so the window must stay
  std::vector<Slice> slices;
  for (Arrays& arrays : slices_) {
    if (!arrays.row_values.empty()) arrays.row_values.resize(arrays.row_spans.size());
    Slice& slice = slices.emplace_back();
    for (Side side = 0; side < kSides; ++side) {
      slice[side] = {.size = sizeof(strata_batch),
                     .rows = uint32_t(arrays.row_spans.size()),
                     .decode_rows = arrays.decode_rows,
                     .outputs = uint32_t(arrays.output_rows.size()),
                     .decode_outputs = arrays.decode_outputs,
                     .span_count = uint32_t(arrays.spans[side].size()),
                     .spans = arrays.spans[side].data(),
                     .row_spans = arrays.row_spans.data(),
                     .output_rows = arrays.output_rows.data(),
                     .abort = nullptr,
                     .engine = nullptr,
                     .run_on_cpu = nullptr,
                     .serve_mailbox = nullptr,
                     .row_values = arrays.row_values.empty() ? nullptr : arrays.row_values.data(),
                     .places = arrays.places.empty() ? nullptr : arrays.places.data(),
                     .guesses = guesses_ && slices_.size() == 1};
    }
  }
  const std::vector<Logits> logits = executor_.execute(pass, slices, hooks);
  auto next = logits.begin();
  for (bool decode : {true, false}) {
    for (Part& part : parts_) {
      if (part.rows.decode == decode) {
        part.rows.logits.assign(next, next + part.rows.outputs);
        next += part.rows.outputs;
      }
    }
  }
}

void Step::guess() {
  guesses_ = true;
  execute(kDraftHead);
}

std::vector<Sequence> Step::snapshots() const {
  std::vector<Sequence> snapshots;
  for (const Part& part : parts_) {
    for (size_t i = 0; i < part.rows.snapshot_rows.size(); ++i) {
      Sequence& snapshot = snapshots.emplace_back(*part.rows.sequence);
      snapshot.truncate(part.start + part.rows.snapshot_rows[i]);
      snapshot.slide(window_);
      snapshot.replay = 0;
      std::ranges::copy(part.states[part.snapshot_states[i]], snapshot.recurrent);
    }
  }
  return snapshots;
}

void Step::commit() {
  for (Part& part : parts_) {
    part.committed = true;
    part.rows.sequence->slide(window_);
    std::ranges::move(part.states.back(), part.rows.sequence->recurrent);
    part.rows.sequence->replay = part.rows.tentative ? uint32_t(part.rows.tokens.size()) : 0;
  }
}

}  // namespace strata
