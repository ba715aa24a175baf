// A backend's table behind C++ calls, and the memory that it computes on.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "strata_backend.h"

namespace strata {

using Memory = std::shared_ptr<uint8_t>;

// Where data lives. A backend without memory of its own works on the host's side.
enum Side { kHost, kDevice, kSides };

class Device {
 public:
  explicit Device(const strata_backend& table);  // takes the backend over
  Device(const strata_device& device, const strata_host& host);
  ~Device();
  Device(const Device&) = delete;

  void describe(strata_device_info& info) const;

  Side side() const { return table_.allocate ? kDevice : kHost; }
  bool supports(const strata_op& op) const { return table_.supports(table_.self, &op); }
  std::shared_ptr<void> prepare(const strata_op* ops, size_t count) const;
  void launch(void* run, const strata_batch& batch) const;

  uint64_t available() const { return table_.available(table_.self); }
  Memory allocate(uint64_t bytes, uint32_t kind = STRATA_DEVICE_MEMORY) const;
  Memory zeros(uint64_t bytes) const;
  void copy(uint32_t direction, void* to, const void* from, uint64_t bytes,
            uint32_t queue = STRATA_COMPUTE_QUEUE) const;

  // Waits, for a bounded time, until the queue is empty. If there is a `poll`, it spins on that meanwhile.
  void finish(uint32_t queue = STRATA_COMPUTE_QUEUE, const std::function<void()>& poll = {}) const;
  void drain(uint32_t queue = STRATA_COMPUTE_QUEUE) const;  // finish(), on the way out of a failure

 private:
  void adopt(const strata_backend& table);

  strata_host host_{};
  strata_backend table_;
};

// The bytes that several pools have handed out.
struct Budget {
  const uint64_t limit;
  std::atomic<uint64_t> used{0};
};

// Blocks of one size, with any contents. A few are kept for reuse, since each step takes new recurrent state.
class BlockPool {
 public:
  BlockPool(const Device& device, uint64_t bytes, Budget& budget)
      : device_(device), bytes_(bytes), budget_(budget) {}

  uint64_t bytes() const { return bytes_; }
  Memory take();  // null if blocks have no bytes
  void keep_spare(size_t count);

 private:
  const Device& device_;
  const uint64_t bytes_;
  Budget& budget_;
  std::mutex mutex_;  // a block may be dropped on any thread
  std::vector<Memory> spare_;
  size_t spare_limit_ = 0;
};

}  // namespace strata
