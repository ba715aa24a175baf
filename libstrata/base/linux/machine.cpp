// machine.h on Linux.
#include "base/machine.h"

#include <dirent.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <map>
#include <memory>
#include <set>

#include "base/failure.h"

namespace strata::os {
namespace {

constexpr long kDefaultPolicy = 0, kInterleavePolicy = 3;  // of set_mempolicy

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

// A list such as 0-3,8.
std::set<int> read_list(const std::string& path) {
  std::ifstream file(path);
  std::set<int> numbers;
  for (int first, last; file >> first; file.ignore()) {
    last = first;
    if (file.peek() == '-') file.ignore() >> last;
    for (int number = first; number <= std::min(last, CPU_SETSIZE - 1); ++number) numbers.insert(number);
  }
  return numbers;
}

std::vector<std::string> names_in(const std::string& path, const std::string& prefix) {
  std::vector<std::string> names;
  const std::unique_ptr<DIR, int (*)(DIR*)> folder(opendir(path.c_str()), closedir);
  while (const dirent* entry = folder ? readdir(folder.get()) : nullptr) {
    if (std::string(entry->d_name).starts_with(prefix)) names.push_back(entry->d_name);
  }
  return names;
}

std::string cpu_file(int cpu, const char* name) {
  return text("/sys/devices/system/cpu/cpu", cpu, "/", name);
}

std::set<int> affinity() {
  std::set<int> cpus;
  cpu_set_t allowed;
  const bool known = sched_getaffinity(0, sizeof allowed, &allowed) == 0;
  const long count = known ? CPU_SETSIZE : sysconf(_SC_NPROCESSORS_ONLN);
  for (int cpu = 0; cpu < count; ++cpu) {
    if (!known || CPU_ISSET(cpu, &allowed)) cpus.insert(cpu);
  }
  return cpus;
}

// Intel lists its efficiency cores. On Arm they are those with less than half of the largest capacity.
std::set<int> fastest_of(const std::set<int>& allowed) {
  const std::set<int> atoms = read_list("/sys/devices/cpu_atom/cpus");
  std::map<int, double> capacities;
  double largest = 0;
  for (int cpu : allowed) {
    for (double capacity : read_numbers(cpu_file(cpu, "cpu_capacity"))) capacities[cpu] = capacity;
    largest = std::max(largest, capacities[cpu]);
  }
  std::set<int> fast = allowed;
  std::erase_if(fast, [&](int cpu) { return atoms.contains(cpu) || capacities[cpu] < largest / 2; });
  return fast;
}

std::map<int, std::set<int>> by_node(const std::set<int>& cpus) {
  std::map<int, std::set<int>> nodes;
  for (int node : read_list("/sys/devices/system/node/online")) {
    for (int cpu : read_list(text("/sys/devices/system/node/node", node, "/cpulist"))) {
      if (cpus.contains(cpu)) nodes[node].insert(cpu);
    }
  }
  if (nodes.empty()) nodes[0] = cpus;
  return nodes;
}

std::string pci_folder(std::string address) {
  for (char& digit : address) digit = digit >= 'A' && digit <= 'F' ? char(digit - 'A' + 'a') : digit;
  return "/sys/bus/pci/devices/" + address;
}

}  // namespace

std::vector<Cpu> allowed_cpus() {
  const std::set<int> allowed = affinity(), fast = fastest_of(allowed);
  std::map<int, int> node_of;
  for (const auto& [node, cpus] : by_node(allowed)) {
    for (int cpu : cpus) node_of[cpu] = node;
  }
  std::vector<Cpu> cpus;
  for (int cpu : allowed) {
    const auto siblings = read_numbers(cpu_file(cpu, "topology/thread_siblings_list"));
    cpus.push_back({cpu, siblings.empty() ? cpu : int(siblings[0]), node_of[cpu], fast.contains(cpu)});
  }
  return cpus;
}

double cpu_quota() {
  double cpus = INFINITY;
  for (const std::string& folder : cgroup_folders("cpu")) {
    std::vector<double> quota;  // and its period
    for (const char* name : {"/cpu.max", "/cpu.cfs_quota_us", "/cpu.cfs_period_us"}) {
      for (double number : read_numbers(folder + name)) quota.push_back(number);
    }
    if (quota.size() == 2 && quota[0] > 0 && quota[1] > 0) cpus = std::min(cpus, quota[0] / quota[1]);
  }
  return cpus;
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

std::optional<uint64_t> free_commit() { return {}; }

void keep_to(const std::vector<int>& cpus) {
  if (cpus.empty()) return;
  cpu_set_t set;
  CPU_ZERO(&set);
  for (int cpu : cpus) CPU_SET(cpu, &set);
  sched_setaffinity(0, sizeof set, &set);  // if it is refused, only speed is lost
}

InterleavedMemory::InterleavedMemory() {
  const auto nodes = by_node(affinity());
  int policy = 0;
  if (nodes.size() == 1 || syscall(SYS_get_mempolicy, &policy, nullptr, 0L, nullptr, 0L)) return;
  if (policy != kDefaultPolicy) return;
  uint64_t mask[CPU_SETSIZE / 64] = {};
  for (const auto& [node, cpus] : nodes) mask[node / 64] |= uint64_t(1) << node % 64;
  active_ = syscall(SYS_set_mempolicy, kInterleavePolicy, mask, long(CPU_SETSIZE)) == 0;
}

InterleavedMemory::~InterleavedMemory() {
  if (active_) syscall(SYS_set_mempolicy, kDefaultPolicy, nullptr, 0L);
}

struct Adapter::State {
  const std::string folder;
  const bool has_watchdog;
};

Adapter::Adapter(const GpuIdentity& gpu)
    : state_(std::make_shared<State>(State{pci_folder(gpu.pci_address), gpu.has_watchdog})) {}

// Only AMD's driver tells it.
std::optional<uint64_t> Adapter::free_memory() const {
  const auto total = read_numbers(state_->folder + "/mem_info_vram_total");
  const auto used = read_numbers(state_->folder + "/mem_info_vram_used");
  if (total.empty() || used.empty()) return {};
  return uint64_t(std::max(total[0] - used[0], 0.0));
}

std::optional<uint64_t> Adapter::pinnable_memory() const { return {}; }

bool Adapter::drives_a_display() const {
  if (state_->has_watchdog) return true;
  const std::string cards = state_->folder + "/drm/";
  for (const std::string& card : names_in(cards, "card")) {
    for (const std::string& connector : names_in(cards + card, card + "-")) {
      std::string status;
      std::ifstream(cards + card + "/" + connector + "/status") >> status;
      if (status == "connected") return true;
    }
  }
  return false;
}

}  // namespace strata::os
