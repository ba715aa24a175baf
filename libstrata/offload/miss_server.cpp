#include "offload/miss_server.h"

#include <algorithm>
#include <utility>

#include "base/failure.h"
#include "base/stopwatch.h"

namespace strata {
namespace {

constexpr float kShareStep = 2e-4f,
                kLargestShare = 0.73f;    // the CPU keeps some misses, and so stays measured
constexpr uint32_t kPatienceMs = 20'000;  // a miss may have to come from a slow disk

}  // namespace

MissServer::MissServer(const Device& cpu, const Device& device, ExpertStore& store, uint32_t max_rows,
                       Counters& counters)
    : cpu_(cpu), store_(store), counters_(counters) {
  size_t floats = 0;
  for (const ExpertStore::Layer& layer : store.layers()) {
    floats = std::max<size_t>(floats, size_t(std::max(layer.op.in[0].width, layer.op.out.width)) * max_rows);
    route_floats_ = std::max<size_t>(route_floats_, size_t(layer.op.in[1].width) * max_rows);
    ops_.push_back(layer.op);
  }
  memory_ = device.allocate(64 + (2 * floats + route_floats_) * sizeof(float), STRATA_MAPPED_MEMORY);
  float* rows = reinterpret_cast<float*>(memory_.get() + 64);
  box() = {0, 0, 0, kPatienceMs, 0, 0, rows, rows + 2 * floats, rows + floats};
  std::fill_n(box().input, floats, 0.0f);
  std::fill_n(box().routes, route_floats_, -1.0f);
  for (strata_op& op : ops_) {
    op.flags &= ~STRATA_ACCUMULATE;
    auto bind = [](strata_view& view, float* data) {
      view.data = data;
      view.stride = view.width;
    };
    bind(op.in[0], box().input);
    bind(op.in[1], box().routes);
    bind(op.out, box().output);
    runs_.push_back(cpu.prepare(&op, 1));
  }
}

void MissServer::compute(uint32_t index, const strata_batch& batch) {
  const Stopwatch stopwatch;
  const ExpertStore::Layer& layer = store_.layers()[index];
  const size_t width = layer.op.in[1].width,
               rows = layer.op.flags & STRATA_ON_OUTPUTS ? batch.outputs : batch.rows;
  rows_of_.assign(layer.count, 0);
  for (const float* routes = box().routes; routes < box().routes + rows * width; routes += width) {
    for (float id : std::span(routes, width / 2)) {
      if (id >= 0 && id < float(layer.count)) ++rows_of_[int(id)];
    }
  }
  double all_work = 0;
  for (uint32_t i = 0; i < layer.count; ++i) {
    if (rows_of_[i]) {
      store_.load(layer.first + i);
      all_work += work(layer.slot_bytes, rows_of_[i]);
      counters_.cpu_routes += rows_of_[i];
    }
  }
  cpu_.launch(runs_[index].get(), batch);
  std::fill_n(box().routes, rows * width, -1.0f);  // the device writes only the rows that have a miss
  counters_.cpu_expert_seconds += stopwatch.seconds();
  if (all_work > 0) blend(seconds_per_work_, stopwatch.seconds() / all_work);
}

bool MissServer::serve(const strata_batch& batch) {
  const uint32_t posted = std::atomic_ref(box().posted).load(std::memory_order_acquire);
  std::atomic_ref served(box().served);
  if (int32_t(posted - served.load(std::memory_order_relaxed)) <= 0) return false;
  if (box().op >= ops_.size()) fail(STRATA_BACKEND_FAILED, "the device posted misses for an unknown op");
  const std::span routes(box().routes, size_t(ops_[box().op].in[1].width) * batch.decode_rows);
  const bool linked = std::ranges::count(routes, -2.0f);
  compute(box().op, batch);
  // The share settles where the link is the later of the two a fifth of the time.
  const bool awaited = std::atomic_ref(box().waiting).load(std::memory_order_relaxed) == posted;
  const float growth = linked ? 1 : 0.1f;
  link_share_ = std::clamp(link_share_ + kShareStep * (awaited ? growth : -4), 0.0f, kLargestShare);
  served.store(posted, std::memory_order_release);
  return true;
}

void MissServer::serve_ahead(uint32_t layer, const strata_batch& batch) {
  ahead_ = true;
  compute(layer, batch);
  std::atomic_ref(box().served).store(box().posted + 1, std::memory_order_release);
}

bool MissServer::forget() {
  const bool unanswered = std::exchange(box().served, box().posted) != box().posted,
             expired = std::exchange(box().expired, 0);
  if (std::exchange(ahead_, false) || unanswered || expired) std::fill_n(box().routes, route_floats_, -1.0f);
  return expired;
}

}  // namespace strata
