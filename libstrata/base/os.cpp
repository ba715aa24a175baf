#include "base/os.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include <algorithm>
#include <cmath>
#include <cstring>
#include <fstream>
#include <set>
#include <system_error>

#include "base/failure.h"

namespace strata::os {
namespace {

// The numbers at the start of a file. The word "max", like a missing file, gives none.
std::vector<double> read_numbers(const std::string& path) {
  std::ifstream file(path);
  std::vector<double> numbers;
  for (int64_t number; file >> number;) numbers.push_back(double(number));
  return numbers;
}

// The folders of this process's cgroups for a controller, in versions 1 and 2, and of their ancestors.
std::vector<std::string> cgroup_folders(const std::string& controller) {
  std::vector<std::string> folders;
  std::ifstream file("/proc/self/cgroup");
  for (std::string id, names, path;
       getline(file, id, ':') && getline(file, names, ':') && getline(file, path);) {
    if (!names.empty() && ("," + names + ",").find("," + controller + ",") == std::string::npos) continue;
    const std::string root = names.empty() ? "/sys/fs/cgroup" : "/sys/fs/cgroup/" + controller;
    for (; path.find('/') != std::string::npos; path.resize(path.rfind('/'))) folders.push_back(root + path);
    folders.push_back(root);
  }
  return folders;
}

}  // namespace

MappedFile map_file(const std::string& path) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  struct stat status{};
  void* data = MAP_FAILED;
  if (descriptor >= 0 && fstat(descriptor, &status) == 0) {
    data = mmap(nullptr, status.st_size, PROT_READ, MAP_SHARED, descriptor, 0);
  }
  const int cause = errno;
  if (data == MAP_FAILED) {
    if (descriptor >= 0) close(descriptor);
    fail(cause == ENOMEM ? STRATA_OUT_OF_MEMORY : STRATA_BAD_MODEL, "cannot map ", path, ": ",
         std::generic_category().message(cause));
  }
  const uint64_t size = status.st_size;
  auto unmap = [=](const uint8_t* start) {
    munmap(const_cast<uint8_t*>(start), size);
    close(descriptor);
  };
  return {{static_cast<const uint8_t*>(data), unmap}, size, descriptor, path};
}

int MappedFile::read(uint64_t offset, uint64_t bytes, void* to) const {
  for (uint64_t done = 0; done < bytes;) {
    const ssize_t count = pread(descriptor, static_cast<uint8_t*>(to) + done, bytes - done, offset + done);
    if (count == 0 || (count < 0 && errno != EINTR)) return count ? errno : ENODATA;
    done += std::max<ssize_t>(count, 0);
  }
  return 0;
}

void MappedFile::expect(uint64_t offset, uint64_t bytes) const {
  posix_fadvise(descriptor, offset, bytes, POSIX_FADV_WILLNEED);
}

std::pair<const uint8_t*, const uint8_t*> whole_pages(const void* begin, const void* end) {
  static const uintptr_t page = sysconf(_SC_PAGESIZE);
  auto down = [](uintptr_t address) { return reinterpret_cast<const uint8_t*>(address / page * page); };
  return {down(reinterpret_cast<uintptr_t>(begin)), down(reinterpret_cast<uintptr_t>(end) + page - 1)};
}

static int advise(const void* begin, uint64_t bytes, int advice) {
  const auto [first, end] = whole_pages(begin, static_cast<const uint8_t*>(begin) + bytes);
  return madvise(const_cast<uint8_t*>(first), end - first, advice) ? errno : 0;
}

void MappedFile::drop(uint64_t offset, uint64_t bytes) const {
  advise(data.get() + offset, bytes, MADV_DONTNEED);
  posix_fadvise(descriptor, offset, bytes, POSIX_FADV_DONTNEED);
}

