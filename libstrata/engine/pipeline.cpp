#include "engine/pipeline.h"

#include <algorithm>
#include <future>

#include "base/failure.h"
#include "engine/services.h"

namespace strata {

Pipeline::Pipeline(const Placement& placement, const Offloads& offloads)
    : placement_(placement), offloads_(offloads) {
  for (Side side = 0; side < kSides; ++side) {
    const Device* owner = placement.sides[side] ? placement.sides[side] : placement.sides[kHost];
    abort_words_[side] = owner->allocate(sizeof(uint32_t), STRATA_MAPPED_MEMORY);
  }
  set_abort(0);
}

void Pipeline::set_abort(uint32_t value) {
  for (Side side = kSides; side-- > 0;) std::atomic_ref(abort_word(side)).store(value);
}

void Pipeline::point_at_abort_words(Slice& slice) const {
  for (Side side = 0; side < kSides; ++side) slice[side].abort = &abort_word(side);
}

void Pipeline::finish(Side side) {
  if (!std::exchange(busy_[side], false)) return;
  Poll poll;
  if (Offload* offload = offloads_[side]; offload && offload->is_in_step())
    poll = [offload] { offload->poll(); };
  placement_.sides[side]->finish(STRATA_COMPUTE_QUEUE, poll);
}

void Pipeline::fetch(const Binding::Run& run, const Slice& slice) {
  auto copy_all = [&](bool to_host) {
    for (const Binding::Transfer& t : run.inputs) {
      if (t.to_host != to_host) continue;
      const uint64_t bytes =
          uint64_t(t.outputs ? slice[kHost].outputs : slice[kHost].rows) * t.width * sizeof(float);
      busy_[t.device] = true;
      if (to_host) {
        placement_.sides[t.device]->copy(STRATA_TO_HOST, t.on_host, t.on_device, bytes);
      } else {
        placement_.sides[t.device]->copy(STRATA_TO_DEVICE, t.on_device, t.on_host, bytes);
      }
    }
  };
  copy_all(true);
  for (const Binding::Transfer& transfer : run.inputs) {
    if (transfer.to_host) finish(transfer.device);
  }
  copy_all(false);
}

// One GPU computes at a time here, so that the host is free to serve whichever does.
void Pipeline::launch_runs(const Job& job, Runs runs, std::span<const Side> sides, const Slice& slice,
                           bool fetched) {
  bool has_copied = false;  // until then no device reads the host's buffers, so the host need not wait
  for (const Binding::Run& run : runs) {
    if (is_aborted()) return;
    if (!fetched || &run != &runs[0]) fetch(run, slice);
    has_copied |= !run.inputs.empty();
    for (Side side : sides) {
      if (side != run.side && (run.side != kHost || has_copied)) finish(side);
    }
    Offload* const offload = offloads_[run.side];
    if (job.streaming && run.ops[0].offload) {
      offload->request(run.ops[0]);
      if (job.hooks.between_layers) {
        finish(run.side);
        offload->pause_for(job.hooks.between_layers);
      }
      offload->supply(run.ops[0]);
    }
    if (run.side != kHost) busy_[run.side] = true;
    launch_with_services(run, slice[run.side], *placement_.sides[kHost], offload);
  }
}

// With `fetched`, the first run already has its inputs.
void Pipeline::run_stage(const Job& job, Runs runs, const Slice& slice, bool fetched) {
  std::vector<Side> sides;
  std::vector<Offload*> offloads;
  for (Side side = 1; side < kSides; ++side) {
    if (!std::ranges::count(runs, side, &Binding::Run::side)) continue;
    sides.push_back(side);
    if (offloads_[side]) offloads.push_back(offloads_[side]);
  }
  auto end_offloads = [&](bool succeeded) {
    std::exception_ptr failure;
    for (Offload* offload : offloads) {
      if (const std::exception_ptr own = offload->end(succeeded)) failure = own;
    }
    return failure;
  };
  try {
    for (Side side : sides) {
      if (offloads_[side]) offloads_[side]->begin(slice[side], job.pass == kDraftHead, job.streaming);
    }
    launch_runs(job, runs, sides, slice, fetched);
    const bool is_last = &runs.back() == &job.binding.runs_of(job.pass).back();
    if (const Side side = job.binding.results[job.pass].side; is_last && side != kHost) {
      const strata_view& result = job.result;
      placement_.sides[side]->copy(STRATA_TO_HOST, job.binding.host[result.buffer],
                                   result.data - result.offset,
                                   size_t(slice[kHost].outputs) * result.stride * sizeof(float));
    }
    for (Offload* offload : offloads) offload->before_last_wait();
    if (is_last && job.hooks.while_waiting) job.hooks.while_waiting();
    for (Side side : sides) {
      busy_[side] = true;
      finish(side);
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
  if (const std::exception_ptr failure = end_offloads(true)) std::rethrow_exception(failure);
}

// With two GPUs, the first works on the next slice while the second finishes this one.
void Pipeline::run_slices(const Job& job, std::span<const Slice> slices) {
  const Runs runs = job.binding.runs_of(job.pass);
  const size_t cut = job.pass == kTrunk && slices.size() > 1 ? job.binding.second_gpu : 0;
  if (cut) run_stage(job, runs.first(cut), slices[0], false);
  for (size_t i = 0; i < slices.size() && !is_aborted(); ++i) {
    std::future<void> ahead;
    if (cut) {
      fetch(runs[cut], slices[i]);
      finish(runs[cut].side);
      if (i + 1 < slices.size())
        ahead =
            std::async(std::launch::async, [&, i] { run_stage(job, runs.first(cut), slices[i + 1], false); });
    }
    run_stage(job, runs.subspan(cut), slices[i], cut);
    if (ahead.valid()) ahead.get();
    if (!is_aborted()) job.when_done(slices[i]);
  }
}

// A request to abort reaches the host's word last, and a device may have seen its own.
void Pipeline::fail_if_aborted() {
  bool stopped = false;
  for (Side side = 0; side < kSides; ++side) stopped |= std::atomic_ref(abort_word(side)).exchange(0) != 0;
  if (stopped) fail(STRATA_ABORTED, "the step was aborted");
}

void Pipeline::drain() {
  for (Side side = 1; side < kSides; ++side) {
    if (std::exchange(busy_[side], false)) placement_.sides[side]->drain();
  }
}

void Pipeline::run(const Job& job, std::span<const Slice> slices) {
  try {
    run_slices(job, slices);
  } catch (const WaitExpired&) {
    drain();
    fail_if_aborted();  // or the step would run again
    throw;
  } catch (...) {
    drain();
    set_abort(0);
    throw;
  }
  fail_if_aborted();
}

}  // namespace strata
