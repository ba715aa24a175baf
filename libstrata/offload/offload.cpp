#include "offload/offload.h"

#include <algorithm>
#include <cmath>

#include "program/ops.h"

namespace strata {
namespace {

constexpr uint32_t kStreamedRows = 8;  // fewer prompt rows are quicker through the mailbox

}  // namespace

Offload::Offload(Device& device, std::span<strata_op* const> ops, const Options& o)
    : store_(ops, o.ram),
      misses_(o.cpu, device, store_, o.max_rows, o.counters),
      cache_(device, store_, o.scores, o.counters),
      streamer_(device, store_, cache_, misses_, o.counters, o.repeatable),
      shared_(ops.size()),
      repeatable_(o.repeatable),
      limit_(o.limit),
      spare_(o.spare) {
  if (store_.bytes() + o.wanted > device.available() || store_.bytes() > o.limit) store_.pin(device, o.host);
  for (uint32_t layer = 0; layer < ops.size(); ++layer) {
    ops[layer]->offload = &(shared_[layer] = cache_.describe(layer, &misses_.box()));
    for (int i = 0; i < kMatrices; ++i) ops[layer]->weights[i].data = store_.layers()[layer].pinned[i];
    trunk_layers_ += !(ops[layer]->flags & STRATA_IN_DRAFT_HEAD);
  }
}

bool Offload::wants_streaming(const strata_batch& batch) const {
  const uint32_t prompt_rows = batch.rows - batch.decode_rows;
  return !holds_all() && (repeatable_ ? prompt_rows || !store_.is_pinned() : prompt_rows >= kStreamedRows);
}

float Offload::link_share() const {
  if (streaming_ || !store_.is_pinned()) return 0;
  if (repeatable_) return 1;
  return std::round(32 * misses_.link_share()) / 32;  // each change costs a copy of the table
}

void Offload::begin(const strata_batch& batch, bool drafting, bool streaming) {
  drafting_ = drafting;
  streaming_ = streaming;
  if (streaming) {
    streamer_.begin(batch, drafting ? trunk_layers_ : 0, drafting ? uint32_t(shared_.size()) : trunk_layers_);
  } else if (!drafting) {
    cache_.adapt();
  }
  cache_.send_table(link_share());
}

void Offload::supply(const strata_op& op, const strata_batch& batch) {
  if (streaming_) streamer_.supply(op, batch, [&] { poll(batch); });
}

void Offload::poll(const strata_batch& batch) {
  try {
    if (!misses_.serve(batch)) cache_.queue_copy();
  } catch (...) {
    std::atomic_ref(*const_cast<uint32_t*>(batch.abort)).store(1);  // or the device would go on waiting
    throw;
  }
}

void Offload::before_last_wait() {
  if (!drafting_) cache_.fetch_uses();
}

bool Offload::end(const strata_batch& batch, bool succeeded) {
  streamer_.end();
  if (!succeeded) cache_.end_loans();  // the table may not have arrived
  if (succeeded && !drafting_) cache_.count_uses(batch.rows);
  return misses_.forget();
}

}  // namespace strata
