#include "offload/pinned_cache.h"

#include <algorithm>

namespace strata {
namespace {

constexpr uint64_t kPinnedSlabBytes = 256 << 20;  // a driver that refuses one then leaves little unused
constexpr uint64_t kFewestPinnedSlabs = 16;

}  // namespace

PinnedCache::PinnedCache(std::vector<uint64_t> sizes) : sizes_(std::move(sizes)), experts_(sizes_.size()) {
  for (uint32_t expert = 0; expert < sizes_.size(); ++expert)
    kinds_[sizes_[expert]].experts.push_back(expert);
}

void PinnedCache::allocate(const Device& device, uint64_t bytes) {
  const uint64_t slab_bytes = std::min(kPinnedSlabBytes, bytes / kFewestPinnedSlabs);
  auto share = [](const auto& entry) { return double(entry.second.slots) / entry.second.experts.size(); };
  for (;;) {
    auto& [size, kind] = *std::ranges::min_element(kinds_, {}, share);
    const uint64_t count = std::min<uint64_t>({std::max<uint64_t>(1, slab_bytes / size),
                                               kind.experts.size() - kind.slots, (bytes - bytes_) / size});
    if (!count) return;
    const Memory slab = device.try_allocate(count * size, STRATA_MAPPED_MEMORY);
    if (!slab) return give_back_half(device);
    slabs_.push_back(slab);
    for (uint64_t i = 0; i < count; ++i) kind.free.push_back(slab.get() + i * size);
    kind.slots += count;
    bytes_ += count * size;
  }
}

// The driver has a limit that it did not tell, and steps will need pinned memory too.
void PinnedCache::give_back_half(const Device& device) {
  for (auto& [size, kind] : kinds_) {
    kind.free.clear();
    kind.slots = 0;
  }
  slabs_.clear();
  allocate(device, std::exchange(bytes_, 0) / 2);
}

uint8_t* PinnedCache::take_free_slot(uint32_t expert) {
  std::vector<uint8_t*>& free = kinds_.at(sizes_[expert]).free;
  if (free.empty()) return nullptr;
  experts_[expert].slot = free.back();
  free.pop_back();
  return experts_[expert].slot;
}

uint8_t* PinnedCache::use(uint32_t expert) {
  const uint64_t use_before = std::exchange(experts_[expert].last_use, ++clock_);
  if (find(expert)) return nullptr;
  if (uint8_t* const slot = take_free_slot(expert)) return slot;
  return experts_[expert].slot = displace(kinds_.at(sizes_[expert]), use_before);
}

// The search takes far less time than the read that follows, whether or not it finds a slot.
uint8_t* PinnedCache::displace(const Kind& kind, uint64_t used_until) {
  Expert* oldest = nullptr;
  for (uint32_t number : kind.experts) {
    Expert& other = experts_[number];
    if (!other.slot || other.last_use > unread_until_) continue;
    if (other.on_device) return std::exchange(other.slot, nullptr);
    if (!oldest || other.last_use < oldest->last_use) oldest = &other;
  }
  return oldest && oldest->last_use <= used_until ? std::exchange(oldest->slot, nullptr) : nullptr;
}

void PinnedCache::forget(uint32_t expert) {
  kinds_.at(sizes_[expert]).free.push_back(std::exchange(experts_[expert].slot, nullptr));
}

}  // namespace strata
