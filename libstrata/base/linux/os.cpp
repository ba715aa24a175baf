// os.h on Linux.
#include "base/os.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <system_error>
#include <thread>

#include "base/failure.h"

namespace strata::os {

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
    const ssize_t count = pread(int(handle), static_cast<uint8_t*>(to) + done, bytes - done, offset + done);
    if (count == 0 || (count < 0 && errno != EINTR)) return count ? errno : ENODATA;
    done += std::max<ssize_t>(count, 0);
  }
  return 0;
}

void MappedFile::expect(uint64_t offset, uint64_t bytes) const {
  posix_fadvise(int(handle), offset, bytes, POSIX_FADV_WILLNEED);
}

uint64_t page_bytes() { return sysconf(_SC_PAGESIZE); }

static int advise(const void* begin, uint64_t bytes, int advice) {
  const auto [first, end] = whole_pages(begin, static_cast<const uint8_t*>(begin) + bytes);
  return madvise(const_cast<uint8_t*>(first), end - first, advice) ? errno : 0;
}

void expect_pages(const void* begin, uint64_t bytes) { advise(begin, bytes, MADV_WILLNEED); }
void drop_pages(const void* begin, uint64_t bytes) { advise(begin, bytes, MADV_DONTNEED); }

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

std::shared_ptr<void> allocate_resident(uint64_t bytes) {
  constexpr uint64_t kThreads = 8;  // one clears about 1.5 GB of pages a second
  void* const begin = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (begin == MAP_FAILED) return nullptr;
  const std::shared_ptr<void> memory(begin, [=](void* done) { munmap(done, bytes); });
  advise(begin, bytes, MADV_DONTFORK);  // or a fork would copy them all, once they are pinned
  std::vector<std::jthread> threads;
  for (uint64_t i = 0; i < kThreads; ++i) {
    threads.emplace_back([=, page = page_bytes()] {
      block_signals();
      for (uint64_t at = bytes * i / kThreads; at < bytes * (i + 1) / kThreads; at += page)
        static_cast<volatile uint8_t*>(begin)[at] = 0;
    });
  }
  return memory;
}

const char* const kLibrarySuffix = ".so";

bool is_path(const std::string& name) { return name.find('/') != name.npos; }

std::string own_folder() {
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&own_folder), &self);
  const std::string path = self.dli_fname ? self.dli_fname : "";
  return path.substr(0, path.rfind('/') + 1);
}

void* loaded_library(const std::string& name) { return dlopen(name.c_str(), RTLD_NOW | RTLD_NOLOAD); }

void* load_library(const std::string& name, std::string& problem) {
  if (void* library = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL)) return library;
  const std::string cause = dlerror();
  if (!cause.starts_with(name + ": cannot open")) problem = cause;
  return nullptr;
}

void* find_symbol(void* library, const char* symbol) { return dlsym(library, symbol); }

std::vector<std::string> hip_runtime_names() { return {"libamdhip64.so.7", "libamdhip64.so.6"}; }

std::vector<std::string> hip_runtime_folders() {
  std::vector<std::string> folders;
  if (const char* rocm = std::getenv("ROCM_PATH"); rocm && *rocm) folders.push_back(text(rocm, "/lib/"));
  folders.insert(folders.end(), {own_folder() + "../_rocm_sdk_core/lib/", "", "/opt/rocm/lib/"});
  return folders;
}

void nap(std::chrono::microseconds time) { std::this_thread::sleep_for(time); }

void around_fork(void (*before)(), void (*in_parent)(), void (*in_child)()) {
  pthread_atfork(before, in_parent, in_child);
}

void block_signals() {
  sigset_t blocked;
  sigfillset(&blocked);
  for (int synchronous : {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGPROF}) sigdelset(&blocked, synchronous);
  pthread_sigmask(SIG_BLOCK, &blocked, nullptr);
}

}  // namespace strata::os
