#include "engine/executor.h"

#include <algorithm>
#include <bit>
#include <future>
#include <numeric>

#include "base/failure.h"
#include "engine/services.h"
#include "program/ops.h"

namespace strata {
namespace {

constexpr uint32_t kLastingRows = 64, kRowsWorthKeeping = 256;

void require_finite(std::span<const float> values) {
  uint32_t carries = 0;  // an exponent of all ones carries into the sign bit; written so as to vectorise
  for (float value : values) carries |= (std::bit_cast<uint32_t>(value) & 0x7f800000) + 0x00800000;
  if (carries >> 31)
    fail(STRATA_BACKEND_FAILED,
         "the model computed a logit that is not a finite number; its weights may be damaged");
}

}  // namespace

Executor::Executor(Placement& placement, std::span<const Accelerator> accelerators, const strata_host& host,
                   const strata_config& config, Counters& counters)
    : placement_(placement),
      slice_rows_(config.slice_rows
                      ? std::min(std::max<uint32_t>(config.slice_rows, STRATA_WINDOW_ROWS), config.max_rows)
                      : config.max_rows),
      host_(placement, slice_rows_, config.max_outputs) {
  for (Side side = 0; side < kSides; ++side) {
    abort_words_[side] = placement.sides[placement.sides[side] ? side : kHost]->allocate(
        sizeof(uint32_t), STRATA_MAPPED_MEMORY);
  }
  set_abort(0);
  start_offloads(accelerators, host, config, counters);
  const bool on_host = !placement.sides[1] && !placement.sides[2];
  lasting_.emplace(placement, host_,
                   on_host ? slice_rows_ : std::min(slice_rows_, std::max(kLastingRows, config.max_outputs)),
                   false);
  for (const auto& offload : offloads_) {
    if (offload) offload->fill();
  }
}

void Executor::start_offloads(std::span<const Accelerator> accelerators, const strata_host& host,
                              const strata_config& config, Counters& counters) {
  std::array<std::vector<strata_op*>, kSides> routed;
  std::array<uint64_t, kSides> bytes{}, counts{};
  for (size_t i = 0; i < placement_.ops.size(); ++i) {
    strata_op& op = placement_.ops[i];
    if (const Side side = placement_.side_of(i); side != kHost && is_routed(op)) {
      routed[side].push_back(&op);
      counts[side] += op.weights[0].count;
      expert_count_ += op.weights[0].count;
      for (int m = 0; m < kMatrices; ++m) bytes[side] += op.weights[m].count * matrix_bytes(op.weights[m]);
    }
  }
  const uint64_t row_bytes = sizeof(float) * std::accumulate(placement_.buffer_widths.begin(),
                                                             placement_.buffer_widths.end(), uint64_t(0));
  const bool remembers = config.expert_scores && config.expert_score_count == expert_count_;
  for (Side side = 1; side < kSides; ++side) {
    if (routed[side].empty()) continue;
    const StateLayout& state = placement_.layouts[side];
    const double share = double(bytes[side]) / double(bytes[1] + bytes[2]);
    const Offload::Options options{
        *placement_.sides[kHost],
        host,
        counters,
        slice_rows_,
        (config.flags & STRATA_REPEATABLE) != 0,
        config.expert_ram ? uint64_t(double(config.expert_ram) * share) : UINT64_MAX,
        accelerators[side - 1].expert_limit ? accelerators[side - 1].expert_limit : UINT64_MAX,
        state.recurrent + 8 * state.page,
        state.page * (config.context / STRATA_PAGE_TOKENS) + 8 * state.recurrent +
            row_bytes * slice_rows_ / 3,
        remembers ? std::span(config.expert_scores + counts[side - 1], counts[side])
                  : std::span<const float>()};
    offloads_[side] = std::make_unique<Offload>(*accelerators[side - 1].device, routed[side], options);
  }
}

std::vector<float> Executor::expert_scores() const {
  std::vector<float> scores;
  for (const auto& offload : offloads_) {
    if (offload) std::ranges::copy(offload->scores(), std::back_inserter(scores));
  }
  return scores;
}

void Executor::set_abort(uint32_t value) {
  for (Side side = kSides; side-- > 0;) std::atomic_ref(abort_word(side)).store(value);
}

// Takes all the memory that the step needs, since none can be had from the experts once it has begun.
Binding& Executor::binding_for(Pass pass, std::span<const Slice> slices) {
  auto any_offload = [&](auto holds) {
    return std::ranges::any_of(offloads_, [&](const auto& offload) { return offload && holds(*offload); });
  };
  auto reserve = [&](Binding& binding) {
    for (const Binding::Run& run : binding.runs) {
      for (size_t i = 0; run.pass == pass && i < slices.size(); ++i)
        run.device->reserve(run.handle.get(), slices[i][run.side]);
    }
  };
  auto streams = [&](Offload& offload) {
    return std::ranges::any_of(slices, [&](const Slice& s) { return offload.wants_streaming(s[kHost]); });
  };
  auto give_back = [&] {
    borrowed_.reset();
    any_offload([](Offload& offload) {
      offload.release_stages();
      return false;
    });
  };
  uint32_t rows = 0;
  for (const Slice& slice : slices) rows = std::max(rows, slice[kHost].rows);
  if (rows <= lasting_->rows && !any_offload(streams)) {
    if (any_offload([](Offload& offload) { return !offload.holds_all(); })) {
      borrowed_ && borrowed_->rows > kRowsWorthKeeping ? give_back() : void(any_offload([](Offload& o) {
        o.release_stages();
        return false;
      }));
    }
    reserve(*lasting_);
    if (!any_offload(streams)) return *lasting_;
  }
  try {
    if (!borrowed_ || borrowed_->rows < rows) {
      borrowed_.reset();
      borrowed_.emplace(
          placement_, host_,
          std::min(slice_rows_, (rows + kRowsWorthKeeping - 1) / kRowsWorthKeeping * kRowsWorthKeeping),
          true);
    }
    reserve(*borrowed_);
  } catch (...) {
    give_back();
    throw;
  }
  return *borrowed_;
}

void Executor::finish(Side side, const Slice& slice) {
  if (!std::exchange(busy_[side], false)) return;
  Poll poll;
  if (offloads_[side]) poll = [&] { offloads_[side]->poll(slice[side]); };
  placement_.sides[side]->finish(STRATA_COMPUTE_QUEUE, poll);
}

// One GPU computes at a time here, so that the host is free to serve whichever does.
void Executor::fetch(const Binding& binding, const Binding::Run& run, const Slice& slice) {
  auto copy_all = [&](bool to_host) {
    for (const auto& [buffer, from, to, outputs] : run.inputs) {
      if ((to == kHost) != to_host) continue;
      const uint64_t floats =
          uint64_t(outputs ? slice[kHost].outputs : slice[kHost].rows) * placement_.buffer_widths[buffer];
      busy_[from + to] = true;
      placement_.sides[from + to]->copy(to_host ? STRATA_TO_HOST : STRATA_TO_DEVICE,
                                        binding.buffer(to, buffer), binding.buffer(from, buffer),
                                        floats * sizeof(float));
    }
  };
  copy_all(true);
  for (const Binding::Transfer& transfer : run.inputs) {
    if (transfer.to == kHost) finish(transfer.from, slice);
  }
  copy_all(false);
}

// `last` queues what the stage's GPU has to copy before the host waits for it.
void Executor::run_stage(const Binding& binding, std::span<const Binding::Run> runs, const Slice& slice,
                         bool fetched, const Poll& last) {
  const Pass pass = runs[0].pass;
  std::vector<Side> sides;
  for (Side side = 1; side < kSides; ++side) {
    if (std::ranges::count(runs, side, &Binding::Run::side)) sides.push_back(side);
  }
  auto end_offloads = [&](bool succeeded) {
    bool expired = false;
    for (Side side : sides) expired |= offloads_[side] && offloads_[side]->end(slice[kHost], succeeded);
    return expired;
  };
  try {
    for (Side side : sides) {
      if (offloads_[side]) offloads_[side]->begin(slice[kHost], pass == kDraftHead, &binding != &*lasting_);
    }
    for (const Binding::Run& run : runs) {
      if (std::atomic_ref(abort_word(kHost)).load()) break;
      if (!fetched || &run != &runs[0]) fetch(binding, run, slice);
      for (Side side : sides) {
        if (side != run.side) finish(side, slice);
      }
      if (run.ops[0].offload) offloads_[run.side]->supply(run.ops[0], slice[run.side]);
      if (run.side != kHost) busy_[run.side] = true;
      launch_with_services(run, slice[run.side], *placement_.sides[kHost], offloads_[run.side].get());
    }
    if (last) last();
    for (Side side : sides) {
      if (offloads_[side]) offloads_[side]->before_last_wait();
      busy_[side] = true;
      finish(side, slice);
    }
  } catch (...) {
    // Queued work still points at this step's memory, so it has to end before the step does.
    set_abort(1);
    for (Side side : sides) {
      placement_.sides[side]->drain();
      busy_[side] = false;
    }
    end_offloads(false);
    throw;
  }
  if (end_offloads(true))
    fail(STRATA_BACKEND_FAILED, "the device gave up waiting for the CPU's share of the experts");
}

void Executor::collect(const Binding& binding, Pass pass, const Slice& slice, bool lazily,
                       std::vector<Logits>& logits) {
  const auto& [side, all, shortlist] = binding.results[pass];
  for (size_t i = 0; i < slice[kHost].outputs; ++i) {
    float* const row = host_[all.buffer] + i * all.stride + all.offset;
    if (lazily) {
      const float* listed = host_[shortlist.buffer] + i * shortlist.stride;
      require_finite({listed, shortlist.width});
      logits.push_back({listed, [row, device = placement_.sides[side], from = all.data + i * all.stride,
                                 width = all.width, there = false]() mutable {
                          if (!there) {
                            device->copy(STRATA_TO_HOST, row, from, width * sizeof(float));
                            device->finish();
                          }
                          there = true;
                          return row;
                        }});
      continue;
    }
    require_finite({row, all.width});
    float* const kept =
        sliced_logits_.empty()
            ? row
            : std::copy_n(row, all.width, &sliced_logits_[logits.size() * all.width]) - all.width;
    logits.push_back({nullptr, [kept] { return kept; }});
  }
}

std::vector<Logits> Executor::execute(Pass pass, std::span<Slice> slices) {
  size_t outputs = 0;
  for (Slice& slice : slices) {
    for (Side side = 0; side < kSides; ++side) slice[side].abort = &abort_word(side);
    outputs += slice[kHost].outputs;
  }
  const Binding& binding = binding_for(pass, slices);
  const Binding::Result& result = binding.results[pass];
  const bool lazily = result.shortlist.width && slices.size() == 1;
  const strata_view& wanted = lazily ? result.shortlist : result.logits;
  float* const on_host = host_[wanted.buffer];
  sliced_logits_.resize(slices.size() > 1 ? outputs * result.logits.width : 0);
  auto aborted = [&] { return std::atomic_ref(abort_word(kHost)).load() != 0; };

  const auto drafts = std::ranges::find(binding.runs, kDraftHead, &Binding::Run::pass);
  const auto runs =
      pass == kTrunk ? std::span(binding.runs.begin(), drafts) : std::span(drafts, binding.runs.end());
  const size_t cut = pass == kTrunk && slices.size() > 1 ? binding.second_gpu : 0;
  std::vector<Logits> logits;
  try {
    if (cut) run_stage(binding, runs.first(cut), slices[0], false, {});
    for (size_t i = 0; i < slices.size() && !aborted(); ++i) {
      const Slice& slice = slices[i];
      std::future<void> ahead;  // the first GPU, on the next slice
      if (cut) {
        fetch(binding, runs[cut], slice);
        finish(runs[cut].side, slice);
        if (i + 1 < slices.size())
          ahead = std::async(std::launch::async,
                             [&, i] { run_stage(binding, runs.first(cut), slices[i + 1], false, {}); });
      }
      run_stage(binding, runs.subspan(cut), slice, cut, [&] {
        if (result.side == kHost) return;
        placement_.sides[result.side]->copy(STRATA_TO_HOST, on_host,
                                            binding.buffer(result.side, wanted.buffer),
                                            size_t(slice[kHost].outputs) * wanted.stride * sizeof(float));
      });
      if (ahead.valid()) ahead.get();
      if (!aborted()) collect(binding, pass, slice, lazily, logits);
    }
  } catch (...) {
    for (Side side = 1; side < kSides; ++side) {
      if (std::exchange(busy_[side], false)) placement_.sides[side]->drain();
    }
    set_abort(0);
    throw;
  }
  // A request to abort reaches the host's word last, and a device may have seen its own.
  bool stopped = false;
  for (Side side = 0; side < kSides; ++side) stopped |= std::atomic_ref(abort_word(side)).exchange(0) != 0;
  if (stopped) fail(STRATA_ABORTED, "the step was aborted");
  return logits;
}

}  // namespace strata
