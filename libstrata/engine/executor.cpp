#include "engine/executor.h"

#include <algorithm>
#include <numeric>

namespace strata {
namespace {

uint32_t slice_rows_of(const strata_config& config) {
  if (!config.slice_rows) return config.max_rows;
  return std::min(std::max<uint32_t>(config.slice_rows, STRATA_WINDOW_ROWS), config.max_rows);
}

}  // namespace

Executor::Executor(const Backends& backends, Placement& placement, const strata_config& config,
                   Counters& counters)
    : placement_(placement),
      counters_(counters),
      slice_rows_(slice_rows_of(config)),
      offloads_(backends, placement, config, slice_rows_, counters),
      workspace_(placement, offloads_, slice_rows_, config.max_outputs),
      pipeline_(placement, offloads_),
      // A step can pause only where no other device, and no other slice, is under way.
      can_pause_(offloads_[1] && !placement.sides[2] && slice_rows_ == config.max_rows &&
                 !offloads_[1]->streams_decode_rows()) {
  for (Offload* offload : offloads_.all()) offload->fill();
}

// An expert from a slow disk can take longer than a kernel may wait. A step changes nothing until it is
// committed, so it then runs again, layer by layer, where only the host waits.
std::vector<Logits> Executor::execute(Pass pass, std::span<Slice> slices, const StepHooks& hooks) {
  for (Slice& slice : slices) pipeline_.point_at_abort_words(slice);
  const bool within = can_pause_ && offloads_[1]->is_paused();
  try {
    return run(workspace_.prepare(pass, slices, within, false), pass, slices, hooks);
  } catch (const WaitExpired&) {
    if (within) throw;
  }
  ++counters_.repeated_steps;
  return run(workspace_.prepare(pass, slices, false, true), pass, slices, hooks);
}

std::vector<Logits> Executor::run(const Binding& binding, Pass pass, std::span<Slice> slices,
                                  const StepHooks& hooks) {
  LogitCollector logits(placement_, binding, pass, slices, sliced_logits_);
  auto collect = [&](const Slice& slice) { logits.add(slice); };
  pipeline_.run({binding, pass, workspace_.is_borrowed(binding), hooks, logits.wanted(), collect}, slices);
  return std::move(logits.rows);
}

strata_step_memory measure_step(const Placement& placement, uint32_t rows, uint32_t outputs) {
  const Layout layout(placement, rows, outputs, true);
  strata_step_memory memory{};
  memory.lasting_bytes = layout.lasting_bytes;
  memory.host_bytes = std::accumulate(layout.host_bytes.begin(), layout.host_bytes.end(), uint64_t(0));
  memory.host_bytes += placement.passing_bytes(kHost, rows);
  for (Side side = 1; side < kSides; ++side) {
    memory.device_bytes =
        std::max(memory.device_bytes, layout.arena_bytes[side] + placement.passing_bytes(side, rows));
    if (placement.sides[side]) memory.host_bytes += MissServer::bytes_for(placement.ops, rows);
  }
  return memory;
}

}  // namespace strata
