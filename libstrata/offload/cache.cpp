#include "offload/cache.h"

#include <algorithm>
#include <cstring>

#include "base/failure.h"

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

ExpertCache::ExpertCache(Device& device, ExpertStore& store, Uploader& uploader,
                         std::span<const float> scores, Counters& counters)
    : device_(device),
      store_(store),
      uploader_(uploader),
      counters_(counters),
      kind_of_(sort_into_kinds()),
      policy_(kind_of_, first_scores(store, scores)),
      demand_(store.count()),
      held_(store.count()),
      table_(device.allocate(kHeader + kMatrices * store.count() * sizeof(void*), STRATA_MAPPED_MEMORY)),
      device_table_(device.allocate(kHeader + kMatrices * store.count() * sizeof(void*))),
      uses_(device.allocate(store.count() * sizeof(uint32_t), STRATA_MAPPED_MEMORY)),
      device_uses_(device.zeros(store.count() * sizeof(uint32_t))),
      counted_(store.count()) {
  std::memset(table_.get(), 0, kHeader + kMatrices * store.count() * sizeof(void*));
  device_.reclaim = [this](uint64_t bytes) { return !frozen_ && shrink(bytes); };
}

ExpertCache::~ExpertCache() { device_.reclaim = nullptr; }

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

strata_offload ExpertCache::describe(uint32_t layer, strata_mailbox* mailbox, uint32_t* linked) const {
  const uint32_t first = store_.layers()[layer].first;
  return {sizeof(strata_offload),
          layer,
          mailbox,
          reinterpret_cast<const void**>(device_table_.get() + kHeader) + kMatrices * first,
          reinterpret_cast<uint32_t*>(device_uses_.get()) + first,
          reinterpret_cast<float*>(device_table_.get()),
          linked};
}

uint8_t* ExpertCache::address(const Policy::Move& move, int matrix) const {
  const Kind& kind = kinds_[kind_of_[move.expert]];
  uint8_t* at = kind.slabs[move.slot / kind.slab_slots].get() + move.slot % kind.slab_slots * kind.slot_bytes;
  return at + store_.layer_of(move.expert).offset_in_slot(matrix);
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
  std::vector<uint32_t> kept;
  for (const Kind& kind : kinds_) kept.push_back(kind.slots);
  while (freed < bytes) {
    auto share = [&](size_t kind) { return double(kept[kind]) / kinds_[kind].experts; };
    size_t fullest = 0;
    for (size_t kind = 1; kind < kinds_.size(); ++kind)
      fullest = share(kind) > share(fullest) ? kind : fullest;
    if (kept[fullest] == 0) break;
    const uint32_t in_last_slab = (kept[fullest] - 1) % kinds_[fullest].slab_slots + 1;
    kept[fullest] -= in_last_slab;
    freed += in_last_slab * kinds_[fullest].slot_bytes;
  }
  for (uint32_t kind = 0; kind < kinds_.size(); ++kind) {
    if (kept[kind] < kinds_[kind].slots) resize(kind, kept[kind]);
  }
  return freed > 0;
}

// Frees the last slabs. Their best experts move within the device, so that it is the worst that leave it.
void ExpertCache::resize(uint32_t number, uint32_t slots) {
  Kind& kind = kinds_[number];
  const auto first_gone = kind.slabs.begin() + slots / kind.slab_slots;
  const std::vector<Memory> gone(first_gone, kind.slabs.end());
  Policy::Resized change = policy_.resize(number, slots);
  kind.slabs.erase(first_gone, kind.slabs.end());
  kind.slots = slots;
  try {
    for (const Policy::Move& move : change.rescued) {
      const void* const from = this->slots()[kMatrices * move.expert];
      device_.copy(STRATA_WITHIN_DEVICE, address(move, 0), from, kind.slot_bytes);
    }
    if (!change.rescued.empty()) device_.finish();
  } catch (...) {
    for (uint32_t expert : change.evicted) evict(expert);
    start(std::move(change.rescued));  // from the host instead
    throw;
  }
  for (uint32_t expert : change.evicted) evict(expert);
  for (const Policy::Move& move : change.rescued) {
    if (move.evicted != Policy::kNone) evict(move.evicted);
    enter(move);
  }
}

