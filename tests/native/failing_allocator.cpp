// Preloaded, it fails one of strata's allocations on request: the first from a place that has not failed yet.
#include <dlfcn.h>
#include <execinfo.h>
#include <sys/mman.h>

#include <atomic>
#include <cerrno>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <new>

namespace {

constexpr int kDepth = 8, kPlaces = 1 << 16;
std::atomic<bool> armed;
std::mutex mutex;
bool failed[kPlaces];

bool must_fail() {
  if (!armed) return false;
  void* frames[kDepth];
  uint64_t place = 0;
  for (int i = 0, count = backtrace(frames, kDepth); i < count; ++i) {
    Dl_info library;
    if (dladdr(frames[i], &library) && std::strstr(library.dli_fname, "/libstrata")) {
      place = (place + (uintptr_t(frames[i]) - uintptr_t(library.dli_fbase))) * 0x9e3779b97f4a7c15;
    }
  }
  const std::lock_guard lock(mutex);
  return place && !failed[place >> 48] && armed.exchange(false) && (failed[place >> 48] = true);
}

}  // namespace

// Returns whether it was still armed.
extern "C" int arm(int on) {
  void* frame;
  backtrace(&frame, 1);  // the first call loads the unwinder
  return armed.exchange(on);
}

void* operator new(size_t size, std::align_val_t alignment) {
  void* memory;
  if (must_fail() || posix_memalign(&memory, size_t(alignment), size ? size : 1)) throw std::bad_alloc();
  return memory;
}

void* operator new(size_t size) { return operator new(size, std::align_val_t(16)); }

extern "C" void* mmap(void* address, size_t size, int protection, int flags, int file, off_t offset) {
  if (must_fail()) {
    errno = ENOMEM;
    return MAP_FAILED;
  }
  return mmap64(address, size, protection, flags, file, offset);
}
