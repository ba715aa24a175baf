// Runs the GPU backend's source on an x86-64 CPU: a fibre for each lane, a block at a time, behind the names
// of the HIP runtime. Barriers and shuffles really wait, fresh memory is poisoned, and blocks take turns at
// running their lanes forwards and backwards, which exposes missing barriers. Card 0 has AMD's 64 KiB of
// shared memory and card 1 a Hopper's, so both sets of launch shapes run.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <vector>

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

struct dim3 {
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  unsigned x, y, z;
};
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace simt {

uint8_t* shared_memory();
void barrier();
uint32_t exchange(uint32_t value, int mask);
void launch(struct Stream* stream, dim3 grid, dim3 block, size_t shared, std::function<void()> kernel);

using Graph = std::vector<std::function<void()>>;
struct Stream {
  Graph* capture = nullptr;
};

}  // namespace simt

inline void __syncthreads() { simt::barrier(); }

template <class T>
T __shfl_xor(T value, int mask, int) {
  return __builtin_bit_cast(T, simt::exchange(__builtin_bit_cast(uint32_t, value), mask));
}

inline uint32_t __funnelshift_r(uint32_t low, uint32_t high, uint32_t shift) {
  return (uint64_t(high) << 32 | low) >> (shift & 31);
}

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selectors) {
  uint32_t picked = 0;
  for (int i = 0; i < 4; ++i)
    picked |= uint32_t((uint64_t(high) << 32 | low) >> 8 * (selectors >> 4 * i & 7) & 255) << 8 * i;
  return picked;
}

inline int atomicAdd(int* at, int value) { return (*at += value) - value; }
inline float rsqrtf(float x) { return 1 / std::sqrt(x); }
inline float __fdividef(float a, float b) { return a / b; }
#define __expf expf

enum hipError_t { hipSuccess, hipErrorNotReady, hipErrorOutOfMemory };
enum hipMemcpyKind { hipMemcpyHostToDevice, hipMemcpyDeviceToHost, hipMemcpyDeviceToDevice };
enum {
  hipStreamNonBlocking,
  hipEventDisableTiming,
  hipStreamCaptureModeRelaxed,
  hipHostMallocMapped,
  hipHostMallocCoherent
};
using hipStream_t = simt::Stream*;
using hipGraph_t = simt::Graph*;
using hipGraphExec_t = simt::Graph*;
using hipEvent_t = void*;
struct hipDeviceProp_t {
  const char* name;
  size_t sharedMemPerBlock;
};

hipError_t hipMalloc(void** memory, size_t bytes);
hipError_t hipFree(void* memory);
inline hipError_t hipHostMalloc(void** memory, size_t bytes, int) { return hipMalloc(memory, bytes); }
inline hipError_t hipHostFree(void* memory) { return hipFree(memory); }
inline hipError_t hipMemGetInfo(size_t* free, size_t* total) {
  return *free = *total = size_t(8) << 30, hipSuccess;
}
inline hipError_t hipMemcpyAsync(void* to, const void* from, size_t bytes, hipMemcpyKind, hipStream_t) {
  return std::memcpy(to, from, bytes), hipSuccess;
}

inline const char* hipGetErrorString(hipError_t) { return "an emulated error"; }
inline hipError_t hipGetLastError() { return hipSuccess; }
inline hipError_t hipGetDeviceCount(int* count) { return *count = 2, hipSuccess; }
inline hipError_t hipGetDevice(int* index) { return *index = 0, hipSuccess; }
inline hipError_t hipSetDevice(int) { return hipSuccess; }
inline hipError_t hipGetDeviceProperties(hipDeviceProp_t* card, int index) {
  return *card = {"SIMT shim", size_t(index ? 227 : 64) << 10}, hipSuccess;
}

inline hipError_t hipStreamCreateWithFlags(hipStream_t* stream, int) {
  return *stream = new simt::Stream, hipSuccess;
}
inline hipError_t hipStreamDestroy(hipStream_t stream) { return delete stream, hipSuccess; }
inline hipError_t hipStreamSynchronize(hipStream_t) { return hipSuccess; }
inline hipError_t hipEventCreateWithFlags(hipEvent_t* event, int) { return *event = nullptr, hipSuccess; }
inline hipError_t hipEventRecord(hipEvent_t, hipStream_t) { return hipSuccess; }
inline hipError_t hipEventQuery(hipEvent_t) { return hipSuccess; }
inline hipError_t hipEventDestroy(hipEvent_t) { return hipSuccess; }

inline hipError_t hipStreamBeginCapture(hipStream_t stream, int) {
  return stream->capture = new simt::Graph, hipSuccess;
}
inline hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t* graph) {
  return *graph = stream->capture, stream->capture = nullptr, hipSuccess;
}
inline hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t* ready, hipGraph_t graph, int) {
  return *ready = new simt::Graph(*graph), hipSuccess;
}
inline hipError_t hipGraphDestroy(hipGraph_t graph) { return delete graph, hipSuccess; }
inline hipError_t hipGraphExecDestroy(hipGraphExec_t graph) { return delete graph, hipSuccess; }
inline hipError_t hipGraphLaunch(hipGraphExec_t graph, hipStream_t) {
  for (const auto& kernel : *graph) kernel();
  return hipSuccess;
}

template <class... Arguments>
void hipLaunchKernelGGL(void (*kernel)(Arguments...), dim3 grid, dim3 block, size_t shared,
                        hipStream_t stream, Arguments... arguments) {
  simt::launch(stream, grid, block, shared, [=] { kernel(arguments...); });
}
