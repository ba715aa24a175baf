#include "offload/miss_server.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/failure.h"
#include "program/ops.h"

namespace strata {
namespace {

constexpr uint32_t kPatienceMs = 1000;  // a display's watchdog resets the GPU after two seconds
constexpr size_t kHeaderBytes = 64;     // a cache line for the mailbox's own words
static_assert(sizeof(strata_mailbox) + sizeof(uint32_t) <= kHeaderBytes);
constexpr float kOnDevice = -1;  // in place of an expert's id

struct Widths {
  size_t row = 0, routes = 0;

  void include(const strata_op& op) {
    row = std::max<size_t>({row, op.in[0].width, op.out.width});
    routes = std::max<size_t>(routes, op.in[1].width);
  }
  uint64_t bytes(uint32_t rows) const { return kHeaderBytes + (2 * row + routes) * rows * sizeof(float); }
};

}  // namespace

uint64_t MissServer::bytes_for(std::span<const strata_op> ops, uint32_t max_rows) {
  Widths widths;
  for (const strata_op& op : ops) {
    if (is_routed(op)) widths.include(op);
  }
  return widths.bytes(max_rows);
}

MissServer::MissServer(const Device& cpu, const Device& device, ExpertStore& store, uint32_t max_rows,
                       Counters& counters)
    : cpu_(cpu), store_(store), counters_(counters) {
  Widths widths;
  for (const ExpertStore::Layer& layer : store.layers()) widths.include(ops_.emplace_back(layer.op));
  const size_t floats = widths.row * max_rows;
  route_floats_ = widths.routes * max_rows;
  memory_ = device.allocate(widths.bytes(max_rows), STRATA_MAPPED_MEMORY);
  float* rows = reinterpret_cast<float*>(memory_.get() + kHeaderBytes);
  box() = {0, 0, 0, kPatienceMs, 0, 0, rows, rows + 2 * floats, rows + floats};
  linked() = 0;
  std::fill_n(box().input, floats, 0.0f);
  std::fill_n(box().routes, route_floats_, kOnDevice);
  routes_.resize(route_floats_);
  auto bind = [](strata_view& view, float* data) {
    view.data = data;
    view.stride = view.width;
  };
  tables_.reserve(ops_.size());
  for (strata_op& op : ops_) {
    const ExpertStore::Layer& layer = store.layers()[tables_.size()];
    op.offload = &tables_.emplace_back();
    tables_.back().slots = store.table_of(layer);
    op.flags &= ~STRATA_ACCUMULATE;
    bind(op.in[0], box().input);
    bind(op.in[1], routes_.data());
    bind(op.out, box().output);
    runs_.push_back(cpu.prepare(&op, 1));
  }
}

void MissServer::open(const strata_batch& batch, bool expects_misses) {
  const std::lock_guard lock(serving_);
  batch_ = batch;
  // The device writes only the rows that have a miss.
  std::fill_n(box().routes, std::exchange(stale_floats_, 0), kOnDevice);
  if (expects_misses) standby_.start_watching();
}

std::exception_ptr MissServer::close() {
  standby_.stop_watching();
  const std::lock_guard lock(serving_);
  batch_.reset();
  reading_.reset();
  const bool unanswered = std::exchange(box().served, box().posted) != box().posted;
  const bool expired = std::exchange(box().expired, 0);
  if (unanswered || expired) stale_floats_ = route_floats_;
  if (failed_.exchange(false)) return std::exchange(failure_, nullptr);
  if (!expired) return nullptr;
  return std::make_exception_ptr(WaitExpired());
}

// Returns how many floats of the routes the layer uses.
size_t MissServer::compute(uint32_t index) {
  const Stopwatch stopwatch;
  const ExpertStore::Layer& layer = store_.layers()[index];
  const size_t width = layer.op.in[1].width;
  const size_t floats = width * (layer.op.flags & STRATA_ON_OUTPUTS ? batch_->outputs : batch_->rows);
  rows_of_.assign(layer.count, 0);
  std::copy_n(box().routes, floats, routes_.data());
  for (const float* routes = routes_.data(); routes < routes_.data() + floats; routes += width) {
    for (float id : std::span(routes, width / 2)) {
      if (id >= 0 && id < float(layer.count)) ++rows_of_[int(id)];
    }
  }
  double all_work = 0;
  experts_.clear();
  for (uint32_t i = 0; i < layer.count; ++i) {
    if (!rows_of_[i]) continue;
    experts_.push_back(layer.first + i);
    all_work += work(layer.slot_bytes, rows_of_[i]);
    counters_.cpu_routes += rows_of_[i];
  }
  store_.use(experts_);
  for (uint32_t expert : experts_) store_.load(expert);
  cpu_.launch(runs_[index].get(), *batch_);
  counters_.cpu_expert_seconds += stopwatch.seconds();
  if (all_work > 0) blend(seconds_per_work_, stopwatch.seconds() / all_work);
  return floats;
}

bool MissServer::has_done_its_share(uint32_t request) const {
  return std::atomic_ref(box().waiting).load(std::memory_order_relaxed) == request;
}

void MissServer::note_times(uint32_t layer, uint32_t request, const Stopwatch& since_posting) {
  const uint64_t each = store_.layers()[layer].slot_bytes;
  link_share_->note_cpu(each * std::reduce(rows_of_.begin(), rows_of_.end()), since_posting.seconds());
  const uint64_t linked = each * std::atomic_ref(this->linked()).load(std::memory_order_relaxed);
  if (!linked) return;
  if (has_done_its_share(request)) return link_share_->note_link_within(linked, since_posting.seconds());
  reading_ = {request, linked, since_posting};
}

void MissServer::answer(uint32_t posted) {
  const uint32_t op = std::atomic_ref(box().op).load(std::memory_order_relaxed);
  if (op >= ops_.size()) fail(STRATA_BACKEND_FAILED, "the device posted misses for an unknown op");
  const Stopwatch stopwatch;
  std::fill_n(box().routes, compute(op), kOnDevice);
  if (link_share_ && batch_->rows == batch_->decode_rows) note_times(op, posted, stopwatch);
  std::atomic_ref(box().served).store(posted, std::memory_order_release);
}

bool MissServer::try_serving() noexcept {
  const std::unique_lock lock(serving_, std::try_to_lock);
  return lock && answer_if_posted();
}

// Under the lock.
bool MissServer::answer_if_posted() noexcept {
  if (!batch_ || failed_) return false;
  if (reading_ && has_done_its_share(reading_->request)) {
    link_share_->note_link(reading_->bytes, reading_->since_posting.seconds());
    reading_.reset();
  }
  const uint32_t posted = std::atomic_ref(box().posted).load(std::memory_order_acquire);
  if (int32_t(posted - std::atomic_ref(box().served).load(std::memory_order_relaxed)) <= 0) return false;
  try {
    answer(posted);
  } catch (...) {
    failure_ = std::current_exception();
    failed_ = true;
    std::atomic_ref(*const_cast<uint32_t*>(batch_->abort)).store(1);  // or the device would go on waiting
  }
  return true;
}

bool MissServer::poll() {
  standby_.beat();
  const bool served = try_serving();
  if (failed_) std::rethrow_exception(failure_);
  return served;
}

void MissServer::serve() {
  standby_.beat();
  const std::lock_guard lock(serving_);  // the standby thread may be halfway through the answer
  answer_if_posted();
  if (failed_) std::rethrow_exception(failure_);
}

void MissServer::serve_ahead(uint32_t layer) {
  const std::lock_guard lock(serving_);
  stale_floats_ = route_floats_;  // in case it fails
  stale_floats_ = compute(layer);
  std::atomic_ref(box().served).store(box().posted + 1, std::memory_order_release);
}

}  // namespace strata
