// What the engine asks of the operating system and the processor. Each system has a folder here.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace strata::os {

struct MappedFile {
  std::shared_ptr<const uint8_t> data;
  uint64_t size;
  intptr_t handle;  // open for as long as `data` lives
  std::string path;

  // Without the mapping. read() returns 0 or an errno, and expect() starts the disk on a later one.
  int read(uint64_t offset, uint64_t bytes, void* to) const;
  void expect(uint64_t offset, uint64_t bytes) const;
};

MappedFile map_file(const std::string& path);  // paths are UTF-8 on Windows

uint64_t page_bytes();

// On parts of mapped files. Loading returns false where touching them would raise a signal.
std::pair<const uint8_t*, const uint8_t*> whole_pages(const void* begin, const void* end);
void expect_pages(const void* begin, uint64_t bytes);
bool load_pages(const void* begin, uint64_t bytes);
void drop_pages(const void* begin, uint64_t bytes);

// Zeroed pages that take no RAM until touched, and go back to the system when released. Null on failure.
void* allocate(uint64_t bytes);
void release(void* memory, uint64_t bytes);

// Zeroed pages for a driver to pin, which are in RAM already. Null on failure, and on Windows.
std::shared_ptr<void> allocate_resident(uint64_t bytes);

// Libraries are never unloaded, since GPU runtimes leave threads and exit handlers behind. These give null on
// failure. `problem` is set only if the library exists.
void* loaded_library(const std::string& name);  // one that the process already has
void* load_library(const std::string& name, std::string& problem);
void* find_symbol(void* library, const char* symbol);
std::string own_folder();  // of the library that calls this, with its last separator
bool is_path(const std::string& name);
extern const char* const kLibrarySuffix;

// A symbol of a library, given by its path or as the NAME of a libstrata-NAME beside this one.
void* load_symbol(const std::string& library, const char* symbol);

// Where AMD's runtime may be, in the order of trying. The empty folder is the system's own search.
std::vector<std::string> hip_runtime_names();
std::vector<std::string> hip_runtime_folders();

// The builds of the CPU backend that this processor can run, fastest first.
std::vector<std::string> cpu_builds();

// Tells the processor that this thread is spinning.
void relax();

// Sleeps for less than a tick of the system's clock, which on Windows is 16 ms.
void nap(std::chrono::microseconds time);

// None of them is ever called where a process cannot fork.
void around_fork(void (*before)(), void (*in_parent)(), void (*in_child)());

// Keeps the host's signals off the calling thread.
void block_signals();

}  // namespace strata::os
