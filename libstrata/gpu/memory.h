// Memory on the card, and on the host where the card can reach it.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "gpu/vendor/runtime.h"

namespace strata::gpu {

// Released blocks are kept by size, since state comes and goes in a few sizes and the runtime's own calls are
// slow and wait for the device.
class Heap {
 public:
  ~Heap() { trim(); }

  // Null if there is no room.
  void* allocate(size_t bytes) {
    const std::lock_guard lock(mutex_);
    if (auto found = spare_.find(bytes); found != spare_.end()) return spare_.extract(found).mapped();
    void* memory = nullptr;
    for (int attempt = 0; GPU(Malloc)(&memory, bytes + kSlack) != GPU(Success); ++attempt) {
      (void)GPU(GetLastError)();
      if (attempt) return nullptr;
      trim();
    }
    sizes_[memory] = bytes;
    return memory;
  }

  void release(void* memory) {
    const std::lock_guard lock(mutex_);
    spare_.emplace(sizes_.at(memory), memory);
  }

  std::shared_ptr<uint8_t> owned(size_t bytes) {
    void* memory = allocate(bytes);
    if (!memory)
      throw Failure(STRATA_OUT_OF_MEMORY, "cannot allocate " + std::to_string(bytes) + " bytes on the GPU");
    return {static_cast<uint8_t*>(memory), [this](uint8_t* done) {
              const std::lock_guard lock(mutex_);
              free(done);
            }};
  }

 private:
  static constexpr size_t kSlack = 64;  // kernels read in aligned pieces, which may pass the end

  void free(void* memory) {
    sizes_.erase(memory);
    (void)GPU(Free)(memory);
  }
  void trim() {
    for (const auto& [bytes, memory] : spare_) free(memory);
    spare_.clear();
  }

  std::mutex mutex_;
  std::unordered_map<void*, size_t> sizes_;
  std::multimap<size_t, void*> spare_;
};

inline void* allocate_mapped(size_t bytes) {
  void* memory = nullptr;
  if (allocate_mapped(&memory, bytes) == GPU(Success)) return memory;
  (void)GPU(GetLastError)();
  return nullptr;
}

}  // namespace strata::gpu
