#include "offload/streamer.h"

#include <algorithm>

#include "base/stopwatch.h"

namespace strata {
namespace {

constexpr uint32_t kBulkRows = 16;  // for the average expert

uint64_t routes_of(const strata_op& op, const strata_batch& batch) {
  return uint64_t(batch.rows) * op.in[1].width / 2;
}

}  // namespace

std::vector<uint32_t> Streamer::missing(uint32_t index) const {
  const ExpertStore::Layer& layer = store_.layers()[index];
  std::vector<uint32_t> experts;
  for (uint32_t expert = layer.first; expert < layer.first + layer.count; ++expert) {
    if (!cache_.holds(expert)) experts.push_back(expert);
  }
  return experts;
}

void Streamer::begin(const strata_batch& batch, uint32_t first_layer, uint32_t end_layer) {
  cache_.settle();
  if (cache_.holds_all() || first_layer == end_layer) return;
  const ExpertStore::Layer& first = store_.layers()[first_layer];
  in_bulk_ = routes_of(first.op, batch) >= kBulkRows * first.count;
  end_layer_ = end_layer;
  for (;;) {  // the stages take the place of experts, which then need room in them
    uint64_t needed = 0;
    for (uint32_t index = first_layer; index < end_layer; ++index) {
      const ExpertStore::Layer& layer = store_.layers()[index];
      needed = std::max(
          needed, std::min<uint64_t>(missing(index).size(), routes_of(layer.op, batch)) * layer.slot_bytes);
    }
    if (needed <= stage_bytes_ && (!needed || !in_bulk_ || stages_[1])) break;
    release();
    for (int i = 0; i <= in_bulk_; ++i) stages_[i] = device_.allocate(needed + needed / 12);
    stage_bytes_ = needed + needed / 12;
  }
  active_ = true;
  if (in_bulk_) send(first_layer, missing(first_layer));
}

// Neighbours go in one copy where the file has them side by side.
void Streamer::send(uint32_t index, std::span<const uint32_t> experts) {
  const ExpertStore::Layer& layer = store_.layers()[index];
  uint8_t* to = stages_[in_bulk_ ? index % 2 : 0].get();
  for (size_t begin = 0, end; begin < experts.size(); begin = end) {
    for (end = begin; end < experts.size() && experts[end] - experts[begin] == end - begin; ++end)
      store_.load(experts[end]);
    for (int m = 0; m < kMatrices; ++m) {
      const uint64_t bytes = layer.bytes[m], together = layer.op.weights[m].stride == bytes ? end - begin : 1;
      for (size_t i = begin; i < end; i += together, to += aligned(together * bytes)) {
        device_.copy(STRATA_TO_DEVICE, to, layer.matrix(experts[i], m), together * bytes,
                     STRATA_TRANSFER_QUEUE);
        for (size_t n = 0; n < together; ++n) cache_.lend(experts[i + n], m, to + n * bytes);
      }
    }
  }
  counters_.bytes_to_device += experts.size() * layer.slot_bytes;
  arrivals_[index % 2].emplace(device_, STRATA_TRANSFER_QUEUE);
}

void Streamer::split(const strata_op& op, const strata_batch& batch, const Poll& poll) {
  const uint32_t index = op.offload->op, used = op.in[1].width / 2;
  const ExpertStore::Layer& layer = store_.layers()[index];
  const size_t rows = op.flags & STRATA_ON_OUTPUTS ? batch.outputs : batch.rows;
  auto fetch = [&](const strata_view& view, float* to) {
    const size_t together = view.stride == view.width ? rows : 1;
    for (size_t row = 0; row < rows; row += together) {
      device_.copy(STRATA_TO_HOST, to + row * view.width, view.data + row * view.stride,
                   together * view.width * sizeof(float));
    }
  };
  fetch(op.in[1], misses_.box().routes);
  if (!sends_all_) fetch(op.in[0], misses_.box().input);
  device_.finish(STRATA_COMPUTE_QUEUE, poll);

  std::vector<uint32_t> rows_of(layer.count), experts = missing(index);
  auto each_route = [&](auto visit) {
    for (size_t n = 0; n < rows * used; ++n) {
      if (float& id = misses_.box().routes[n / used * 2 * used + n % used];
          id >= 0 && id < float(layer.count))
        visit(id);
    }
  };
  each_route([&](float id) { ++rows_of[int(id)]; });
  auto rows_for = [&](uint32_t expert) { return rows_of[expert - layer.first]; };
  std::erase_if(experts, [&](uint32_t expert) { return rows_for(expert) == 0; });
  std::ranges::stable_sort(experts, std::greater(), rows_for);
  const double crossing = double(layer.slot_bytes) / std::max(cache_.link_rate(), 1e9);
  std::vector<uint8_t> on_cpu(layer.count);
  double cpu_seconds = 0;
  for (; !sends_all_ && !experts.empty(); experts.pop_back()) {
    const double known = misses_.seconds_for(layer.slot_bytes, rows_for(experts.back()));
    const double with_it = cpu_seconds + (known > 0 ? known : 2 * crossing);
    if (with_it > crossing * double(experts.size())) break;
    cpu_seconds = with_it;
    on_cpu[experts.back() - layer.first] = true;
  }
  std::ranges::sort(experts);
  send(index, experts);
  each_route([&](float& id) { id = on_cpu[int(id)] ? id : -1; });
  if (cpu_seconds > 0) {
    misses_.serve_ahead(index, batch);
  } else {
    std::fill_n(misses_.box().routes, rows * 2 * used, -1.0f);
  }
}

void Streamer::supply(const strata_op& op, const strata_batch& batch, const Poll& poll) {
  if (!active_) return;
  const uint32_t index = op.offload->op;
  if (!in_bulk_) {
    split(op, batch, poll);
  } else if (index + 1 < end_layer_) {
    device_.finish(STRATA_COMPUTE_QUEUE, poll);  // the layer before has left the other stage
    send(index + 1, missing(index + 1));
  }
  const Stopwatch stopwatch;
  arrivals_[index % 2]->wait(poll);
  counters_.link_seconds += stopwatch.seconds();
  cache_.send_layer(store_.layers()[index]);
}

void Streamer::end() {
  if (!std::exchange(active_, false)) return;
  arrivals_[0].reset();
  arrivals_[1].reset();
  device_.drain(STRATA_TRANSFER_QUEUE);
  cache_.end_loans();
}

}  // namespace strata
