// The driver's exit handlers take its locks, so a child that was forked while another thread held one would
// never end. A fork therefore waits until none of our threads is inside the runtime.
#pragma once

#include <atomic>
#include <chrono>
#include <thread>

#include "base/os.h"

namespace strata::gpu {

// Hold it, with std::lock_guard, while calling the runtime. Any number of threads may, but none twice.
class ForkGate {
 public:
  static ForkGate& instance() {
    static ForkGate gate;
    return gate;
  }

  void lock() {
    for (++inside_; forks_; ++inside_) {
      --inside_;
      while (forks_) std::this_thread::sleep_for(kNap);
    }
  }
  void unlock() { --inside_; }

 private:
  static constexpr std::chrono::microseconds kNap{100};
  static constexpr std::chrono::seconds kPatience{10};

  ForkGate() {
    os::around_fork([] { instance().close(); }, [] { --instance().forks_; },
                    [] { instance().forks_ = instance().inside_ = 0; });
  }

  void close() {
    const auto deadline = std::chrono::steady_clock::now() + kPatience;
    for (++forks_; inside_ && std::chrono::steady_clock::now() < deadline;) std::this_thread::sleep_for(kNap);
  }

  std::atomic<int> inside_ = 0, forks_ = 0;
};

}  // namespace strata::gpu
