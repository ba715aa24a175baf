#include "base/pool.h"

#include "base/machine.h"
#include "base/os.h"
#include "base/stopwatch.h"

namespace strata {
namespace {

// Gives way now and then, in case the thread that we wait for needs this core.
void spin(uint32_t turn) { turn % 256 == 255 ? std::this_thread::yield() : os::relax(); }

}  // namespace

Pool::Pool(uint32_t threads) : ranges_(threads) {
  const auto places = os::place_threads(threads);
  try {
    for (uint32_t thread = 1; thread < threads; ++thread)
      workers_.emplace_back(&Pool::serve, this, thread, places[thread]);
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

strata_host Pool::as_host() {
  auto parallel = [](void* pool, uint32_t count, Task task, void* context) {
    static_cast<Pool*>(pool)->run(count, task, context);
  };
  strata_host host{};
  host.size = sizeof host;
  host.abi_version = STRATA_ABI_VERSION;
  host.threads = uint32_t(ranges_.size());
  host.pool = this;
  host.parallel = parallel;
  return host;
}

void Pool::stop() {
  stopping_ = true;
  state_ += kJob;
  {
    const std::lock_guard lock(mutex_);
  }
  wake_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void Pool::run(uint32_t count, Task task, void* context) {
  if (count <= 1 || workers_.empty()) {
    for (uint32_t index = 0; index < count; ++index) task(context, index, 0);
    return;
  }
  const std::lock_guard turn(running_);
  const uint64_t threads = ranges_.size();
  for (uint64_t thread = 0; thread < threads; ++thread) {
    ranges_[thread].next.store(uint32_t(count * thread / threads), std::memory_order_relaxed);
    ranges_[thread].end = uint32_t(count * (thread + 1) / threads);
  }
  task_ = task;
  context_ = context;
  state_ += kJob + kOpen;
  if (sleepers_ > 0) {
    {
      const std::lock_guard lock(mutex_);
    }
    wake_.notify_all();
  }
  work(0);
  state_ -= kOpen;
  for (uint32_t turn = 0; state_.load(std::memory_order_acquire) & kJoined; ++turn) spin(turn);
}

void Pool::work(uint32_t thread) {
  for (size_t i = 0; i < ranges_.size(); ++i) {
    Range& range = ranges_[(thread + i) % ranges_.size()];
    while (range.next.load(std::memory_order_relaxed) < range.end) {
      const uint32_t index = range.next.fetch_add(1, std::memory_order_relaxed);
      if (index < range.end) task_(context_, index, thread);
    }
  }
}

uint64_t Pool::await_job(uint64_t last) {
  auto arrived = [&] { return state_ / kJob != last; };
  const Stopwatch stopwatch;
  for (uint32_t turn = 0; !arrived(); ++turn) {
    spin(turn);
    if (turn % 256 == 255 && stopwatch.seconds() > kSpinSeconds) {
      std::unique_lock lock(mutex_);
      ++sleepers_;
      wake_.wait(lock, arrived);
      --sleepers_;
    }
  }
  return state_;
}

void Pool::serve(uint32_t thread, const std::vector<int>& cpus) {
  os::block_signals();
  os::keep_to(cpus);
  for (uint64_t last = 0; !stopping_;) {
    uint64_t state = await_job(last);
    while ((state & kOpen) && !state_.compare_exchange_weak(state, state + 1)) {
    }
    last = state / kJob;
    if (state & kOpen) {
      work(thread);
      --state_;
    }
  }
}

}  // namespace strata
