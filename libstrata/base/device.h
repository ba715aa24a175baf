// A backend's table behind C++ calls, and the memory that it computes on.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <utility>
#include <vector>

#include "strata_backend.h"

namespace strata {

using Memory = std::shared_ptr<uint8_t>;
using Poll = std::function<void()>;

// Where data lives: on the host, or on a device with memory of its own.
using Side = int;
constexpr Side kHost = 0, kSides = 1 + STRATA_MOST_DEVICES;

// GPUs align their allocations to this, and their kernels may count on it.
constexpr uint64_t aligned(uint64_t bytes) { return (bytes + 255) / 256 * 256; }

class Device {
 public:
  explicit Device(const strata_backend& table, bool closes = true);
  Device(const strata_device& device, const strata_host& host);
  ~Device();
  Device(const Device&) = delete;

  strata_device_info describe() const;
  bool has_memory() const { return table_.allocate; }
  bool can_pin() const { return table_.pin; }
  bool can_wait() const { return !(table_.flags & STRATA_NO_WAITING); }  // for the host, inside a run
  uint32_t minor_version() const { return table_.abi_version & 0xffff; }
  bool supports(const strata_op& op) const { return table_.supports(table_.self, &op); }
  std::shared_ptr<void> prepare(const strata_op* ops, size_t count) const;
  // Empty unless the backend can say, and so lets buffers share memory.
  std::vector<strata_op_needs> measure(std::span<const strata_op> ops, uint32_t rows, uint32_t outputs) const;
  void reserve(void* run, const strata_batch& batch) const;
  void launch(void* run, const strata_batch& batch) const;
  bool can_pick() const { return has_memory() && table_.pick; }
  void pick(const strata_pick* picks, uint32_t count) const;

  uint64_t available() const { return table_.available(table_.self); }
  Memory allocate(uint64_t bytes, uint32_t kind = STRATA_DEVICE_MEMORY) const;
  Memory try_allocate(uint64_t bytes,
                      uint32_t kind = STRATA_DEVICE_MEMORY) const;  // null rather than reclaim
  Memory zeros(uint64_t bytes) const;
  std::shared_ptr<const uint8_t> pin(const uint8_t* memory, uint64_t bytes) const;  // null if it cannot
  void copy(uint32_t direction, void* to, const void* from, uint64_t bytes,
            uint32_t queue = STRATA_COMPUTE_QUEUE) const;

  // Waits, for a bounded time, until the queue is empty. If there is a `poll`, it spins on that meanwhile.
  void finish(uint32_t queue = STRATA_COMPUTE_QUEUE, const Poll& poll = {}) const;
  void drain(uint32_t queue = STRATA_COMPUTE_QUEUE) const;  // finish(), on the way out of a failure

  // Is asked for about so many bytes when the device is full, and says whether it has released any.
  std::function<bool(uint64_t)> reclaim;

 private:
  friend class Event;
  void adopt(const strata_backend& table);
  void with_room(auto attempt) const;

  strata_host host_{};
  strata_backend table_{};
  const bool closes_ = true;
  mutable std::mutex launching_;  // two GPUs share the CPU
};

// The point after all that a queue has been given so far. It is waited for at the latest when it is dropped.
class Event {
 public:
  Event(const Device& device, uint32_t queue);
  ~Event();
  Event(const Event&) = delete;

  bool reached(uint32_t timeout_us = 0);
  void wait(const Poll& poll = {});

 private:
  const strata_backend& table_;
  uint64_t id_ = 0;
  bool spent_ = false;
};

}  // namespace strata
