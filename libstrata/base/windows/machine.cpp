// machine.h on Windows. A logical CPU's number is 64 times its processor group, plus its place in that.
#include "base/machine.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>

#include "base/os.h"
#include "base/windows/api.h"
// After windows.h, which they need.
#include <dxgi1_4.h>
#include <psapi.h>

namespace strata::os {
namespace {

constexpr int kGroupCpus = 64;
constexpr double kWholeMachine = 10000;  // in the units of a job's CPU rate

using Relation = SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX;

void each_relation(LOGICAL_PROCESSOR_RELATIONSHIP kind, auto visit) {
  DWORD bytes = 0;
  GetLogicalProcessorInformationEx(kind, nullptr, &bytes);
  std::vector<uint8_t> buffer(bytes);
  if (!GetLogicalProcessorInformationEx(kind, reinterpret_cast<Relation*>(buffer.data()), &bytes)) return;
  for (DWORD at = 0; at < bytes;) {
    const Relation& relation = *reinterpret_cast<const Relation*>(&buffer[at]);
    visit(relation);
    at += relation.Size;
  }
}

std::vector<int> cpus_in(const GROUP_AFFINITY& group, KAFFINITY allowed = ~KAFFINITY(0)) {
  std::vector<int> cpus;
  for (int bit = 0; bit < kGroupCpus; ++bit) {
    if ((group.Mask & allowed) >> bit & 1) cpus.push_back(group.Group * kGroupCpus + bit);
  }
  return cpus;
}

// Of any group. A process that is held to some CPUs lies in one group, which is that of its threads.
KAFFINITY affinity_in(WORD group) {
  DWORD_PTR own = 0, all = 0;
  GROUP_AFFINITY home{};
  if (!GetProcessAffinityMask(GetCurrentProcess(), &own, &all) || own == all) return ~KAFFINITY(0);
  GetThreadGroupAffinity(GetCurrentThread(), &home);
  return group == home.Group ? own : 0;
}

MEMORYSTATUSEX memory_status() {
  MEMORYSTATUSEX status{};
  status.dwLength = sizeof status;
  GlobalMemoryStatusEx(&status);
  return status;
}

// What the job that this process is in, such as a container's, lets it commit.
uint64_t job_memory() {
  JOBOBJECT_EXTENDED_LIMIT_INFORMATION job{};
  QueryInformationJobObject(nullptr, JobObjectExtendedLimitInformation, &job, sizeof job, nullptr);
  const DWORD limits = job.BasicLimitInformation.LimitFlags;
  return std::min<uint64_t>(limits & JOB_OBJECT_LIMIT_PROCESS_MEMORY ? job.ProcessMemoryLimit : UINT64_MAX,
                            limits & JOB_OBJECT_LIMIT_JOB_MEMORY ? job.JobMemoryLimit : UINT64_MAX);
}

uint64_t less(uint64_t bytes, uint64_t taken) { return bytes - std::min(bytes, taken); }

struct Release {
  void operator()(IUnknown* object) const { object->Release(); }
};
template <class Interface>
using Owned = std::unique_ptr<Interface, Release>;

// DXGI is loaded by name, so that a process without a GPU never loads it.
Owned<IDXGIAdapter3> find_adapter(LUID luid) {
  std::string problem;
  void* library = load_library("dxgi.dll", problem);
  void* create = library ? find_symbol(library, "CreateDXGIFactory1") : nullptr;
  IDXGIFactory4* factory = nullptr;
  if (!create || FAILED(reinterpret_cast<decltype(&CreateDXGIFactory1)>(create)(IID_PPV_ARGS(&factory))))
    return {};
  const Owned<IDXGIFactory4> owned(factory);
  IDXGIAdapter3* adapter = nullptr;
  if (FAILED(factory->EnumAdapterByLuid(luid, IID_PPV_ARGS(&adapter)))) return {};
  return Owned<IDXGIAdapter3>(adapter);
}

std::optional<uint64_t> left_of_budget(IDXGIAdapter3* adapter, DXGI_MEMORY_SEGMENT_GROUP memory) {
  DXGI_QUERY_VIDEO_MEMORY_INFO info{};
  if (!adapter || FAILED(adapter->QueryVideoMemoryInfo(0, memory, &info)) || !info.Budget) return {};
  return less(info.Budget, info.CurrentUsage);
}

}  // namespace

std::vector<Cpu> allowed_cpus() {
  std::map<int, int> node_of;
  each_relation(RelationNumaNode, [&](const Relation& node) {
    for (int cpu : cpus_in(node.NumaNode.GroupMask)) node_of[cpu] = int(node.NumaNode.NodeNumber);
  });
  std::vector<Cpu> cpus;
  std::map<int, BYTE> class_of;  // a higher one is faster
  BYTE highest = 0;
  each_relation(RelationProcessorCore, [&](const Relation& core) {
    const GROUP_AFFINITY& group = core.Processor.GroupMask[0];
    const std::vector<int> siblings = cpus_in(group, affinity_in(group.Group));
    for (int cpu : siblings) {
      // A thread keeps to one group, so each group of a large node counts as a node.
      cpus.push_back({cpu, siblings[0], node_of[cpu] << 8 | group.Group, true});
      class_of[cpu] = core.Processor.EfficiencyClass;
      highest = std::max(highest, core.Processor.EfficiencyClass);
    }
  });
  for (Cpu& cpu : cpus) cpu.fast = class_of[cpu.number] == highest;
  return cpus;
}

double cpu_quota() {
  JOBOBJECT_CPU_RATE_CONTROL_INFORMATION rate{};
  QueryInformationJobObject(nullptr, JobObjectCpuRateControlInformation, &rate, sizeof rate, nullptr);
  constexpr DWORD kCapped = JOB_OBJECT_CPU_RATE_CONTROL_ENABLE | JOB_OBJECT_CPU_RATE_CONTROL_HARD_CAP;
  if ((rate.ControlFlags & kCapped) != kCapped) return INFINITY;
  return double(rate.CpuRate) * GetActiveProcessorCount(ALL_PROCESSOR_GROUPS) / kWholeMachine;
}

uint64_t usable_memory() { return std::min<uint64_t>(memory_status().ullTotalPhys, job_memory()); }

uint64_t free_memory() { return std::min<uint64_t>(memory_status().ullAvailPhys, usable_memory()); }

// The page file may yet grow, but an allocation can fail while it does.
std::optional<uint64_t> free_commit() {
  PROCESS_MEMORY_COUNTERS own{};
  K32GetProcessMemoryInfo(GetCurrentProcess(), &own, sizeof own);
  return std::min<uint64_t>(memory_status().ullAvailPageFile, less(job_memory(), own.PagefileUsage));
}

void keep_to(const std::vector<int>& cpus) {
  if (cpus.empty()) return;
  GROUP_AFFINITY group{};
  group.Group = WORD(cpus[0] / kGroupCpus);
  for (int cpu : cpus) group.Mask |= KAFFINITY(1) << cpu % kGroupCpus;
  SetThreadGroupAffinity(GetCurrentThread(), &group, nullptr);  // if it is refused, only speed is lost
}

// Windows has no such policy. A page goes to the node of the thread that first reads it.
InterleavedMemory::InterleavedMemory() = default;
InterleavedMemory::~InterleavedMemory() = default;

struct Adapter::State {
  const Owned<IDXGIAdapter3> adapter;  // null for a GPU whose driver is not a display's
  const bool has_watchdog;
};

Adapter::Adapter(const GpuIdentity& gpu) {
  LUID luid;
  std::memcpy(&luid, gpu.luid, sizeof luid);
  state_.reset(new State{find_adapter(luid), gpu.has_watchdog});
}

std::optional<uint64_t> Adapter::free_memory() const {
  return left_of_budget(state_->adapter.get(), DXGI_MEMORY_SEGMENT_GROUP_LOCAL);
}

std::optional<uint64_t> Adapter::pinnable_memory() const {
  return left_of_budget(state_->adapter.get(), DXGI_MEMORY_SEGMENT_GROUP_NON_LOCAL);
}

// Every GPU that could drive one has a watchdog, so that is only a last resort.
bool Adapter::drives_a_display() const {
  if (!state_->adapter) return state_->has_watchdog;
  IDXGIOutput* output = nullptr;
  if (FAILED(state_->adapter->EnumOutputs(0, &output))) return false;
  output->Release();
  return true;
}

}  // namespace strata::os
