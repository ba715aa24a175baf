#include "offload/streamer.h"

#include <algorithm>
#include <cmath>

#include "base/failure.h"

namespace strata {
namespace {

constexpr float kNearlySure = 3;  // rows expected for an expert; by chance it then gets none once in twenty
constexpr double kNearlyAll =
    0.95;                       // of a layer's missing experts; then the next layer will use them all too
constexpr double kLead = 1.25;  // the link gets this many times the work that lasts until the next routes
constexpr uint64_t kStageMargin = 12;  // a stage has a twelfth to spare, for the experts that it displaces

size_t rows_of(const strata_op& op, const strata_batch& batch) {
  return op.flags & STRATA_ON_OUTPUTS ? batch.outputs : batch.rows;
}

uint64_t routes_of(const strata_op& op, const strata_batch& batch) {
  return rows_of(op, batch) * op.in[1].width / 2;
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
  store_.end_reads();
  if (cache_.holds_all() || first_layer == end_layer) return;
  first_layer_ = first_layer;
  end_layer_ = end_layer;
  const auto layers = store_.layers().subspan(first_layer, end_layer - first_layer);
  looks_ahead_ = std::ranges::all_of(layers, [&](const ExpertStore::Layer& layer) {
    return float(routes_of(layer.op, batch)) >= kNearlySure * float(layer.count);
  });
  uint64_t route_bytes = 0;
  for (const ExpertStore::Layer& layer : layers)
    route_bytes = std::max(route_bytes, 2 * routes_of(layer.op, batch) * sizeof(float));
  if (route_bytes > route_bytes_) {
    routes_ = device_.allocate(2 * route_bytes, STRATA_MAPPED_MEMORY);
    route_bytes_ = 2 * route_bytes;
  }
  make_stages(batch, first_layer);
  drops_ = uploader_.drops();
  active_ = true;
}

// The stages take the place of experts, which then need room in them.
void Streamer::make_stages(const strata_batch& batch, uint32_t first_layer) {
  for (;;) {
    uint64_t needed = 0;
    for (uint32_t index = first_layer; index < end_layer_; ++index) {
      const ExpertStore::Layer& layer = store_.layers()[index];
      const uint64_t experts = std::min<uint64_t>(missing(index).size(), routes_of(layer.op, batch));
      needed = std::max(needed, experts * layer.slot_bytes);
    }
    if (needed <= stage_bytes_ && (!needed || !looks_ahead_ || stages_[1].memory)) return;
    release();
    const uint64_t bytes = needed + needed / kStageMargin;
    for (int i = 0; i <= looks_ahead_; ++i) stages_[i].memory = device_.allocate(bytes);
    stage_bytes_ = bytes;
  }
}

void Streamer::release() {
  for (Stage& stage : stages_) stage = {};
  stage_bytes_ = 0;
}

// Queues a copy of the view's rows to the host, where they lie side by side.
void Streamer::fetch(const strata_view& view, size_t rows, float* to) const {
  const size_t together = view.stride == view.width ? rows : 1;
  for (size_t row = 0; row < rows; row += together) {
    device_.copy(STRATA_TO_HOST, to + row * view.width, view.data + row * view.stride,
                 together * view.width * sizeof(float));
  }
}

// The rows that go to each of the layer's experts.
std::vector<uint32_t> Streamer::count_routes(const strata_op& op, size_t rows) const {
  const uint32_t width = op.in[1].width;
  std::vector<uint32_t> counts(op.weights[0].count);
  for (size_t row = 0; row < rows; ++row) {
    for (float id : std::span(reinterpret_cast<const float*>(routes_.get()) + row * width, width / 2)) {
      if (id >= 0 && id < float(counts.size())) ++counts[int(id)];
    }
  }
  return counts;
}

// Takes out of `experts` those with the fewest rows, for as long as the CPU gains time by computing them.
void Streamer::leave_to_cpu(uint32_t index, size_t rows, std::span<const uint32_t> rows_of,
                            std::vector<uint32_t>& experts) {
  const ExpertStore::Layer& layer = store_.layers()[index];
  auto rows_for = [&](uint32_t expert) { return rows_of[expert - layer.first]; };
  std::ranges::stable_sort(experts, std::greater(), rows_for);
  const double crossing = uploader_.seconds_for(layer.slot_bytes);
  size_t sent = experts.size();
  for (double cpu_seconds = 0; sent > 0; --sent) {
    const double known = misses_.seconds_for(layer.slot_bytes, rows_for(experts[sent - 1]));
    const double seconds = known > 0 ? known : 2 * crossing;
    cpu_seconds += seconds;
    // The two sides work at once only if the experts are pinned. Otherwise the CPU also feeds the link.
    const bool gains = store_.has_pinned() ? cpu_seconds <= crossing * double(sent) : seconds <= crossing;
    if (!gains) break;
  }
  // The rows' inputs cross to the host twice, and their results once, however few experts the CPU takes.
  const uint64_t row_bytes = (2 * layer.op.in[0].width + layer.op.out.width) * sizeof(float);
  if ((experts.size() - sent) * layer.slot_bytes <= rows * row_bytes) return;
  on_cpu_.resize(layer.count);
  for (uint32_t expert : std::span(experts).subspan(sent)) on_cpu_[expert - layer.first] = true;
  experts.resize(sent);
}

// The layer's missing experts that are nearly sure to be used, the surest first, as many as cross in
// `seconds`.
std::vector<uint32_t> Streamer::likely(uint32_t index, size_t rows, double seconds, bool all) const {
  auto expected = [&](uint32_t expert) { return cache_.demand().expected(expert, uint32_t(rows)); };
  std::vector<uint32_t> experts = missing(index);
  if (!all) std::erase_if(experts, [&](uint32_t expert) { return expected(expert) < kNearlySure; });
  const double fitting = seconds / uploader_.seconds_for(store_.layers()[index].slot_bytes);
  if (fitting < double(experts.size())) {
    std::ranges::stable_sort(experts, std::greater(), expected);
    experts.resize(size_t(fitting));
  }
  return experts;
}

// An expert with a pinned slot goes in one copy, and so do neighbours that the file has side by side.
void Streamer::send(uint32_t index, std::vector<uint32_t> experts) {
  if (experts.empty()) return;
  std::ranges::sort(experts);
  const ExpertStore::Layer& layer = store_.layers()[index];
  Stage& stage = stage_of(index);
  counters_.bytes_to_device += experts.size() * layer.slot_bytes;
  store_.use(experts);
  for (uint32_t expert : experts) {
    if (!store_.slot_of(expert)) continue;
    uint8_t* const to = stage.memory.get() + std::exchange(stage.used, stage.used + layer.slot_bytes);
    uploader_.add(to, store_.source(expert, 0), layer.slot_bytes);
    for (int m = 0; m < kMatrices; ++m) stage.loans.push_back({expert, m, to + layer.offset_in_slot(m)});
  }
  std::erase_if(experts, [&](uint32_t expert) { return store_.slot_of(expert); });
  for (int m = 0; m < kMatrices; ++m) {
    const uint64_t bytes = layer.bytes[m];
    const bool packed = layer.op.weights[m].stride == bytes;
    for (size_t begin = 0, end = 1; begin < experts.size(); begin = end++) {
      while (packed && end < experts.size() && experts[end] == experts[end - 1] + 1) ++end;
      uint8_t* const to = stage.memory.get() + stage.used;
      uploader_.add(to, store_.source(experts[begin], m), (end - begin) * bytes);
      for (size_t i = begin; i < end; ++i) stage.loans.push_back({experts[i], m, to + (i - begin) * bytes});
      stage.used += aligned((end - begin) * bytes);
    }
  }
  stage.arrival = uploader_.mark();
}

void Streamer::request(const strata_op& op, const strata_batch& batch, const Poll& poll) {
  if (!active_) return;
  const uint32_t index = op.offload->op;
  const ExpertStore::Layer& layer = store_.layers()[index];
  const size_t rows = rows_of(op, batch);
  fetch(op.in[1], rows, reinterpret_cast<float*>(routes_.get()));
  device_.finish(STRATA_COMPUTE_QUEUE, poll);
  const double layer_seconds = since_supply_.seconds();
  if (index > first_layer_) {
    cache_.end_loans(store_.layers()[index - 1]);
    stage_of(index - 1).used = 0;
    stage_of(index - 1).loans.clear();
  }

  std::vector<uint32_t> rows_of = count_routes(op, rows);
  std::vector<uint32_t> experts = missing(index);
  auto is_unused = [&](uint32_t expert) { return rows_of[expert - layer.first] == 0; };
  const double unused = double(std::ranges::count_if(experts, is_unused));
  const bool uses_nearly_all = unused <= (1 - kNearlyAll) * double(experts.size());
  for (const Loan& loan : stage_of(index).loans) rows_of[loan.expert - layer.first] = 0;  // it was sent ahead
  std::erase_if(experts, is_unused);
  on_cpu_.clear();
  if (!sends_all_) leave_to_cpu(index, rows, rows_of, experts);
  send(index, experts);
  if (looks_ahead_ && index + 1 < end_layer_) {
    // Where the CPU is of use, only as many go ahead as keep the link busy, so that it still gets its share.
    const double seconds = on_cpu_.empty() ? INFINITY : kLead * layer_seconds * (index > first_layer_);
    send(index + 1, likely(index + 1, rows, seconds, uses_nearly_all));
  }
  // If this layer's experts are all there, its launch comes first, and the next wait starts these copies.
  if (store_.has_pinned() && !uploader_.has_landed(stage_of(index).arrival)) {
    while (uploader_.advance()) continue;
  }
}

void Streamer::compute_on_cpu(const strata_op& op, size_t rows) {
  const uint32_t width = op.in[1].width;
  fetch(op.in[0], rows, misses_.box().input);
  float* const routes = misses_.box().routes;
  std::copy_n(reinterpret_cast<const float*>(routes_.get()), rows * width, routes);
  for (size_t row = 0; row < rows; ++row) {
    for (float& id : std::span(routes + row * width, width / 2)) {
      if (!(id >= 0 && id < float(on_cpu_.size()) && on_cpu_[int(id)])) id = -1;
    }
  }
  device_.finish();
  misses_.serve_ahead(op.offload->op);
}

void Streamer::supply(const strata_op& op, const strata_batch& batch) {
  if (!active_) return;
  const uint32_t index = op.offload->op;
  if (!on_cpu_.empty()) compute_on_cpu(op, rows_of(op, batch));
  const Stopwatch stopwatch;
  uploader_.wait(stage_of(index).arrival);
  if (uploader_.drops() != drops_)
    fail(STRATA_BACKEND_FAILED, "a copy of an expert to the device has failed");
  counters_.link_seconds += stopwatch.seconds();
  for (const auto& [expert, matrix, copy] : stage_of(index).loans) cache_.lend(expert, matrix, copy);
  cache_.send_layer(store_.layers()[index]);
  since_supply_ = {};
}

void Streamer::end() {
  if (!std::exchange(active_, false)) return;
  uploader_.drop();
  for (Stage& stage : stages_) stage = {stage.memory, 0, {}, 0};
  cache_.end_loans();
}

}  // namespace strata
