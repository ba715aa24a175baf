// Where the blocks of sequences' state come from.
#pragma once

#include <atomic>
#include <mutex>
#include <vector>

#include "base/device.h"

namespace strata {

// The bytes that several pools have handed out.
struct Budget {
  const uint64_t limit;
  std::atomic<uint64_t> used{0};
};

// Blocks of one size, with any contents. A few are kept for reuse, since each step takes new recurrent state.
class BlockPool {
 public:
  // Past `device_limit` bytes, unless that is 0, blocks are in mapped memory.
  BlockPool(const Device& device, uint64_t bytes, Budget& budget, uint64_t device_limit = 0)
      : device_(device),
        bytes_(bytes),
        budget_(budget),
        on_device_{device_limit ? device_limit : UINT64_MAX} {}

  uint64_t bytes() const { return bytes_; }
  Memory take();  // null if blocks have no bytes
  void keep_spare(size_t count);

 private:
  const Device& device_;
  const uint64_t bytes_;
  Budget &budget_, on_device_;
  std::mutex mutex_;  // a block may be dropped on any thread
  std::vector<Memory> spare_;
  size_t spare_limit_ = 0;
};

}  // namespace strata
