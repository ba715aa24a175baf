#include <condition_variable>
#include <deque>
#include <stdexcept>

#include "simt.h"

namespace simt {
namespace {

thread_local int current_card = 0;

size_t shared_bytes_of(int card) { return size_t(card ? 227 : 64) << 10; }

}  // namespace

struct Stream {
  void serve() {
    for (std::unique_lock lock(mutex);; lock.lock()) {
      changed.wait(lock, [&] { return !tasks.empty(); });
      const Task task = std::move(tasks.front());
      tasks.pop_front(), lock.unlock();
      if (!task) return;
      task();
    }
  }

  Graph* capture = nullptr;
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<Task> tasks;  // an empty one ends the thread
  std::thread worker{&Stream::serve, this};
};

void submit(Stream* stream, Task task) {
  if (stream->capture) return stream->capture->push_back(std::move(task));
  const std::lock_guard lock(stream->mutex);
  stream->tasks.push_back(std::move(task));
  stream->changed.notify_one();
}

void check_shared(size_t bytes) {
  if (bytes > shared_bytes_of(current_card)) throw std::length_error("a launch needs too much shared memory");
}

}  // namespace simt

hipError_t hipGetDevice(int* index) { return *index = simt::current_card, hipSuccess; }
hipError_t hipSetDevice(int index) { return simt::current_card = index, hipSuccess; }

hipError_t hipGetDeviceProperties(hipDeviceProp_t* card, int index) {
  return *card = {"SIMT shim", "emulated", simt::shared_bytes_of(index), 2, warpSize, 0}, hipSuccess;
}

hipError_t hipMalloc(void** memory, size_t bytes) {
  if (posix_memalign(memory, 256, bytes)) return hipErrorOutOfMemory;
  std::memset(*memory, 0xff, std::min<size_t>(bytes, 4 << 20));
  return hipSuccess;
}

hipError_t hipFree(void* memory) { return std::free(memory), hipSuccess; }

hipError_t hipMemcpyAsync(void* to, const void* from, size_t bytes, int, hipStream_t stream) {
  return simt::submit(stream, [=] { std::memcpy(to, from, bytes); }), hipSuccess;
}

hipError_t hipMemsetAsync(void* to, int value, size_t bytes, hipStream_t stream) {
  return simt::submit(stream, [=] { std::memset(to, value, bytes); }), hipSuccess;
}

hipError_t hipStreamCreateWithFlags(hipStream_t* stream, int) {
  return *stream = new simt::Stream, hipSuccess;
}

hipError_t hipStreamDestroy(hipStream_t stream) {
  simt::submit(stream, nullptr);
  stream->worker.join();
  return delete stream, hipSuccess;
}

hipError_t hipStreamSynchronize(hipStream_t stream) {
  std::shared_future<void> event;
  return hipEventRecord(&event, stream), hipEventSynchronize(&event);
}

hipError_t hipEventCreateWithFlags(hipEvent_t* event, int) {
  return *event = new std::shared_future<void>, hipSuccess;
}

hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
  const auto reached = std::make_shared<std::promise<void>>();
  *event = reached->get_future();
  return simt::submit(stream, [reached] { reached->set_value(); }), hipSuccess;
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

hipError_t hipStreamBeginCapture(hipStream_t stream, int) {
  return stream->capture = new simt::Graph, hipSuccess;
}

hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t* graph) {
  return *graph = stream->capture, stream->capture = nullptr, hipSuccess;
}

hipError_t hipGraphLaunch(hipGraphExec_t graph, hipStream_t stream) {
  for (const simt::Task& kernel : *graph) simt::submit(stream, kernel);
  return hipSuccess;
}
