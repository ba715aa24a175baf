// What the host needs to know of a GPU, and the choices among kernels that were made for it.
#include <algorithm>
#include <cstdlib>

#include "gpu/vendor/runtime.h"

namespace strata::gpu {
namespace {

// ON builds for every GPU in the machine, so the advice loses none that works now.
[[noreturn]] void refuse(const std::string& name, const char* vendor, const char* oldest) {
  fail(STRATA_BACKEND_FAILED, "this build has no code for ", name, ". If it is ", oldest,
       " or later, run `pip install . --config-settings=cmake.define.STRATA_", vendor,
       "=ON` in strata's source");
}

os::GpuIdentity identify(int index, const char (&luid)[8], bool has_watchdog) {
  char address[32] = {};
  if (GPU(DeviceGetPCIBusId)(address, sizeof address, index) != GPU(Success)) (void)GPU(GetLastError)();
  os::GpuIdentity identity{address, {}, has_watchdog};
  std::ranges::copy(luid, identity.luid);
  return identity;
}

#if defined(STRATA_CUDA)

constexpr size_t kAdaSharedBytes = 99 << 10;

__global__ void probe() {}

bool has(cudaDeviceAttr attribute, int index) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, attribute, index), "describing itself");
  return value;
}

Gpu look_at(int index) {
  cudaDeviceProp gpu;
  check(cudaGetDeviceProperties(&gpu, index), "describing itself");
  cudaFuncAttributes code;
  const cudaError_t result = cudaFuncGetAttributes(&code, probe);
  if (result == cudaErrorNoKernelImageForDevice || result == cudaErrorInvalidDeviceFunction) {
    (void)cudaGetLastError();
    refuse(text(gpu.name, " (sm_", gpu.major, gpu.minor, ")"), "CUDA", "Turing");
  }
  check(result, "loading a kernel");
  // Under WSL2 pinned memory has another address on the GPU, and a batch of copies takes the host's for it.
  const bool has_one_address = has(cudaDevAttrCanUseHostPointerForRegisteredMem, index);
  // Ada's code takes Ada's launch shapes wherever it runs, so that another GPU can test and time them.
  const size_t most_shared = code.ptxVersion == 89 ? kAdaSharedBytes : kMostSharedBytes;
  return {.name = gpu.name,
          .shared_bytes = std::min(gpu.sharedMemPerBlockOptin, most_shared),
          .overlaps = code.ptxVersion >= 90,  // code for older GPUs does not wait for its inputs
          .processors = gpu.multiProcessorCount,
          .wave_lanes = 32,
          .integrated = gpu.integrated != 0,
          .byte_tiles = true,
          .warp_groups = code.ptxVersion == 90,
          .cache_bytes = size_t(gpu.l2CacheSize),
          .pins_files = has(cudaDevAttrHostRegisterReadOnlySupported, index),
          .has_one_address = has_one_address,
          .batches_copies = CUDART_VERSION >= 13000 && has_one_address,
          .identity = identify(index, gpu.luid, has(cudaDevAttrKernelExecTimeout, index))};
}

#else

// HIP before 6.2 does not mark them.
bool is_a_processor_s_own(const std::string& target) {
  return target.starts_with("gfx115") || target == "gfx1103" || target == "gfx1033" || target == "gfx1035" ||
         target == "gfx1036";
}

Gpu look_at(int index) {
  hipDeviceProp_t gpu;
  check(hipGetDeviceProperties(&gpu, index), "describing itself");
  int version = 0;
  check(hipRuntimeGetVersion(&version), "describing itself");
  const std::string features = gpu.gcnArchName, target = features.substr(0, features.find(':'));
  const std::string name = std::string(gpu.name) + " (" + target + ", HIP " +
                           std::to_string(version / 10000000) + "." + std::to_string(version / 100000 % 100) +
                           ")";
  // Some runtimes end the process if they are asked for code that is not there.
  if (std::string("," STRATA_TARGETS ",").find("," + target + ",") == std::string::npos)
    refuse(name, "HIP", "RDNA2");
  Gpu found{
      .name = name,
      .shared_bytes = std::min(gpu.sharedMemPerBlock, kMostSharedBytes),
      .overlaps = false,
      .processors = gpu.multiProcessorCount,
      .wave_lanes = gpu.warpSize,
      .integrated = gpu.integrated || is_a_processor_s_own(target),
      // HIP would register a file, but lock nothing: each page that the system took would stop all queues.
      .pins_files = false,
      .identity = identify(index, gpu.luid, gpu.kernelExecTimeoutEnabled)};
#if defined(STRATA_SIMT)  // whose second GPU stands in for NVIDIA's
  found.byte_tiles = index == 1 && gpu.warpSize == 32;
  found.pins_files = gpu.hostRegisterReadOnlySupported;
  found.has_one_address = found.batches_copies = gpu.canUseHostPointerForRegisteredMem;
#endif
  return found;
}

#endif

Choices parse_choices(const std::string& options) {
  Choices choices;
  for (size_t begin = 0, end; begin < options.size(); begin = end + 1) {
    const std::string word =
        options.substr(begin, (end = std::min(options.find(' ', begin), options.size())) - begin);
    auto flag = [&](const char* name, bool& value) {
      value |= word == name;
      return word == name;
    };
    auto number = [&](const std::string& name, int& value, std::initializer_list<int> allowed) {
      return std::ranges::any_of(allowed,
                                 [&](int n) { return word == name + std::to_string(n) && (value = n) != 0; });
    };
    if (!(flag("plain-decode", choices.plain_decode) || flag("plain-prompt", choices.plain_prompt) ||
          flag("plain-attention", choices.plain_attention) || flag("plain-delta", choices.plain_delta) ||
          flag("no-graphs", choices.no_graphs) || flag("whole-sums", choices.whole_sums) ||
          flag("no-pinning", choices.no_pinning) || flag("no-waiting", choices.no_waiting) ||
          flag("one-queue", choices.one_queue) ||
          number("decode-threads=", choices.decode_threads, {128, 256}) ||
          number("dense-teams=", choices.dense_waves, {4, 8, 16}) ||
          number("expert-teams=", choices.expert_waves, {4, 8, 16})))
      throw Failure(STRATA_BACKEND_FAILED, "the GPU backend has no option '" + word + "'");
  }
  return choices;
}

}  // namespace

#if defined(STRATA_CUDA)
void load_runtime() {}  // CUDA's is a part of this library, and finds the driver by name when first called
#endif

Gpu describe_gpu(int index, const char* options) {
  Gpu gpu = look_at(index);
  gpu.choices = parse_choices(options ? options : "");
  return gpu;
}

}  // namespace strata::gpu