void expect_pages(const void* begin, uint64_t bytes) {
  constexpr uint64_t kReadAhead = 128
                                  << 10;  // Linux cuts a request to the disk's limit, which may be this low
  for (uint64_t at = 0; at < bytes; at += kReadAhead)
    advise(static_cast<const uint8_t*>(begin) + at, std::min(kReadAhead, bytes - at), MADV_WILLNEED);
}

bool load_pages(const void* begin, uint64_t bytes) {
  constexpr int kPopulateRead = 22;  // Linux before 5.14 refuses it, and so gives no warning
  const int cause = advise(begin, bytes, kPopulateRead);
  return cause != EFAULT && cause != EHWPOISON;
}

#if defined(__SANITIZE_ADDRESS__)  // which guards the heap, and not mappings

void* allocate(uint64_t bytes) {
  void* memory = nullptr;
  return posix_memalign(&memory, 4096, bytes) ? nullptr : std::memset(memory, 0, bytes);
}

void release(void* memory, uint64_t) { std::free(memory); }

#else

void* allocate(uint64_t bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return memory == MAP_FAILED ? nullptr : memory;
}

void release(void* memory, uint64_t bytes) { munmap(memory, bytes); }

#endif

void* load_symbol(const std::string& library, const char* symbol) {
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&load_symbol), &self);
  const std::string own = self.dli_fname ? self.dli_fname : "";
  const std::string path = library.find('/') != library.npos
                               ? library
                               : own.substr(0, own.rfind('/') + 1) + "libstrata-" + library + ".so";
  void* handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!handle) fail(STRATA_BACKEND_FAILED, "cannot load a backend: ", dlerror());
  void* found = dlsym(handle, symbol);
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
    builds.push_back("avx2");
  }
#elif defined(__aarch64__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) builds.push_back("neon");
#endif
  builds.push_back("portable");
  return builds;
}

uint32_t usable_cores() {
  // A second thread on a core adds no memory bandwidth, and its spinning slows the first.
  std::set<int> cores;
  cpu_set_t allowed;
  const bool known = sched_getaffinity(0, sizeof allowed, &allowed) == 0;
  for (int cpu = 0; known && cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    const auto siblings =
        read_numbers(text("/sys/devices/system/cpu/cpu", cpu, "/topology/thread_siblings_list"));
    cores.insert(siblings.empty() ? cpu : int(siblings[0]));
  }
  double count = known ? double(cores.size()) : double(sysconf(_SC_NPROCESSORS_ONLN));
  for (const std::string& folder : cgroup_folders("cpu")) {
    std::vector<double> quota;  // and its period
    for (const char* name : {"/cpu.max", "/cpu.cfs_quota_us", "/cpu.cfs_period_us"}) {
      for (double number : read_numbers(folder + name)) quota.push_back(number);
    }
    if (quota.size() == 2 && quota[0] > 0 && quota[1] > 0)
      count = std::min(count, std::floor(quota[0] / quota[1]));
  }
  return uint32_t(std::max(count, 1.0));
}

uint64_t usable_memory() {
  double bytes = double(sysconf(_SC_PHYS_PAGES)) * double(sysconf(_SC_PAGESIZE));
  for (const std::string& folder : cgroup_folders("memory")) {
    for (const char* name : {"/memory.max", "/memory.limit_in_bytes"}) {
      for (double limit : read_numbers(folder + name)) bytes = std::min(bytes, limit);
    }
  }
  return uint64_t(bytes);
}

uint64_t free_memory() {
  std::ifstream file("/proc/meminfo");
  uint64_t kib = 0;
  for (std::string word; file >> word;) {
    if (word == "MemAvailable:" && file >> kib) return std::min(kib << 10, usable_memory());
  }
  return usable_memory();
}

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

void block_signals() {
  sigset_t blocked;
  sigfillset(&blocked);
  for (int synchronous : {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGPROF}) sigdelset(&blocked, synchronous);
  pthread_sigmask(SIG_BLOCK, &blocked, nullptr);
}

}  // namespace strata::os
