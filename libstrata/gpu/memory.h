// Memory on the GPU, and on the host where the GPU can reach it.
#pragma once

#include <chrono>
#include <map>
#include <memory>
#include <mutex>

#include "gpu/vendor/runtime.h"

namespace strata::gpu {

// A GPU's memory, which other programs and a desktop use too. The GPU must be the current one.
class VideoMemory {
 public:
  explicit VideoMemory(const Gpu& gpu);

  size_t total() const { return total_; }
  size_t free() const;
  std::optional<uint64_t> pinnable() const;            // of the host's memory, where the system caps that
  size_t for_display() const { return for_display_; }  // to leave free, for the windows that are yet to open

 private:
  std::optional<os::Adapter> adapter_;  // empty if the GPU's memory is the host's
  size_t total_ = 0, for_display_ = 0;
};

// The runtime's own calls are slow, wait for the device and round up to 2 MiB. So small blocks are cut from
// larger ones, and released blocks are kept by size until their memory is needed.
class Heap {
 public:
  Heap(const VideoMemory& video, size_t limit)
      : video_(video), limit_(limit ? limit - std::min(limit, kForRuntime) : SIZE_MAX) {}

  void* allocate(size_t bytes);  // null if there is no room
  void release(void* memory);
  std::shared_ptr<uint8_t> owned(size_t bytes);
  size_t available();

 private:
  static constexpr size_t kForRuntime = size_t(768) << 20;  // the context, the kernels and the graphs

  using Spares = std::multimap<size_t, void*>;  // by size

  struct Block {
    std::shared_ptr<uint8_t> group;
    Spares::node_type entry;  // kept here while the block is in use, so that releasing it cannot fail
  };

  size_t room(std::chrono::seconds oldest);
  bool add_group(size_t bytes, size_t count);
  bool trim();

  const VideoMemory& video_;
  const size_t limit_;
  size_t taken_ = 0, ceiling_ = 0;
  std::chrono::steady_clock::time_point asked_at_;
  std::mutex mutex_;
  std::map<void*, Block> blocks_;
  Spares spare_;
  std::map<size_t, size_t> counts_;  // of blocks, by size
};

inline void* allocate_mapped(size_t bytes) {
  void* memory = nullptr;
  if (allocate_mapped(&memory, bytes) == GPU(Success)) return memory;
  (void)GPU(GetLastError)();
  return nullptr;
}

// The mapped memory that the engine holds.
class Mapped {
 public:
  Mapped(const Gpu& gpu, const VideoMemory& video) : gpu_(gpu), video_(video) {}

  void* allocate(size_t bytes);
  void release(void* memory);
  bool holds(const void* memory);

 private:
  struct Block {
    std::shared_ptr<void> memory;
    size_t bytes;
  };

  std::shared_ptr<void> pin_own_pages(size_t bytes) const;

  const Gpu& gpu_;
  const VideoMemory& video_;
  std::mutex mutex_;
  std::map<uintptr_t, Block, std::greater<>> blocks_;
};

}  // namespace strata::gpu
