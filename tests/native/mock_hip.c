/* Stands in for libamdhip64, and computes nothing. It checks that the HIP backend loads its kernels as the
 * real one demands. GPU 0 is a Ryzen's own, and GPU 1 an RX 7900 XTX. .ci/load_hip.py adds the other
 * functions. */
#include <hip/hip_runtime_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "contains.h"

static const char* const targets[] = {"gfx1036", "gfx1100"};
static const char bundle_magic[] = "__CLANG_OFFLOAD_BUNDLE__";
enum { ELF_ABI_VERSION = 8, CODE_OBJECT_5 = 3 };

static _Thread_local int current;
int mock_launches, mock_nodes;

struct ihipModule_t {
  const char* code;
  size_t bytes;
  int gpu;
};

const char* hipGetErrorString(hipError_t error) { return "an error of the mock"; }
hipError_t hipGetDeviceCount(int* count) { return *count = 2, hipSuccess; }
hipError_t hipGetDevice(int* index) { return *index = current, hipSuccess; }
hipError_t hipSetDevice(int index) { return current = index, hipSuccess; }
hipError_t hipRuntimeGetVersion(int* version) { return *version = MAJOR * 10000000, hipSuccess; }
hipError_t hipMemGetInfo(size_t* left, size_t* all) { return *left = *all = 1ull << 32, hipSuccess; }
hipError_t hipMalloc(void** memory, size_t bytes) { return *memory = calloc(bytes, 1), hipSuccess; }
hipError_t hipHostMalloc(void** memory, size_t bytes, unsigned flags) { return hipMalloc(memory, bytes); }

hipError_t hipGetDevicePropertiesR0600(hipDeviceProp_t* gpu, int index) {
  *gpu = (hipDeviceProp_t){
      .name = "mock", .sharedMemPerBlock = 65536, .multiProcessorCount = 48, .warpSize = 32};
  strcpy(gpu->gcnArchName, targets[index]);
  return hipSuccess;
}

/* After the magic and a count, a bundle lists each entry's offset, size, length of name and name. */
hipError_t hipModuleLoadData(hipModule_t* module, const void* image) {
  if (memcmp(image, bundle_magic, strlen(bundle_magic))) return hipErrorInvalidImage;
  const char* next = (const char*)image + strlen(bundle_magic);
  uint64_t count, entry[3];
  memcpy(&count, next, sizeof count);
  for (next += sizeof count; count--; next += entry[2]) {
    memcpy(entry, next, sizeof entry);
    next += sizeof entry;
    if (!contains(next, entry[2], targets[current], strlen(targets[current]))) continue;
    *module = malloc(sizeof **module);
    **module = (struct ihipModule_t){(const char*)image + entry[0], entry[1], current};
    return (*module)->code[ELF_ABI_VERSION] == CODE_OBJECT_5 ? hipSuccess : hipErrorInvalidImage;
  }
  return hipErrorNoBinaryForGpu;
}

hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name) {
  char descriptor[4096];
  snprintf(descriptor, sizeof descriptor, "%s.kd", name);
  *function = (hipFunction_t)module;
  return contains(module->code, module->bytes, descriptor, strlen(descriptor) + 1) ? hipSuccess
                                                                                   : hipErrorNotFound;
}

static hipError_t on_current_gpu(const void* function) {
  return ((const struct ihipModule_t*)function)->gpu == current ? hipSuccess : hipErrorInvalidDeviceFunction;
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned x, unsigned y, unsigned z, unsigned threads,
                                 unsigned threads_y, unsigned threads_z, unsigned shared, hipStream_t stream,
                                 void** arguments, void** extra) {
  ++mock_launches;
  return on_current_gpu(function);
}

hipError_t hipGraphAddKernelNode(hipGraphNode_t* node, hipGraph_t graph, const hipGraphNode_t* before,
                                 size_t count, const hipKernelNodeParams* parameters) {
  ++mock_nodes;
  return on_current_gpu(parameters->func);
}
