/* Stands in for NVIDIA's runtime on Windows, and computes nothing. It checks that each kernel is registered
 * under a name that its fatbin holds, and that only those are launched. .ci/load_cuda.py adds the other
 * functions. */
#include <cuda_runtime_api.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "contains.h"

enum { WRAPPER_MAGIC = 0x466243b1, MOST_KERNELS = 4096 };
static const uint32_t fatbin_magic = 0xba55ed50;

struct Fatbin {
  uint32_t magic;
  uint16_t version, header_bytes;
  uint64_t bytes;
};
struct Wrapper {
  uint32_t magic, version;
  const struct Fatbin* fatbin;
};

static const void* kernels[MOST_KERNELS];
int mock_kernels, mock_faults, mock_launches, mock_nodes;

const struct Fatbin* __cudaRegisterFatBinary(const struct Wrapper* wrapper) {
  mock_faults += wrapper->magic != WRAPPER_MAGIC || wrapper->fatbin->magic != fatbin_magic;
  return wrapper->fatbin;
}

void __cudaRegisterFunction(const struct Fatbin* fatbin, const void* stub, char* device, const char* name) {
  char section[4096];
  snprintf(section, sizeof section, ".text.%s", name);
  mock_faults += !contains(fatbin, fatbin->header_bytes + fatbin->bytes, section, strlen(section) + 1);
  kernels[mock_kernels++] = stub;
}

static cudaError_t find(const void* stub) {
  for (int i = 0; i < mock_kernels; ++i) {
    if (kernels[i] == stub) return cudaSuccess;
  }
  return cudaErrorInvalidDeviceFunction;
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes* attributes, const void* stub) {
  *attributes = (struct cudaFuncAttributes){.ptxVersion = 90};
  return find(stub);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* stub, void** arguments) {
  ++mock_launches;
  return find(stub);
}

cudaError_t cudaGraphAddKernelNode(cudaGraphNode_t* node, cudaGraph_t graph, const cudaGraphNode_t* before,
                                   size_t count, const struct cudaKernelNodeParams* parameters) {
  ++mock_nodes;
  return find(parameters->func);
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp* gpu, int index) {
  *gpu =
      (struct cudaDeviceProp){.name = "mock", .sharedMemPerBlockOptin = 99 << 10, .multiProcessorCount = 48};
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 1;
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* left, size_t* all) {
  *left = *all = 1ull << 32;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  *memory = calloc(bytes, 1);
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned flags) { return cudaMalloc(memory, bytes); }
const char* cudaGetErrorString(cudaError_t error) { return "an error of the mock"; }
