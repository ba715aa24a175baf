// The part of os.h that is the same on every system.
#include "base/os.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

#include "base/failure.h"

namespace strata::os {

std::pair<const uint8_t*, const uint8_t*> whole_pages(const void* begin, const void* end) {
  static const uintptr_t page = page_bytes();
  auto down = [](uintptr_t address) { return reinterpret_cast<const uint8_t*>(address / page * page); };
  return {down(reinterpret_cast<uintptr_t>(begin)), down(reinterpret_cast<uintptr_t>(end) + page - 1)};
}

void* load_symbol(const std::string& library, const char* symbol) {
  const std::string path =
      is_path(library) ? library : own_folder() + "libstrata-" + library + kLibrarySuffix;
  std::string problem = path + ": no such file";
  void* handle = load_library(path, problem);
  if (!handle) fail(STRATA_BACKEND_FAILED, "cannot load a backend: ", problem);
  void* found = find_symbol(handle, symbol);
  if (!found) fail(STRATA_BACKEND_FAILED, path, " does not export ", symbol);
  return found;
}

std::vector<std::string> cpu_builds() {
  std::vector<std::string> builds;
#if defined(__x86_64__)
  unsigned a, b, features = 0, d;
  __get_cpuid(1, &a, &b, &features, &d);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi") &&
      __builtin_cpu_supports("bmi2") && (features & bit_F16C)) {
    if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq")) {
      builds.push_back("avx512");
    }
    if (__get_cpuid_count(7, 1, &a, &b, &features, &d) && (a & bit_AVXVNNI)) builds.push_back("avxvnni");
    builds.push_back("avx2");
  }
#elif defined(__aarch64__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) builds.push_back("neon");
#endif
  builds.push_back("portable");
  return builds;
}

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace strata::os
