// The machine's cores, memory and GPUs as the operating system describes them, and where threads go on it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace strata::os {

// Performance cores and memory, within this process's affinity and cgroups.
uint32_t usable_cores();
uint64_t usable_memory();
uint64_t free_memory();  // the part of that which other processes leave

// For each of this many threads, the logical CPUs that it should keep to: those of the performance cores of
// one NUMA node. Empty where any will do.
std::vector<std::vector<int>> place_threads(uint32_t count);
void keep_to(const std::vector<int>& cpus);  // for the calling thread

// While it lives, the pages that the calling thread brings in go to each usable NUMA node in turn. Any thread
// may read any weight, so this is what puts all memory channels to work. A policy set by the user stays.
class InterleavedMemory {
 public:
  InterleavedMemory();
  ~InterleavedMemory();
  InterleavedMemory(const InterleavedMemory&) = delete;

 private:
  bool active_ = false;
};

// Of the GPU at a PCI address, such as 0000:03:00.0. Only AMD's driver tells its free memory.
std::optional<uint64_t> free_video_memory(const std::string& address);
bool drives_a_display(const std::string& address);

}  // namespace strata::os
