// The threads that compute. They spin between the jobs of a step, and sleep when none comes.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "strata_backend.h"

namespace strata {

// Longer than the gaps inside a reply, since waking a thread takes as long as a small op.
constexpr double kSpinSeconds = 1e-3;

class Pool {
 public:
  using Task = void (*)(void* context, uint32_t index, uint32_t thread);

  explicit Pool(uint32_t threads);  // the caller of run() is one of them, and stays where it is
  ~Pool();

  void run(uint32_t count, Task task, void* context);
  strata_host as_host();

 private:
  // Each thread starts on its own range, which keeps its reads sequential, and then helps with the others.
  struct alignas(128) Range {
    std::atomic<uint32_t> next;
    uint32_t end;
  };

  // A job's number, whether it can still be joined, and how many workers are in it. A job waits only for
  // workers that joined, so one that is asleep or descheduled delays nobody.
  static constexpr uint64_t kJob = 1ull << 32, kOpen = 1ull << 31, kJoined = kOpen - 1;

  void serve(uint32_t thread, const std::vector<int>& cpus);
  uint64_t await_job(uint64_t last);
  void work(uint32_t thread);
  void stop();

  std::vector<Range> ranges_;
  std::vector<std::thread> workers_;
  alignas(128) std::atomic<uint64_t> state_{0};
  Task task_ = nullptr;
  void* context_ = nullptr;
  alignas(128) std::atomic<uint32_t> sleepers_{0};
  std::atomic<bool> stopping_{false};
  std::mutex mutex_, running_;
  std::condition_variable wake_;
};

// Calls task(index), which may not throw, on the host's threads.
template <class Task>
void parallel(const strata_host& host, uint32_t count, Task task) {
  host.parallel(
      host.pool, count,
      [](void* context, uint32_t index, uint32_t) { (*static_cast<Task*>(context))(index); }, &task);
}

}  // namespace strata
