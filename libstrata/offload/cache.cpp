#include "offload/cache.h"

#include <algorithm>
#include <cstring>

#include "base/failure.h"
#include "base/stopwatch.h"

namespace strata {
namespace {

constexpr uint64_t kSlabBytes = 64 << 20;
constexpr size_t kFewestSlabs = 64;  // that all of a model's experts would take, however small it is
constexpr size_t kSlabsAtOnce = 8, kFillsAtOnce = 128;
constexpr uint32_t kLookForRoomEvery = 16;  // steps

// Without any, each layer's first experts: neighbours leave the others in long runs, which copy faster.
std::vector<float> first_scores(const ExpertStore& store, std::span<const float> saved) {
  std::vector<float> scores;
  for (const ExpertStore::Layer& layer : store.layers()) {
    for (uint32_t i = 0; i < layer.count; ++i) {
      const float known = saved.empty() ? 0 : saved[layer.first + i];
      scores.push_back(known > 0 && known < 1e6f ? known
                                                 : 1e-3f * float(layer.count - i) / float(layer.count));
    }
  }
  return scores;
}

}  // namespace

ExpertCache::ExpertCache(Device& device, ExpertStore& store, std::span<const float> scores,
                         Counters& counters)
    : device_(device),
      store_(store),
      counters_(counters),
      kind_of_(sort_into_kinds()),
      policy_(kind_of_, first_scores(store, scores)),
      held_(store.count()),
      table_(device.allocate(kHeader + kMatrices * store.count() * sizeof(void*), STRATA_MAPPED_MEMORY)),
      device_table_(device.allocate(kHeader + kMatrices * store.count() * sizeof(void*))),
      uses_(device.allocate(store.count() * sizeof(uint32_t), STRATA_MAPPED_MEMORY)),
      device_uses_(device.zeros(store.count() * sizeof(uint32_t))),
      counted_(store.count()) {
  std::memset(table_.get(), 0, kHeader + kMatrices * store.count() * sizeof(void*));
  device_.reclaim = [this](uint64_t bytes) { return shrink(bytes); };
}

ExpertCache::~ExpertCache() {
  device_.reclaim = nullptr;
  device_.drain(STRATA_TRANSFER_QUEUE);
}

std::vector<uint32_t> ExpertCache::sort_into_kinds() {
  const uint64_t slab_bytes = std::min(kSlabBytes, store_.bytes() / kFewestSlabs);
  std::vector<uint32_t> kind_of;
  for (const ExpertStore::Layer& layer : store_.layers()) {
    const size_t kind = std::ranges::find(kinds_, layer.slot_bytes, &Kind::slot_bytes) - kinds_.begin();
    if (kind == kinds_.size())
      kinds_.push_back(
          {layer.slot_bytes, 0, uint32_t(std::max<uint64_t>(1, slab_bytes / layer.slot_bytes)), 0, {}});
    kinds_[kind].experts += layer.count;
    kind_of.insert(kind_of.end(), layer.count, uint32_t(kind));
  }
  return kind_of;
}

strata_offload ExpertCache::describe(uint32_t layer, strata_mailbox* mailbox) const {
  const uint32_t first = store_.layers()[layer].first;
  return {sizeof(strata_offload),
          layer,
          mailbox,
          reinterpret_cast<const void**>(device_table_.get() + kHeader) + kMatrices * first,
          reinterpret_cast<uint32_t*>(device_uses_.get()) + first,
          reinterpret_cast<float*>(device_table_.get())};
}

uint8_t* ExpertCache::address(const Policy::Move& move, int matrix) const {
  const Kind& kind = kinds_[kind_of_[move.expert]];
  uint8_t* at = kind.slabs[move.slot / kind.slab_slots].get() + move.slot % kind.slab_slots * kind.slot_bytes;
  for (int i = 0; i < matrix; ++i) at += aligned(store_.layer_of(move.expert).bytes[i]);
  return at;
}

void ExpertCache::grow(size_t most_slabs) {
  may_grow_ = false;
  uint64_t room = device_.available(), allowed = limit_;
  for (const Kind& kind : kinds_) allowed -= kind.slots * kind.slot_bytes;
  for (room = std::min(room - std::min(room, spare_), allowed); most_slabs > 0; --most_slabs) {
    Kind& kind = *std::ranges::min_element(kinds_, {}, &Kind::share);
    const uint64_t bytes = kind.next_slab() * kind.slot_bytes;
    Memory slab = bytes <= room ? device_.try_allocate(bytes) : nullptr;
    if (!slab) return;
    kind.slabs.push_back(std::move(slab));
    room -= bytes;
    policy_.resize(uint32_t(&kind - kinds_.data()), kind.slots += kind.next_slab());
  }
  may_grow_ = true;
}

// Memory is only asked for while no step runs.
bool ExpertCache::shrink(uint64_t bytes) {
  settle();
  uint64_t freed = 0;
  while (freed < bytes) {
    Kind& kind = *std::ranges::max_element(kinds_, {}, &Kind::share);
    if (kind.slabs.empty()) break;
    kind.slabs.pop_back();
    const uint32_t slots = uint32_t(kind.slabs.size()) * kind.slab_slots;
    freed += (std::exchange(kind.slots, slots) - slots) * kind.slot_bytes;
    for (uint32_t expert : policy_.resize(uint32_t(&kind - kinds_.data()), slots)) evict(expert);
  }
  return freed > 0;
}

void ExpertCache::fill(uint64_t limit, uint64_t spare) {
  limit_ = limit;
  spare_ = spare;
  grow(SIZE_MAX);
  const Stopwatch stopwatch;
  const uint64_t before = counters_.bytes_to_device;
  std::vector<Policy::Move> moves = policy_.plan(SIZE_MAX);
  std::ranges::sort(moves, {}, &Policy::Move::expert);  // the files' order
  for (size_t i = 0; i < moves.size(); i += kFillsAtOnce) {
    start({moves.begin() + i, moves.begin() + std::min(moves.size(), i + kFillsAtOnce)});
    settle();
  }
  link_rate_ = double(counters_.bytes_to_device - before) / stopwatch.seconds();
}

void ExpertCache::evict(uint32_t expert) {
  std::fill_n(slots() + kMatrices * expert, kMatrices, nullptr);
  held_[expert] = false;
  --held_count_;
  --counters_.resident_experts;
  table_changed_ = true;
}

void ExpertCache::start(std::vector<Policy::Move> moves) {
  moves_ = std::move(moves);
  queued_ = 0;
  for (const Policy::Move& move : moves_) {
    if (move.evicted != Policy::kNone) evict(move.evicted);
  }
}

// If a copy fails, all of them are queued again later.
void ExpertCache::queue_copy() {
  if (queued_ == moves_.size()) return;
  const size_t index = std::exchange(queued_, 0);
  const Policy::Move& move = moves_[index];
  const ExpertStore::Layer& layer = store_.layer_of(move.expert);
  store_.load(move.expert);
  for (int i = 0; i < kMatrices; ++i) {
    device_.copy(STRATA_TO_DEVICE, address(move, i), layer.matrix(move.expert, i), layer.bytes[i],
                 STRATA_TRANSFER_QUEUE);
  }
  counters_.bytes_to_device += layer.slot_bytes;
  if (index + 1 == moves_.size()) landing_.emplace(device_, STRATA_TRANSFER_QUEUE);
  queued_ = index + 1;
}

void ExpertCache::publish() {
  try {
    if (!landing_ || !landing_->reached()) return;
  } catch (const Failure&) {
    landing_.reset();
    queued_ = 0;
    throw;
  }
  landing_.reset();
  for (const Policy::Move& move : std::exchange(moves_, {})) {
    for (int i = 0; i < kMatrices; ++i) slots()[kMatrices * move.expert + i] = address(move, i);
    held_[move.expert] = true;
    ++held_count_;
    ++counters_.resident_experts;
    store_.unload(move.expert);
  }
  queued_ = 0;
  table_changed_ = true;
}

void ExpertCache::settle() {
  while (queued_ < moves_.size()) queue_copy();
  try {
    if (landing_) landing_->wait();
  } catch (const Failure&) {
    landing_.reset();
    queued_ = 0;
    throw;
  }
  publish();
}

void ExpertCache::adapt() {
  publish();
  if (!moves_.empty() || holds_all()) return;
  if (may_grow_ || ++steps_ % kLookForRoomEvery == 0) grow(kSlabsAtOnce);
  start(policy_.plan(kFillsAtOnce));
}

void ExpertCache::send_table(float link_share) {
  table_changed_ |= std::exchange(*reinterpret_cast<float*>(table_.get()), link_share) != link_share;
  if (!table_changed_) return;
  device_.copy(STRATA_TO_DEVICE, device_table_.get(), table_.get(),
               kHeader + kMatrices * store_.count() * sizeof(void*));
  table_changed_ = false;
}

void ExpertCache::send_layer(const ExpertStore::Layer& layer) {
  const size_t at = kHeader + kMatrices * layer.first * sizeof(void*);
  device_.copy(STRATA_TO_DEVICE, device_table_.get() + at, table_.get() + at,
               kMatrices * layer.count * sizeof(void*));
}

void ExpertCache::end_loans() {
  for (uint32_t expert = 0; expert < store_.count(); ++expert) {
    if (!held_[expert]) std::fill_n(slots() + kMatrices * expert, kMatrices, nullptr);
  }
  table_changed_ = may_grow_ = true;
}

void ExpertCache::fetch_uses() {
  device_.copy(STRATA_TO_HOST, uses_.get(), device_uses_.get(), store_.count() * sizeof(uint32_t));
}

void ExpertCache::count_uses(uint32_t rows) {
  const uint32_t* totals = reinterpret_cast<uint32_t*>(uses_.get());
  std::vector<Policy::Use> uses;
  uint64_t routes = 0, missed = 0;
  for (uint32_t expert = 0; expert < counted_.size(); ++expert) {
    if (totals[expert] == counted_[expert]) continue;
    const uint32_t count = totals[expert] - std::exchange(counted_[expert], totals[expert]);
    uses.push_back({expert, count});
    routes += count;
    missed += held_[expert] ? 0 : count;
  }
  counters_.routes += routes;
  counters_.missed_routes += missed;
  policy_.observe(uses, rows);
}

}  // namespace strata
