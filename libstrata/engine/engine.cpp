#include "engine/engine.h"

#include <algorithm>

#include "base/failure.h"
#include "engine/verification.h"

using namespace strata;

namespace {

constexpr uint32_t kMostContext = 1 << 24;  // kernels hold positions in floats
// For each second of a prompt, the streams beside it decode for this long. The prompt keeps most of its
// speed, and their pauses are eight of their own steps.
constexpr double kStreamsShare = 0.125;

bool is_sliced(const strata_config& config) { return config.slice_rows && config.slice_rows <= kMostRows; }

uint32_t row_count(const strata_work& work) { return work.tokens ? work.token_count : 1; }
uint32_t output_count(const strata_work& work) { return std::max<uint32_t>(work.logit_rows, !!work.sampler); }
int32_t token_of(const strata_work& work, uint32_t row) {
  return work.tokens ? work.tokens[row] : work.sampler->last();
}

}  // namespace

strata_engine::strata_engine(const strata_config& config, std::vector<Accelerator> accelerators)
    : context_(in_range(config.context, kMostContext, "context")),
      max_rows_(in_range(config.max_rows, is_sliced(config) ? kMostContext : kMostRows, "max_rows")),
      max_outputs_(in_range(config.max_outputs, std::min(max_rows_, kMostRows), "max_outputs")),
      backends_(config, std::move(accelerators)),
      program_(backends_.program),
      placement_(backends_, true),
      picker_(placement_, program_.vocabulary()),
      executor_(backends_, placement_, config, counters_),
      store_(placement_, backends_.accelerators, config.state_limit, max_rows_),
      drafter_(program_, executor_, store_, picker_) {}

strata_engine_info strata_engine::describe() const {
  const Counters& c = counters_;
  strata_engine_info info = {sizeof info,
                             backends_.host.threads,
                             vocabulary(),
                             placement_.declined_ops,
                             0,
                             0,
                             store_.used_bytes(),
                             backends_.cpu_build.c_str(),
                             executor_.offloads().expert_count(),
                             c.resident_experts,
                             c.routes,
                             c.missed_routes,
                             c.cpu_routes,
                             c.bytes_to_device,
                             c.cpu_expert_seconds,
                             c.link_seconds,
                             c.prompt_seconds,
                             c.decode_seconds,
                             c.draft_seconds,
                             executor_.can_pause(),
                             executor_.offloads().pinning(),
                             c.repeated_steps};
  for (Side side = 0; side < kSides; ++side) {
    info.page_bytes += placement_.layouts[side].page;
    info.recurrent_bytes += placement_.fixed_bytes(side);
  }
  return info;
}

std::vector<float> strata_engine::expert_scores() {
  const std::lock_guard lock(turn_);
  return executor_.offloads().scores();
}

strata_sequence* strata_engine::adopt(Sequence sequence) {
  const std::lock_guard lock(sequences_mutex_);
  sequences_.push_front({std::move(sequence), this, {}});
  sequences_.front().entry = sequences_.begin();
  return &sequences_.front();
}

void strata_engine::free(strata_sequence* sequence) {
  std::list<strata_sequence> freed;  // its memory is released after the lock is
  const std::lock_guard lock(sequences_mutex_);
  freed.splice(freed.end(), sequences_, sequence->entry);
}

uint64_t strata_engine::export_to(const strata_sequence& sequence, void* bytes, uint64_t capacity) {
  const uint64_t needed = store_.exported_size(sequence.length(), sequence.first_window_page);
  if (bytes && capacity >= needed) {
    const std::lock_guard lock(turn_);
    store_.export_to(sequence, static_cast<uint8_t*>(bytes));
  }
  return needed;
}

strata_sequence* strata_engine::import_from(std::span<const uint8_t> bytes) {
  const std::lock_guard lock(turn_);
  Sequence sequence = store_.import_from(bytes);
  const std::vector<int32_t> ids = std::exchange(sequence.tokens, {});
  require(std::ranges::all_of(ids, [&](int32_t id) { return is_valid_id(id); }),
          "the exported sequence holds a token outside the vocabulary");
  sequence.append(ids, int32_t(program_.rows().placeholder));
  return adopt(std::move(sequence));
}

bool strata_engine::is_valid_id(int32_t id) const {
  if (id >= 0) return uint32_t(id) < program_.token_limit();
  return program_.rows().placeholder >= 0 && EmbeddedRows::is_valid_id(id);
}

void strata_engine::check_rows(const strata_work& work) const {
  const RowRules& rules = program_.rows();
  const uint32_t count = row_count(work);
  uint32_t value_rows = 0;
  for (uint32_t i = 0; i < count; ++i) {
    const int32_t id = token_of(work, i);
    require(is_valid_id(id), "token id ", id, " is outside the vocabulary of ", program_.token_limit());
    value_rows += rules.placeholder >= 0 ? id < 0 : rules.value_width > 0;
  }
  require(work.value_rows == value_rows && (work.values || !value_rows), "the rows need ", value_rows,
          " rows of values");
  require(!value_rows || !work.flags, "only prompt rows can have values");
  require(!work.sampler || (backends_.gives_logits && rules.per_output == 1),
          "this program gives no logits to sample from");
  require(uint64_t(work.logit_rows) * rules.per_output <= count && (work.logits || !work.logit_rows),
          "logit_rows does not fit");
  require(!rules.in_whole_spans || (!work.snapshot_count && executor_.slice_rows() == max_rows_),
          "this program takes a sequence's rows together, so it has neither snapshots nor slices");
}

