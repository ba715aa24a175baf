// The stand-in runtime's GPUs and queues.
#include <condition_variable>
#include <cstdio>
#include <deque>
#include <stdexcept>

#include "gpu/vendor/runtime.h"

namespace simt {
namespace {

constexpr size_t kChunkBytes = 1 << 20, kChunks = 4;  // of the ring for pageable memory

thread_local int current = 0;
std::shared_mutex driver;

size_t shared_bytes_of(int gpu) { return size_t(gpu ? 227 : 64) << 10; }

// A hardware queue, which works strictly in order, so that an event holds back all that follows it. As on a
// GPU, a launch blocks while it is full; it is so short that a model of four layers fills it. Copies do not
// count, as the engine bounds those itself.
class Queue {
 public:
  static constexpr size_t kDepth = 64;

  Queue() { ++observed[kHardwareQueues]; }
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

  std::atomic<const Stream*> last_copier = nullptr;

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

std::mutex queues_mutex;
std::vector<std::weak_ptr<Queue>> queues;

std::shared_ptr<Queue> queue_of(int gpu, int priority) {
  static std::weak_ptr<Queue> by_priority[2];
  const std::lock_guard lock(queues_mutex);
  std::weak_ptr<Queue> own;
  std::weak_ptr<Queue>& slot = gpu ? own : by_priority[priority != 0];
  std::shared_ptr<Queue> queue = slot.lock();
  if (queue) return queue;
  slot = queue = std::make_shared<Queue>();
  std::erase_if(queues, [](const auto& each) { return each.expired(); });
  queues.push_back(queue);
  return queue;
}

std::shared_future<void> mark(Queue& queue) {
  const auto reached = std::make_shared<std::promise<void>>();
  std::shared_future<void> event = reached->get_future();
  queue.push([reached] { reached->set_value(); });
  return event;
}

Task kernel_task(const Kernel& kernel, dim3 grid, dim3 block, size_t shared, void** arguments) {
  if (shared > shared_bytes_of(current)) throw std::length_error("a launch needs too much shared memory");
  return [=, thread = kernel(arguments)] { run(grid, block, shared, thread); };
}

}  // namespace

struct Stream {
  const std::shared_ptr<Queue> queue;
  const bool has_priority;
  size_t staged_bytes = 0;
  std::deque<std::shared_future<void>> full_chunks = {};
};

namespace {

// The caller waits until a chunk is free, and so for all that the queue held before that chunk's copies.
void stage(uint8_t* to, const uint8_t* from, size_t bytes, Stream* stream) {
  observed[kStagedTransfers] += stream->has_priority;
  for (size_t done = 0, piece; done < bytes; done += piece) {
    piece = std::min(bytes - done, kChunkBytes - stream->staged_bytes);
    submit(stream, [at = to + done, copy = std::vector(from + done, from + done + piece)] {
      std::memcpy(at, copy.data(), copy.size());
    });
    stream->staged_bytes = (stream->staged_bytes + piece) % kChunkBytes;
    if (stream->staged_bytes == 0) stream->full_chunks.push_back(mark(*stream->queue));
    if (stream->full_chunks.size() < kChunks) continue;
    stream->full_chunks.front().wait();
    stream->full_chunks.pop_front();
  }
}

}  // namespace

int current_gpu() { return current; }
std::shared_lock<std::shared_mutex> enter_driver() { return std::shared_lock(driver); }
std::unique_lock<std::shared_mutex> take_driver() { return std::unique_lock(driver); }

void submit(Stream* stream, Task task, bool launch) {
  const auto inside = enter_driver();
  const Stream* copier = stream->queue->last_copier.exchange(nullptr);
  observed[kBehindCopies] += copier && copier != stream;
  stream->queue->push(std::move(task), launch);
}

void await_idle_gpus() {
  const std::lock_guard lock(queues_mutex);
  for (const auto& each : queues) {
    if (const std::shared_ptr<Queue> queue = each.lock()) mark(*queue).wait();
  }
}

}  // namespace simt

using simt::Place;

void strata::gpu::load_runtime() {}

hipError_t hipGetDevice(int* index) {
  *index = simt::current;
  return hipSuccess;
}
hipError_t hipSetDevice(int index) {
  simt::current = index;
  return hipSuccess;
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t* gpu, int index) {
  *gpu = {.name = "SIMT shim",
          .gcnArchName = index == 0 && (simt::faults & simt::kFirstGpu) ? "gfx1036" : "emulated",
          .sharedMemPerBlock = simt::shared_bytes_of(index),
          .multiProcessorCount = 2,
          .warpSize = warpSize,
          .integrated = 0,
          .kernelExecTimeoutEnabled = 0,
          .hostRegisterReadOnlySupported = index == 1 && !(simt::faults & simt::kReadOnlyPins),
          .canUseHostPointerForRegisteredMem = index == 1 && !(simt::faults & simt::kOneAddress),
          .luid = {char(1 + index)}};
  return hipSuccess;
}

hipError_t hipDeviceGetPCIBusId(char* address, int room, int index) {
  std::snprintf(address, room, "FFFF:%02X:00.0", 10 + index);
  return hipSuccess;
}

hipError_t hipMemcpyAsync(void* to, const void* from, size_t bytes, int, hipStream_t stream) {
  if (stream->has_priority && (simt::faults & simt::kTransferQueue)) return hipSuccess;
  if (simt::place_of(from) == Place::kPageable) {
    simt::stage(static_cast<uint8_t*>(to), static_cast<const uint8_t*>(from), bytes, stream);
  } else {
    simt::submit(stream, [=] { std::memcpy(to, from, bytes); });
  }
  stream->queue->last_copier = stream;
  return simt::place_of(to) == Place::kPageable ? hipStreamSynchronize(stream) : hipSuccess;
}

// Unlike a single copy, a batch does not translate addresses.
hipError_t hipMemcpyBatchAsync(void* const* to, const void* const* from, const size_t* bytes, size_t count,
                               hipMemcpyAttributes*, size_t*, size_t, hipStream_t stream) {
  ++simt::observed[simt::kBatches];
  for (size_t i = 0; i < count; ++i) {
    if ((simt::faults & simt::kOneAddress) && simt::place_of(from[i]) == Place::kRegistered)
      return hipErrorNotSupported;
    hipMemcpyAsync(to[i], from[i], bytes[i], hipMemcpyDefault, stream);
  }
  return hipSuccess;
}

hipError_t hipMemsetAsync(void* to, int value, size_t bytes, hipStream_t stream) {
  simt::submit(stream, [=] { std::memset(to, value, bytes); });
  return hipSuccess;
}

hipError_t hipStreamCreateWithPriority(hipStream_t* stream, int, int priority) {
  *stream = new simt::Stream{simt::queue_of(simt::current, priority), priority != 0};
  return hipSuccess;
}

hipError_t hipStreamDestroy(hipStream_t stream) {
  hipStreamSynchronize(stream);
  const simt::Stream* own = stream;
  stream->queue->last_copier.compare_exchange_strong(own, nullptr);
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
  const auto inside = simt::enter_driver();
  *event = simt::mark(*stream->queue);
  return hipSuccess;
}

hipError_t hipEventQuery(hipEvent_t event) {
  event->wait_for(std::chrono::microseconds(50));  // leaves the core to the stream's thread
  const auto inside = simt::enter_driver();
  return event->wait_for(std::chrono::seconds(0)) == std::future_status::ready ? hipSuccess
                                                                               : hipErrorNotReady;
}

hipError_t hipEventSynchronize(hipEvent_t event) {
  if (event->valid()) event->wait();
  return hipSuccess;
}

hipError_t hipModuleLaunchKernel(hipFunction_t kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                                 unsigned threads, unsigned, unsigned, unsigned shared, hipStream_t stream,
                                 void** arguments, void**) {
  simt::submit(stream, simt::kernel_task(kernel, {grid_x, grid_y, grid_z}, threads, shared, arguments), true);
  return hipSuccess;
}

hipError_t hipGraphAddKernelNode(hipGraphNode_t* node, hipGraph_t graph, const hipGraphNode_t*, size_t,
                                 const hipKernelNodeParams* p) {
  graph->nodes.push_back(
      simt::kernel_task(p->func, p->gridDim, p->blockDim, p->sharedMemBytes, p->kernelParams));
  *node = graph;
  return hipSuccess;
}

hipError_t hipGraphLaunch(hipGraphExec_t graph, hipStream_t stream) {
  simt::submit(stream, [kernels = graph->nodes] {
    for (const simt::Task& kernel : kernels) kernel();
  });
  return hipSuccess;
}
