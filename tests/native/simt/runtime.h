// A stand-in for the HIP runtime. GPU 0 is as AMD's are set up: it has 64 KiB of shared memory, and all its
// streams of one priority share a hardware queue. GPU 1 has a Hopper's shared memory, and a queue for each
// stream.
#pragma once

#include <future>
#include <tuple>

namespace simt {

struct Stream;
using Task = std::function<void()>;

// Nodes run in the order in which they were added.
struct Graph {
  std::vector<Task> nodes;
  size_t edges = 0;
};

// Any kernel. Called with the addresses of its arguments, it copies them and gives what a thread runs.
struct Kernel : std::function<Task(void**)> {
  Kernel() = default;
  template <class... Arguments>
  Kernel(void (*kernel)(Arguments...))
      : std::function<Task(void**)>([kernel](void** next) {
          return Task([kernel, copies = std::tuple<Arguments...>{*static_cast<Arguments*>(*next++)...}] {
            std::apply(kernel, copies);
          });
        }) {}
};

void submit(Stream* stream, Task task, bool launch = false);
void check_shared(size_t bytes);

}  // namespace simt

enum hipError_t { hipSuccess, hipErrorNotReady, hipErrorOutOfMemory, hipErrorNotSupported };
enum { hipMemcpyDefault, hipStreamNonBlocking, hipEventDisableTiming };
enum {
  hipHostMallocMapped,
  hipHostMallocPortable,
  hipHostMallocCoherent,
  hipHostRegisterMapped,
  hipHostRegisterPortable
};
using hipStream_t = simt::Stream*;
using hipGraph_t = simt::Graph*;
using hipGraphExec_t = simt::Graph*;
using hipGraphNode_t = void*;
using hipEvent_t = std::shared_future<void>*;
struct hipKernelNodeParams {
  simt::Kernel func;
  dim3 gridDim, blockDim;
  unsigned sharedMemBytes;
  void** kernelParams;
};
struct hipDeviceProp_t {
  const char *name, *gcnArchName;
  size_t sharedMemPerBlock;
  int multiProcessorCount, warpSize, integrated;
};

inline const char* hipGetErrorString(hipError_t) { return "an emulated error"; }
inline hipError_t hipGetLastError() { return hipSuccess; }
inline hipError_t hipGetDeviceCount(int* count) {
  *count = 2;
  return hipSuccess;
}
inline hipError_t hipRuntimeGetVersion(int* version) {
  *version = 0;
  return hipSuccess;
}
hipError_t hipGetDevice(int* index);
hipError_t hipSetDevice(int index);
hipError_t hipGetDeviceProperties(hipDeviceProp_t* gpu, int index);

hipError_t hipMalloc(void** memory, size_t bytes);
hipError_t hipFree(void* memory);
inline hipError_t hipHostMalloc(void** memory, size_t bytes, int) { return hipMalloc(memory, bytes); }
inline hipError_t hipHostFree(void* memory) { return hipFree(memory); }
inline hipError_t hipHostRegister(void*, size_t, unsigned) { return hipSuccess; }
inline hipError_t hipHostUnregister(void*) { return hipSuccess; }
inline hipError_t hipHostGetDevicePointer(void** pinned, void* memory, int) {
  *pinned = memory;
  return hipSuccess;
}
inline hipError_t hipMemGetInfo(size_t* free, size_t* total) {
  *free = *total = size_t(8) << 30;
  return hipSuccess;
}
hipError_t hipMemcpyAsync(void* to, const void* from, size_t bytes, int, hipStream_t stream);
hipError_t hipMemsetAsync(void* to, int value, size_t bytes, hipStream_t stream);

hipError_t hipStreamCreateWithPriority(hipStream_t* stream, int, int priority);
hipError_t hipStreamDestroy(hipStream_t stream);
hipError_t hipStreamSynchronize(hipStream_t stream);
hipError_t hipEventCreateWithFlags(hipEvent_t* event, int);
hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream);
hipError_t hipEventQuery(hipEvent_t event);
hipError_t hipEventSynchronize(hipEvent_t event);
inline hipError_t hipEventDestroy(hipEvent_t event) {
  delete event;
  return hipSuccess;
}

inline hipError_t hipGraphCreate(hipGraph_t* graph, int) {
  *graph = new simt::Graph;
  return hipSuccess;
}
hipError_t hipGraphAddKernelNode(hipGraphNode_t* node, hipGraph_t graph, const hipGraphNode_t*, size_t,
                                 const hipKernelNodeParams* parameters);
inline hipError_t hipGraphAddDependencies(hipGraph_t graph, const hipGraphNode_t*, const hipGraphNode_t*,
                                          size_t count) {
  graph->edges += count;
  return hipSuccess;
}
inline hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t* ready, hipGraph_t graph, int) {
  const bool is_a_chain = graph->nodes.empty() || graph->edges + 1 == graph->nodes.size();
  if ((simt::faults & simt::kGraphs) || !is_a_chain) return hipErrorNotSupported;
  *ready = new simt::Graph(*graph);
  return hipSuccess;
}
inline hipError_t hipGraphDestroy(hipGraph_t graph) {
  delete graph;
  return hipSuccess;
}
inline hipError_t hipGraphExecDestroy(hipGraphExec_t graph) {
  delete graph;
  return hipSuccess;
}
hipError_t hipGraphLaunch(hipGraphExec_t graph, hipStream_t stream);

template <class... Arguments>
void hipLaunchKernelGGL(void (*kernel)(Arguments...), dim3 grid, dim3 block, size_t shared,
                        hipStream_t stream, Arguments... arguments) {
  simt::check_shared(shared);
  simt::submit(stream, [=] { simt::run(grid, block, shared, [&] { kernel(arguments...); }); }, true);
}
