#include <algorithm>
#include <bit>
#include <unordered_map>

#include "base/machine.h"
#include "base/os.h"
#include "gpu/memory.h"

namespace strata::gpu {
namespace {

constexpr size_t kGranule = 2 << 20, kGroupBytes = 32 << 20;
constexpr size_t kLeftFree = 256 << 20;  // for the runtime's later needs
// A compositor that cannot allocate ends the session. A small GPU gives it an eighth.
constexpr size_t kForDisplay = size_t(1536) << 20, kDisplayShare = 8;
constexpr std::chrono::seconds kFresh{1};
constexpr size_t kLeastOwnBytes = 32 << 20;  // of mapped memory that is worth starting threads for
constexpr size_t kSlack = 64;                // kernels read in aligned pieces, which may pass the end

constexpr size_t rounded(size_t bytes, size_t to) { return (bytes + to - 1) / to * to; }

// A driver that meets the commit limit may end the process, so it is not asked for the last of that.
uint64_t spare_commit() {
  const std::optional<uint64_t> commit = os::free_commit();
  return commit ? *commit - std::min<uint64_t>(*commit, kLeftFree) : UINT64_MAX;
}

}  // namespace

VideoMemory::VideoMemory(const Gpu& gpu) {
  size_t free = 0;
  check(GPU(MemGetInfo)(&free, &total_), "describing itself");
  if (gpu.integrated) return;
  adapter_.emplace(gpu.identity);
  if (adapter_->drives_a_display()) for_display_ = std::min(kForDisplay, total_ / kDisplayShare);
}

// HIP counts only what compute programs hold, where the system counts the desktop too. Past the budget that
// it grants, Windows refuses nothing, and pages video memory out instead.
size_t VideoMemory::free() const {
  size_t free = 0, total = 0;
  (void)GPU(MemGetInfo)(&free, &total);
  return adapter_ ? std::min<size_t>(free, adapter_->free_memory().value_or(free)) : free;
}

std::optional<uint64_t> VideoMemory::pinnable() const {
  return adapter_ ? adapter_->pinnable_memory() : std::nullopt;
}

// The driver is slow to answer, and the expert cache asks between the steps of a reply.
size_t Heap::room(std::chrono::seconds oldest) {
  if (const auto now = std::chrono::steady_clock::now(); !ceiling_ || now - asked_at_ >= oldest) {
    const size_t free = std::min<size_t>(video_.free(), spare_commit());
    ceiling_ = std::min(taken_ + free - std::min(free, kLeftFree + video_.for_display()), limit_);
    asked_at_ = now;
  }
  return ceiling_ - taken_;
}

bool Heap::add_group(size_t bytes, size_t count) {
  const size_t each = rounded(bytes, 256), size = each * (count - 1) + bytes + kSlack;
  const size_t cost = size < kGranule / 2 ? std::bit_ceil(size) : rounded(size, kGranule);
  void* memory = nullptr;
  if ((cost > room(kFresh) && cost > room({})) || GPU(Malloc)(&memory, size) != GPU(Success)) {
    (void)GPU(GetLastError)();
    return false;
  }
  taken_ += cost;
  const std::shared_ptr<uint8_t> group(static_cast<uint8_t*>(memory), [this, cost](uint8_t* done) {
    taken_ -= cost;
    (void)GPU(Free)(done);
  });
  // They are listed apart first, so that a failure on the way leaves none that points into freed memory.
  decltype(blocks_) blocks;
  Spares spares;
  for (size_t i = 0; i < count; ++i)
    blocks[spares.emplace(bytes, group.get() + i * each)->second].group = group;
  counts_[bytes] += count;
  blocks_.merge(blocks);
  spare_.merge(spares);
  return true;
}

// Frees the groups of which no block is in use, and returns whether there were any.
bool Heap::trim() {
  std::unordered_map<void*, int64_t> unused;
  for (const auto& [bytes, memory] : spare_) {
    const auto& group = blocks_.at(memory).group;
    --unused.try_emplace(group.get(), group.use_count()).first->second;
  }
  return std::erase_if(spare_, [&](const auto& entry) {
    if (unused[blocks_.at(entry.second).group.get()]) return false;
    --counts_[entry.first];
    blocks_.erase(entry.second);
    return true;
  });
}

void* Heap::allocate(size_t bytes) {
  const std::lock_guard lock(mutex_);
  if (!spare_.contains(bytes)) {
    const size_t count = std::clamp<size_t>(counts_[bytes] / 2, 1, std::max<size_t>(1, kGroupBytes / bytes));
    if (!add_group(bytes, count) && !(trim() && add_group(bytes, count)) && !add_group(bytes, 1))
      return nullptr;
  }
  const auto found = spare_.find(bytes);
  Block& block = blocks_.at(found->second);
  return (block.entry = spare_.extract(found)).mapped();
}

void Heap::release(void* memory) {
  const std::lock_guard lock(mutex_);
  spare_.insert(std::move(blocks_.at(memory).entry));
}

std::shared_ptr<uint8_t> Heap::owned(size_t bytes) {
  void* memory = allocate(bytes);
  if (!memory)
    throw Failure(STRATA_OUT_OF_MEMORY, "cannot allocate " + std::to_string(bytes) + " bytes on the GPU");
  return {static_cast<uint8_t*>(memory), [this](uint8_t* done) { release(done); }};
}

size_t Heap::available() {
  const std::lock_guard lock(mutex_);
  trim();
  return room(kFresh);
}

// The runtime clears its pages on one thread, which for a cache of experts takes a quarter of a minute.
std::shared_ptr<void> Mapped::pin_own_pages(size_t bytes) const {
  if (bytes < kLeastOwnBytes || !gpu_.pins_files || !gpu_.has_one_address || gpu_.choices.no_pinning)
    return nullptr;
  const std::shared_ptr<void> pages = os::allocate_resident(bytes);
  if (pages && GPU(HostRegister)(pages.get(), bytes, kPin) == GPU(Success))
    return {pages.get(), [pages](void* done) { (void)GPU(HostUnregister)(done); }};
  (void)GPU(GetLastError)();
  return nullptr;
}

void* Mapped::allocate(size_t bytes) {
  const std::lock_guard lock(mutex_);
  if (bytes > std::min(video_.pinnable().value_or(UINT64_MAX), spare_commit())) return nullptr;
  std::shared_ptr<void> memory = pin_own_pages(bytes);
  if (!memory) {
    void* const own = allocate_mapped(bytes);
    if (!own) return nullptr;
    memory = {own, [](void* done) { (void)free_mapped(done); }};
  }
  blocks_[reinterpret_cast<uintptr_t>(memory.get())] = {memory, bytes};
  return memory.get();
}

void Mapped::release(void* memory) {
  const std::lock_guard lock(mutex_);
  blocks_.erase(reinterpret_cast<uintptr_t>(memory));
}

bool Mapped::holds(const void* memory) {
  const std::lock_guard lock(mutex_);
  const auto address = reinterpret_cast<uintptr_t>(memory);
  const auto found = blocks_.lower_bound(address);
  return found != blocks_.end() && address - found->first < found->second.bytes;
}

}  // namespace strata::gpu
