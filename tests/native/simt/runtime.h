// A stand-in for the HIP runtime, which makes as much trouble as the real ones do.
//
// GPU 0 is a Radeon: it has 64 KiB of shared memory, all its streams of one priority share a hardware queue,
// and it does not count a desktop's memory. GPU 1 is more like NVIDIA's: it has a Hopper's shared memory, a
// queue for each stream, and it pins files and takes copies in batches. On both, a free holds up every other
// call until the GPU is idle, and copies of pageable memory go through a small ring.
#pragma once

#include <future>
#include <shared_mutex>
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

// For the runtime's own sources.
void submit(Stream* stream, Task task, bool launch = false);
void await_idle_gpus();
std::shared_lock<std::shared_mutex> enter_driver();
std::unique_lock<std::shared_mutex> take_driver();
int current_gpu();
enum class Place { kPageable, kDevice, kMapped, kRegistered };
Place place_of(const void* memory);

}  // namespace simt

enum hipError_t { hipSuccess, hipErrorNotReady, hipErrorOutOfMemory, hipErrorNotSupported };
enum { hipMemcpySrcAccessOrderStream, hipMemcpyDefault, hipStreamNonBlocking, hipEventDisableTiming };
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
using hipFunction_t = simt::Kernel;
struct hipMemcpyAttributes {
  int srcAccessOrder;
};
struct hipKernelNodeParams {
  hipFunction_t func;
  dim3 gridDim, blockDim;
  unsigned sharedMemBytes;
  void** kernelParams;
};
struct hipDeviceProp_t {
  const char *name, *gcnArchName;
  size_t sharedMemPerBlock;
  int multiProcessorCount, warpSize, integrated;
  int kernelExecTimeoutEnabled, hostRegisterReadOnlySupported, canUseHostPointerForRegisteredMem;
  char luid[8];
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
hipError_t hipDeviceGetPCIBusId(char* address, int room, int index);

hipError_t hipMalloc(void** memory, size_t bytes);
hipError_t hipFree(void* memory);
hipError_t hipHostMalloc(void** memory, size_t bytes, int);
inline hipError_t hipHostFree(void* memory) { return hipFree(memory); }
hipError_t hipHostRegister(void* memory, size_t bytes, unsigned);
inline hipError_t hipHostUnregister(void* memory) { return hipFree(memory); }
hipError_t hipHostGetDevicePointer(void** on_gpu, void* memory, int);
hipError_t hipMemGetInfo(size_t* free, size_t* total);
hipError_t hipMemcpyBatchAsync(void* const* to, const void* const* from, const size_t* bytes, size_t count,
                               hipMemcpyAttributes*, size_t*, size_t, hipStream_t stream);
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

hipError_t hipModuleLaunchKernel(hipFunction_t kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                                 unsigned threads, unsigned, unsigned, unsigned shared, hipStream_t stream,
                                 void** arguments, void**);
