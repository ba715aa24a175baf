// What the host needs to know of a GPU, and the choices among kernels that were made for it.
#include <algorithm>
#include <cstdlib>

#include "gpu/vendor/runtime.h"

namespace strata::gpu {
namespace {

[[noreturn]] void refuse(const std::string& name, const std::string& vendor, const std::string& target) {
  throw Failure(STRATA_BACKEND_FAILED, "this build has no code for " + name +
                                           ": in strata's source, run `pip install . --config-settings="
                                           "cmake.define.STRATA_" +
                                           vendor + "=" + target + "`");
}

#if defined(STRATA_CUDA)

__global__ void probe() {}

Gpu look_at(int index) {
  cudaDeviceProp gpu;
  check(cudaGetDeviceProperties(&gpu, index), "describing itself");
  cudaFuncAttributes code;
  const cudaError_t result = cudaFuncGetAttributes(&code, probe);
  if (result == cudaErrorNoKernelImageForDevice || result == cudaErrorInvalidDeviceFunction) {
    (void)cudaGetLastError();
    refuse(gpu.name, "CUDA", std::to_string(10 * gpu.major + gpu.minor));
  }
  check(result, "loading a kernel");
  // Code for older GPUs does not wait for its inputs.
  return {gpu.name, gpu.sharedMemPerBlockOptin, code.ptxVersion >= 90, gpu.multiProcessorCount,
          32,       gpu.integrated != 0};
}

#else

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
    refuse(name, "HIP", target);
  return {name,         std::min(gpu.sharedMemPerBlock, kMostSharedBytes),
          false,        gpu.multiProcessorCount,
          gpu.warpSize, gpu.integrated != 0};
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
          number("decode-threads=", choices.decode_threads, {128, 256}) ||
          number("dense-teams=", choices.dense_waves, {4, 8, 16}) ||
          number("expert-teams=", choices.expert_waves, {4, 8, 16})))
      throw Failure(STRATA_BACKEND_FAILED, "the GPU backend has no option '" + word + "'");
  }
  return choices;
}

}  // namespace

Gpu describe_gpu(int index, const char* options) {
  Gpu gpu = look_at(index);
  gpu.choices = parse_choices(options ? options : "");
  return gpu;
}

}  // namespace strata::gpu
