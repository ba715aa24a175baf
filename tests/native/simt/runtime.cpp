#include <condition_variable>
#include <deque>
#include <stdexcept>

#include "simt.h"

namespace simt {
namespace {

thread_local int current_gpu = 0;

size_t shared_bytes_of(int gpu) { return size_t(gpu ? 227 : 64) << 10; }

// A hardware queue, which works strictly in order. As on a GPU, a launch blocks while it is full; it is so
// short that a model of four layers fills it. Copies do not count, as the engine bounds those itself.
class Queue {
 public:
  static constexpr size_t kDepth = 64;

  ~Queue() {
    push(nullptr);
    worker_.join();
  }

  void push(Task task, bool launch = false) {
    std::unique_lock lock(mutex_);
    drained_.wait(lock, [&] { return launches_ + launch <= kDepth; });
    tasks_.emplace_back(std::move(task), launch);
    launches_ += launch;
    changed_.notify_one();
  }

 private:
  void serve() {
    for (std::unique_lock lock(mutex_);; lock.lock()) {
      changed_.wait(lock, [&] { return !tasks_.empty(); });
      const auto [task, launch] = std::move(tasks_.front());
      tasks_.pop_front();
      launches_ -= launch;
      drained_.notify_all();
      lock.unlock();
      if (!task) return;
      task();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_, drained_;
  std::deque<std::pair<Task, bool>> tasks_;  // an empty one ends the thread
  size_t launches_ = 0;
  std::thread worker_{&Queue::serve, this};
};

std::shared_ptr<Queue> queue_of(int gpu, int priority) {
  static std::mutex mutex;
  static std::weak_ptr<Queue> by_priority[2];
  if (gpu) return std::make_shared<Queue>();
  const std::lock_guard lock(mutex);
  std::weak_ptr<Queue>& shared = by_priority[priority != 0];
  std::shared_ptr<Queue> queue = shared.lock();
  if (!queue) shared = queue = std::make_shared<Queue>();
  return queue;
}

}  // namespace

struct Stream {
  const std::shared_ptr<Queue> queue;
};

void submit(Stream* stream, Task task, bool launch) { stream->queue->push(std::move(task), launch); }

void check_shared(size_t bytes) {
  if (bytes > shared_bytes_of(current_gpu)) throw std::length_error("a launch needs too much shared memory");
}

}  // namespace simt

hipError_t hipGetDevice(int* index) {
  *index = simt::current_gpu;
  return hipSuccess;
}
hipError_t hipSetDevice(int index) {
  simt::current_gpu = index;
  return hipSuccess;
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t* gpu, int index) {
  *gpu = {"SIMT shim", "emulated", simt::shared_bytes_of(index), 2, warpSize, 0};
  return hipSuccess;
}

hipError_t hipMalloc(void** memory, size_t bytes) {
  if (posix_memalign(memory, 256, bytes)) return hipErrorOutOfMemory;
  std::memset(*memory, 0xff, std::min<size_t>(bytes, 4 << 20));
  return hipSuccess;
}

hipError_t hipFree(void* memory) {
  std::free(memory);
  return hipSuccess;
}

hipError_t hipMemcpyAsync(void* to, const void* from, size_t bytes, int, hipStream_t stream) {
  simt::submit(stream, [=] { std::memcpy(to, from, bytes); });
  return hipSuccess;
}

hipError_t hipMemsetAsync(void* to, int value, size_t bytes, hipStream_t stream) {
  simt::submit(stream, [=] { std::memset(to, value, bytes); });
  return hipSuccess;
}

hipError_t hipStreamCreateWithPriority(hipStream_t* stream, int, int priority) {
  *stream = new simt::Stream{simt::queue_of(simt::current_gpu, priority)};
  return hipSuccess;
}

hipError_t hipStreamDestroy(hipStream_t stream) {
  hipStreamSynchronize(stream);
  delete stream;
  return hipSuccess;
}

hipError_t hipStreamSynchronize(hipStream_t stream) {
  std::shared_future<void> event;
  hipEventRecord(&event, stream);
  return hipEventSynchronize(&event);
}

hipError_t hipEventCreateWithFlags(hipEvent_t* event, int) {
  *event = new std::shared_future<void>;
  return hipSuccess;
}

hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
  const auto reached = std::make_shared<std::promise<void>>();
  *event = reached->get_future();
  simt::submit(stream, [reached] { reached->set_value(); });
  return hipSuccess;
}

hipError_t hipEventQuery(hipEvent_t event) {
  // The short sleep leaves the core to the stream's thread.
  return event->wait_for(std::chrono::microseconds(50)) == std::future_status::ready ? hipSuccess
                                                                                     : hipErrorNotReady;
}

hipError_t hipEventSynchronize(hipEvent_t event) {
  if (event->valid()) event->wait();
  return hipSuccess;
}

hipError_t hipGraphAddKernelNode(hipGraphNode_t* node, hipGraph_t graph, const hipGraphNode_t*, size_t,
                                 const hipKernelNodeParams* parameters) {
  simt::check_shared(parameters->sharedMemBytes);
  graph->nodes.push_back([p = *parameters, thread = parameters->func(parameters->kernelParams)] {
    simt::run(p.gridDim, p.blockDim, p.sharedMemBytes, thread);
  });
  *node = graph;
  return hipSuccess;
}

hipError_t hipGraphLaunch(hipGraphExec_t graph, hipStream_t stream) {
  simt::submit(stream, [kernels = graph->nodes] {
    for (const simt::Task& kernel : kernels) kernel();
  });
  return hipSuccess;
}
