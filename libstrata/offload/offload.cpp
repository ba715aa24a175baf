#include "offload/offload.h"

#include <cmath>

#include "base/link.h"
#include "base/pool.h"
#include "program/ops.h"

namespace strata {
namespace {

constexpr uint32_t kStreamedRows = 8;  // fewer prompt rows are quicker through the mailbox
constexpr float kShareSteps = 32;  // the link's share is rounded, since each change costs a copy of the table
constexpr uint64_t kFrequentMisses = 8;  // in a step

uint64_t room_for_experts(const Device& device, const Offload::Options& o) {
  const uint64_t available = device.available();
  return std::min(o.limit, available - std::min(available, o.wanted));
}

}  // namespace

Offload::Offload(Device& device, std::span<strata_op* const> ops, const Options& o)
    : host_(o.host),
      store_(ops, o.program, {o.ram, o.pinned, room_for_experts(device, o)}, device, o.host),
      misses_(o.cpu, device, store_, o.max_rows, o.counters),
      uploader_(device, o.host, store_.bytes()),
      cache_(device, store_, uploader_, o.scores, o.counters),
      streamer_(device, store_, cache_, uploader_, misses_, o.counters, o.repeatable),
      shared_(ops.size()),
      repeatable_(o.repeatable),
      can_wait_(device.can_wait()),
      limit_(o.limit),
      spare_(o.spare) {
  if (store_.is_pinned()) misses_.share_with_link(measure_link(device, store_.bytes()).to_device);
  // Else the uploader would learn the disk's rate, and leave to the CPU what the link brings far sooner.
  if (store_.pinning() == STRATA_PINNED_IN_PART)
    uploader_.fix_rate(measure_link(device, store_.bytes()).to_device);
  for (uint32_t layer = 0; layer < ops.size(); ++layer) {
    shared_[layer] = cache_.describe(layer, &misses_.box(), &misses_.linked());
    ops[layer]->offload = &shared_[layer];
    for (int i = 0; i < kMatrices; ++i) ops[layer]->weights[i].data = store_.layers()[layer].pinned[i];
    trunk_layers_ += !(ops[layer]->flags & STRATA_IN_DRAFT_HEAD);
  }
}

Offload::~Offload() { uploader_.drop(); }  // before the memory that it copies to is freed

// A second queue can keep an idle GPU awake, so one that holds every expert is never given any work there.
void Offload::fill() {
  if (store_.has_pinned()) uploader_.use_queue(STRATA_TRANSFER_QUEUE);
  cache_.fill(limit_, spare_);
  uploader_.use_queue(STRATA_TRANSFER_QUEUE);
  // A disk is fastest when all threads read it in order, and the first prompt would read it piecemeal.
  std::vector<uint32_t> missing;
  for (uint32_t expert = 0; expert < store_.count(); ++expert) {
    if (!cache_.holds(expert)) missing.push_back(expert);
  }
  store_.preload(std::move(missing));
}

bool Offload::wants_streaming(const strata_batch& batch) const {
  const uint32_t prompt_rows = batch.rows - batch.decode_rows;
  return !holds_all() && (streams_decode_rows() || prompt_rows >= (repeatable_ ? 1 : kStreamedRows));
}

float Offload::link_share() const {
  if (step_.streaming || !store_.is_pinned()) return 0;
  if (repeatable_) return 1;
  if (paused_) return 0;  // the link is busy with the prompt's experts
  return std::round(kShareSteps * misses_.link_share()) / kShareSteps;
}

void Offload::begin(const strata_batch& batch, bool drafting, bool streaming) {
  step_ = {batch, drafting, streaming};
  if (streaming) {
    streamer_.begin(batch, drafting ? trunk_layers_ : 0, drafting ? uint32_t(shared_.size()) : trunk_layers_);
  } else if (!drafting && !paused_) {
    cache_.adapt();
  }
  cache_.send_table(link_share());
  misses_.open(batch, !streaming && !holds_all());
}

void Offload::request(const strata_op& op) {
  streamer_.request(op, step_.batch, [&] { poll(); });
}

void Offload::supply(const strata_op& op) { streamer_.supply(op, step_.batch); }

void Offload::pause_for(const Poll& steps) {
  const Step outer = step_;
  auto set_paused = [&](bool paused) {
    paused_ = paused;
    cache_.set_frozen(paused);
    step_ = outer;
  };
  set_paused(true);
  try {
    steps();
  } catch (...) {
    set_paused(false);
    throw;
  }
  set_paused(false);
  misses_.open(step_.batch, false);
}

// Waking them takes as long as a miss. The link would then get more of those, and they would sleep still
// more.
void Offload::keep_threads_awake() {
  if (step_.streaming || repeatable_ || cache_.last_misses() < kFrequentMisses) return;
  if (since_waking_.seconds() < kSpinSeconds / 2) return;
  parallel(host_, host_.threads, [](uint32_t) {});
  since_waking_ = {};
}

void Offload::poll() {
  try {
    if (!misses_.poll() && !uploader_.advance()) keep_threads_awake();
  } catch (...) {
    std::atomic_ref(*const_cast<uint32_t*>(step_.batch.abort)).store(1);  // or the device would go on waiting
    throw;
  }
}

void Offload::before_last_wait() {
  count_late_uses();
  if (counts_uses()) cache_.fetch_uses();
}

void Offload::count_late_uses() {
  if (uncounted_rows_) cache_.count_uses(std::exchange(uncounted_rows_, 0), true);
}

std::exception_ptr Offload::end(bool succeeded) {
  const std::exception_ptr failure = misses_.close();
  const uint32_t rows = std::exchange(step_.batch, {}).rows;
  if (paused_) return failure;
  streamer_.end();
  if (!succeeded) cache_.end_loans();  // the table may not have arrived
  if (!succeeded || !counts_uses()) return failure;
  if (holds_all()) {
    uncounted_rows_ = rows;
  } else {
    cache_.count_uses(rows, false);
  }
  return failure;
}

}  // namespace strata