void ExpertCache::fill(uint64_t limit, uint64_t spare) {
  limit_ = limit;
  spare_ = spare;
  grow(SIZE_MAX);
  std::vector<Policy::Move> moves = policy_.plan(SIZE_MAX);
  std::ranges::sort(moves, {}, &Policy::Move::expert);  // the files' order
  for (size_t i = 0; i < moves.size(); i += kFillsAtOnce) {
    start({moves.begin() + i, moves.begin() + std::min(moves.size(), i + kFillsAtOnce)});
    settle();
  }
}

void ExpertCache::evict(uint32_t expert) {
  std::fill_n(slots() + kMatrices * expert, kMatrices, nullptr);
  held_[expert] = false;
  --held_count_;
  --counters_.resident_experts;
  table_changed_ = true;
  store_.set_on_device(expert, false);
}

void ExpertCache::enter(const Policy::Move& move) {
  for (int i = 0; i < kMatrices; ++i) slots()[kMatrices * move.expert + i] = address(move, i);
  held_[move.expert] = true;
  ++held_count_;
  ++counters_.resident_experts;
  table_changed_ = true;
  store_.set_on_device(move.expert, true);
}

void ExpertCache::start(std::vector<Policy::Move> moves) {
  moves_ = std::move(moves);
  for (const Policy::Move& move : moves_) {
    if (move.evicted != Policy::kNone) evict(move.evicted);
  }
  queue_moves();
}

void ExpertCache::queue_moves() {
  drops_ = uploader_.drops();
  for (const Policy::Move& move : moves_) {
    const ExpertStore::Layer& layer = store_.layer_of(move.expert);
    store_.keep(move.expert);
    for (int i = 0; i < kMatrices; ++i)
      uploader_.add(address(move, i), store_.source(move.expert, i), layer.bytes[i]);
    counters_.bytes_to_device += layer.slot_bytes;
  }
  landing_ = uploader_.mark();
}

void ExpertCache::publish() {
  if (moves_.empty()) return;
  if (drops_ != uploader_.drops()) return queue_moves();  // a copy has failed
  if (!uploader_.has_landed(landing_)) return;
  for (const Policy::Move& move : std::exchange(moves_, {})) enter(move);
}

void ExpertCache::settle() {
  publish();
  if (moves_.empty()) return;
  uploader_.wait(landing_);
  publish();
}

void ExpertCache::adapt() {
  publish();
  if (!moves_.empty() || holds_all()) return;
  store_.end_reads();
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

void ExpertCache::end_loans(const ExpertStore::Layer& layer) {
  for (uint32_t expert = layer.first; expert < layer.first + layer.count; ++expert) {
    if (!held_[expert]) std::fill_n(slots() + kMatrices * expert, kMatrices, nullptr);
  }
  table_changed_ = true;
}

void ExpertCache::end_loans() {
  for (const ExpertStore::Layer& layer : store_.layers()) end_loans(layer);
  may_grow_ = true;
}

void ExpertCache::fetch_uses() {
  device_.copy(STRATA_TO_HOST, uses_.get(), device_uses_.get(), store_.count() * sizeof(uint32_t));
}

void ExpertCache::count_uses(uint32_t rows, bool all_held) {
  constexpr uint32_t kStretch = 8;
  const uint32_t* totals = reinterpret_cast<uint32_t*>(uses_.get());
  std::vector<Policy::Use> uses;
  uint64_t routes = 0, missed = 0;
  for (uint32_t expert = 0; expert < counted_.size(); ++expert) {
    // A decode step uses few, so most stretches are passed over at once.
    while (expert % kStretch == 0 && expert + kStretch < counted_.size() &&
           std::memcmp(totals + expert, &counted_[expert], kStretch * sizeof *totals) == 0)
      expert += kStretch;
    if (totals[expert] == counted_[expert]) continue;
    const uint32_t count = totals[expert] - std::exchange(counted_[expert], totals[expert]);
    uses.push_back({expert, count});
    routes += count;
    missed += all_held || held_[expert] ? 0 : count;
  }
  counters_.routes += routes;
  counters_.missed_routes += missed;
  last_misses_ = missed;
  policy_.observe(uses, rows);
  demand_.observe(uses, rows);
}

}  // namespace strata
