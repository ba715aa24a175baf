// A thread that answers a device's mailbox when the engine's own thread does not.
//
// The engine's thread also calls the driver, and any such call can block until the device is idle: behind
// another library's free, a full launch queue, or a kernel's first load. If only that thread could answer, a
// kernel that waits for its answer would then wait for ever. This thread never calls the driver.
#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

namespace strata {

class Standby {
 public:
  // `serve` returns whether there was a request, and may not throw.
  explicit Standby(std::function<bool()> serve) : serve_(std::move(serve)) {}
  ~Standby();

  void start_watching();
  void stop_watching() { watching_ = false; }

  // The engine's thread shows that it is looking at the mailbox.
  void beat() { beats_.store(beats_.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed); }

 private:
  void run();

  const std::function<bool()> serve_;
  std::atomic<uint32_t> beats_ = 0;
  std::atomic<bool> watching_ = false, asleep_ = false, stopping_ = false;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::thread thread_;  // from the first watch on
};

}  // namespace strata
