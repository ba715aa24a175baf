#include "offload/standby.h"

#include <chrono>

#include "base/os.h"

namespace strata {
namespace {

// It naps and does not spin, because the other threads already take every core.
constexpr std::chrono::microseconds kNap{200};
constexpr int kIdleNaps = 100;  // before it sleeps for good; longer than the gap between a reply's steps

}  // namespace

Standby::~Standby() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
    watching_ = false;
  }
  wake_.notify_one();
  if (thread_.joinable()) thread_.join();
}

void Standby::start_watching() {
  watching_ = true;
  if (!thread_.joinable()) thread_ = std::thread(&Standby::run, this);
  if (!asleep_) return;
  const std::lock_guard lock(mutex_);
  wake_.notify_one();
}

void Standby::run() {
  os::block_signals();
  for (int idle = 0; !stopping_;) {
    idle = watching_ ? 0 : idle + 1;
    if (idle > kIdleNaps) {
      std::unique_lock lock(mutex_);
      asleep_ = true;
      wake_.wait(lock, [&] { return watching_ || stopping_; });
      asleep_ = false;
    }
    const uint32_t seen = beats_;
    os::nap(kNap);
    if (beats_ != seen || !serve_()) continue;
    while (watching_ && beats_ == seen) {
      if (!serve_()) std::this_thread::yield();
    }
  }
}

}  // namespace strata