void strata_engine::check(std::span<const strata_work> all) const {
  uint64_t rows = 0, outputs = 0;
  for (const strata_work& work : all) {
    require(work.sequence && work.sequence->engine == this,
            "a sequence is NULL, or belongs to another engine");
    require(work.flags <= STRATA_DRAFT || work.flags == (STRATA_DECODE | STRATA_INTERLEAVED),
            "a strata_work has an unknown flag");
    require(!(work.flags & STRATA_INTERLEAVED) || (!work.tokens && !work.logit_rows && !work.snapshot_count),
            "STRATA_INTERLEAVED takes a sampler, and no tokens, logits or snapshots");
    require(work.flags != STRATA_DRAFT || (program_.has_draft_head() && all.size() == 1 && work.tokens &&
                                           !work.sampler && !work.snapshot_count),
            "STRATA_DRAFT needs a draft head, tokens, and a step of its own");
    for (const strata_work* other = all.data(); other < &work; ++other) {
      require(other->sequence != work.sequence && (!work.sampler || other->sampler != work.sampler),
              "a sequence or a sampler appears twice in one step");
    }
    require(work.tokens ? work.token_count > 0 : work.sampler && work.sampler->last() >= 0,
            "there is no token to add");
    require(!work.sampler || work.sampler->vocabulary() == vocabulary(),
            "the sampler has another vocabulary");

    const uint32_t count = row_count(work);
    require((rows += count) <= max_rows_, "a step holds at most ", max_rows_, " rows");
    require((outputs += output_count(work)) <= max_outputs_, "a step gives at most ", max_outputs_,
            " rows of logits");
    check_rows(work);
    if (work.sequence->length() + count > context_) {
      fail(STRATA_CONTEXT_FULL, "the sequence needs ", work.sequence->length() + count,
           " tokens, and the context holds ", context_);
    }
    require(!(work.flags & STRATA_TENTATIVE) || (count <= STRATA_WINDOW_ROWS && !work.snapshot_count),
            "a verification batch has at most ", STRATA_WINDOW_ROWS, " rows, and no snapshots");
    require(!work.snapshot_count || (work.snapshot_rows && work.snapshots), "an array is NULL");
    for (uint32_t i = 0; i < work.snapshot_count; ++i) {
      require(work.snapshot_rows[i] > (i ? work.snapshot_rows[i - 1] : 0) && work.snapshot_rows[i] <= count,
              "snapshot_rows must rise from 1 to token_count");
    }
  }
  require(rows > 0, "a step needs a row");
}

std::vector<Drafts> strata_engine::draft(std::span<const strata_work> all) {
  std::vector<Drafts> drafts(all.size());
  uint32_t spare_rows = max_rows_;
  uint32_t spare_outputs = max_outputs_;
  for (const strata_work& work : all) {
    spare_rows -= row_count(work);
    spare_outputs -= output_count(work);
  }
  const uint32_t share = std::min(spare_rows, spare_outputs) / uint32_t(all.size());
  for (size_t i = 0; i < all.size(); ++i) {
    const strata_work& work = all[i];
    if (work.tokens || work.flags != STRATA_DECODE || work.logit_rows || work.snapshot_count) continue;
    drafts[i].sequence = work.sequence;
    drafts[i].sampler = work.sampler;
    drafts[i].limit =
        std::min({share, context_ - work.sequence->length() - 1, work.sampler->tokens_left() - 1});
  }
  const Stopwatch stopwatch;
  drafter_.propose(drafts);
  counters_.draft_seconds += stopwatch.seconds();
  return drafts;
}

