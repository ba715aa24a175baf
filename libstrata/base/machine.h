// The machine's cores, memory and GPUs as the operating system describes them, and where threads go on it.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace strata::os {

struct Cpu {
  int number, core, node;  // logical CPUs of one core have the same `core`
  bool fast;               // it is no efficiency core
};

std::vector<Cpu> allowed_cpus();  // by this process's affinity
double cpu_quota();               // how many of them its cgroup or job may keep busy; infinite if all

// Performance cores and memory, within those limits.
uint32_t usable_cores();
uint64_t usable_memory();
uint64_t free_memory();  // the part of that which other processes leave

// Windows charges private memory, and video memory too, against a limit as soon as it is allocated. Mapped
// files cost none of it. This is what is left, where there is such a limit.
std::optional<uint64_t> free_commit();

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
  [[maybe_unused]] bool active_ = false;
};

// As a vendor's runtime tells it.
struct GpuIdentity {
  std::string pci_address;  // such as 0000:03:00.0
  char luid[8];             // Windows' own number for it
  bool has_watchdog;
};

// What the system knows of a GPU, and the vendor's runtime may not.
class Adapter {
 public:
  explicit Adapter(const GpuIdentity& gpu);

  // What this process may still take of the GPU's memory, and pin of the host's. Empty if it is not known.
  std::optional<uint64_t> free_memory() const;
  std::optional<uint64_t> pinnable_memory() const;
  bool drives_a_display() const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace strata::os