void strata_engine::run(std::span<const strata_work> all, const Poll& between_layers) {
  check(all);
  if (all[0].flags == STRATA_DRAFT) return run_draft_head(all[0]);

  const std::vector<Drafts> drafts = draft(all);
  std::vector<Rows> rows;
  std::vector<Picker::Request> picks;
  for (size_t i = 0; i < all.size(); ++i) {
    const strata_work& work = all[i];
    Rows& added = rows.emplace_back(work.sequence);
    for (uint32_t row = 0; row < row_count(work); ++row) added.tokens.push_back(token_of(work, row));
    for (uint32_t n = 0; n < drafts[i].count; ++n) added.tokens.push_back(drafts[i].guesses[n].token);
    added.values = work.value_rows ? work.values : nullptr;
    added.decode = work.flags & STRATA_DECODE;
    added.tentative = (work.flags & STRATA_TENTATIVE) || drafts[i].count;
    added.outputs = output_count(work) + drafts[i].count;
    added.snapshot_rows = {work.snapshot_rows, work.snapshot_count};
    picks.push_back({work.sampler});
    if (work.tokens) backends_.ngrams.expect({work.tokens + work.token_count, work.upcoming});
  }
  auto fetch_masks = [&] {
    for (const strata_work& work : all) {
      if (work.sampler) work.sampler->fetch_mask();
    }
  };
  const Stopwatch stopwatch;
  const double before = counters_.decode_seconds + counters_.draft_seconds;
  // A step that fails may have lacked memory. Blocks that are freed before the next one then go to the
  // device.
  std::unique_ptr<StateStore, void (*)(StateStore*)> unless_run(
      &store_, [](StateStore* store) { store->expect_spans(0); });
  Step step(rows, program_.rows(), store_, executor_);
  step.execute(kTrunk, {fetch_masks, between_layers});
  (void)unless_run.release();
  const double seconds = stopwatch.seconds() - (counters_.decode_seconds + counters_.draft_seconds - before);
  (std::ranges::all_of(rows, &Rows::decode) ? counters_.decode_seconds : counters_.prompt_seconds) += seconds;
  drafter_.note_cost(drafts, seconds);

  for (size_t i = 0; i < all.size(); ++i) {
    for (uint32_t row = 0; row < all[i].logit_rows; ++row)
      std::copy_n(rows[i].logits[row].all(), vocabulary(), all[i].logits + size_t(row) * vocabulary());
  }
  Verification verification(rows, drafts, std::move(picks), picker_);

  std::list<strata_sequence> snapshots;
  for (Sequence& snapshot : step.snapshots()) snapshots.push_back({std::move(snapshot), this, {}});
  step.commit();
  verification.finish();
  auto snapshot = snapshots.begin();
  for (const strata_work& work : all) {
    for (uint32_t n = 0; n < work.snapshot_count; ++n, ++snapshot) {
      snapshot->entry = snapshot;
      work.snapshots[n] = &*snapshot;
    }
  }
  const std::lock_guard lock(sequences_mutex_);
  sequences_.splice(sequences_.end(), snapshots);
}

void strata_engine::run_draft_head(const strata_work& work) {
  const Detour detour(*work.sequence);
  for (uint32_t row = 0, quiet = work.token_count - work.logit_rows; row < work.token_count; ++row) {
    Rows one(work.sequence);
    one.tokens = {work.tokens[row]};
    drafter_.step_head({&one, 1}, false);
    if (row >= quiet)
      std::copy_n(one.logits[0].all(), vocabulary(), work.logits + size_t(row - quiet) * vocabulary());
  }
}

void strata_engine::run_beside(std::span<const strata_work> work, std::vector<strata_work> streams) {
  const Stopwatch stopwatch;
  double spent = 0;
  auto decode_once = [&] {
    std::vector<strata_work> ready = streams;
    std::erase_if(ready,
                  [](const strata_work& stream) { return stream.sampler->state() != STRATA_SAMPLING; });
    if (ready.empty()) return false;
    const Stopwatch own;
    run(ready);
    spent += own.seconds();
    return true;
  };
  decode_once();
  if (work.empty()) return;
  if (!executor_.can_pause()) return run(work);

  // Once the prompt has begun, no memory can be had from the experts.
  std::vector<Memory> headroom = store_.take_headroom(streams.size());
  run(work, [&] {
    headroom.clear();
    try {
      while (spent < kStreamsShare * (stopwatch.seconds() - spent) && decode_once()) continue;
    } catch (const WaitExpired&) {
      streams.clear();  // a step within a step cannot go layer by layer
    } catch (const Failure& failure) {
      if (failure.status != STRATA_OUT_OF_MEMORY) throw;
      streams.clear();  // they go on after the prompt
    }
  });
}

void strata_engine::step(std::span<const strata_work> all) {
  const std::lock_guard lock(turn_);
  if (std::ranges::any_of(all, [](const strata_work& work) { return work.flags & STRATA_INTERLEAVED; })) {
    check(all);
    std::vector<strata_work> streams, others;
    for (strata_work work : all) {
      std::vector<strata_work>& list = work.flags & STRATA_INTERLEAVED ? streams : others;
      work.flags &= ~STRATA_INTERLEAVED;
      list.push_back(work);
    }
    run_beside(others, std::move(streams));
  } else {
    run(all);
  }
  executor_.offloads().count_late_uses();
}

void strata_engine::decode(std::span<strata_sequence* const> sequences,
                           std::span<strata_sampler* const> samplers) {
  std::vector<strata_work> work(sequences.size());
  for (size_t i = 0; i < work.size(); ++i) {
    require(samplers[i], "a sampler is NULL");
    work[i].size = sizeof(strata_work);
    work[i].flags = STRATA_DECODE;
    work[i].sequence = sequences[i];
    work[i].sampler = samplers[i];
  }
  const std::lock_guard lock(turn_);
  while (std::ranges::all_of(samplers,
                             [](const Sampler* sampler) { return sampler->state() == STRATA_SAMPLING; })) {
    run(work);
    if (yielding_.exchange(false)) break;
  }
  executor_.offloads().count_late_uses();
}
