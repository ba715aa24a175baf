// Built as dxgi.dll, this stands in for what Windows says of its GPUs. Its mock_ functions stand in for those
// of kernel32 that describe the machine. A test describes that in the exported variables.
#include <windows.h>
// After windows.h, which it needs.
#include <dxgi1_4.h>

#include <cstdint>

#define EXPORT __declspec(dllexport)

extern "C" {
EXPORT uint64_t ram, commit, job_memory, job_rate;
EXPORT uint64_t fast_cores, slow_cores, nodes, allowed_cpus;  // a fast core has two threads
EXPORT uint64_t video_budget, video_used, pin_budget, displays;
EXPORT uint64_t placed_threads, placed_on;  // what was asked for; the second is a union of masks
}

namespace {

uint64_t cpu_count() { return 2 * fast_cores + slow_cores; }
KAFFINITY mask(uint64_t first, uint64_t count) { return ((KAFFINITY(1) << count) - 1) << first; }

// A COM object with only the methods that are set, at the places that the system's header gives them.
struct Object {
  void** methods = table;
  void* table[64] = {};

  Object() {
    set(&IUnknown::Release, +[](void*) { return 1; });
  }
  template <class Method, class Function>
  void set(Method method, Function* function) {
    // By the Itanium ABI, a pointer to a virtual function begins with its offset in the table, plus one.
    uintptr_t offset;
    memcpy(&offset, &method, sizeof offset);
    table[offset / sizeof(void*)] = reinterpret_cast<void*>(function);
  }
} factory, adapter, output;

HRESULT find_adapter(void*, LUID luid, REFIID kind, void** found) {
  if (kind != __uuidof(IDXGIAdapter3) || luid.HighPart || luid.LowPart < 1 || luid.LowPart > 2)
    return DXGI_ERROR_NOT_FOUND;
  *found = &adapter;
  return S_OK;
}

HRESULT find_output(void*, UINT index, void** found) {
  *found = &output;
  return index < displays ? S_OK : DXGI_ERROR_NOT_FOUND;
}

HRESULT query_memory(void*, UINT, DXGI_MEMORY_SEGMENT_GROUP group, DXGI_QUERY_VIDEO_MEMORY_INFO* info) {
  const bool local = group == DXGI_MEMORY_SEGMENT_GROUP_LOCAL;
  *info = {.Budget = local ? video_budget : pin_budget, .CurrentUsage = local ? video_used : 0};
  return S_OK;
}

}  // namespace

extern "C" {

EXPORT HRESULT mock_CreateDXGIFactory1(REFIID kind, void** made) asm("CreateDXGIFactory1");
HRESULT mock_CreateDXGIFactory1(REFIID kind, void** made) {
  factory.set(&IDXGIFactory4::EnumAdapterByLuid, find_adapter);
  adapter.set(&IDXGIAdapter::EnumOutputs, find_output);
  adapter.set(&IDXGIAdapter3::QueryVideoMemoryInfo, query_memory);
  *made = &factory;
  return kind == __uuidof(IDXGIFactory4) ? S_OK : E_NOINTERFACE;
}

EXPORT BOOL mock_GlobalMemoryStatusEx(MEMORYSTATUSEX* status) {
  status->ullTotalPhys = status->ullAvailPhys = ram;
  status->ullAvailPageFile = commit;
  return TRUE;
}

EXPORT BOOL mock_QueryInformationJobObject(HANDLE, JOBOBJECTINFOCLASS kind, void* answer, DWORD, DWORD*) {
  if (kind == JobObjectExtendedLimitInformation && job_memory) {
    auto* limits = static_cast<JOBOBJECT_EXTENDED_LIMIT_INFORMATION*>(answer);
    limits->BasicLimitInformation.LimitFlags = JOB_OBJECT_LIMIT_JOB_MEMORY;
    limits->JobMemoryLimit = job_memory;
  } else if (kind == JobObjectCpuRateControlInformation && job_rate) {
    auto* rate = static_cast<JOBOBJECT_CPU_RATE_CONTROL_INFORMATION*>(answer);
    rate->ControlFlags = JOB_OBJECT_CPU_RATE_CONTROL_ENABLE | JOB_OBJECT_CPU_RATE_CONTROL_HARD_CAP;
    rate->CpuRate = DWORD(job_rate);
  }
  return job_memory || job_rate;
}

EXPORT BOOL mock_GetLogicalProcessorInformationEx(LOGICAL_PROCESSOR_RELATIONSHIP kind,
                                                  SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX* all,
                                                  DWORD* bytes) {
  const uint64_t count = kind == RelationNumaNode ? nodes : fast_cores + slow_cores;
  *bytes = DWORD(count * sizeof *all);
  for (uint64_t i = 0; all && i < count; ++i) {
    all[i] = {.Relationship = kind, .Size = sizeof *all};
    if (kind == RelationNumaNode) {
      all[i].NumaNode.NodeNumber = DWORD(i);
      all[i].NumaNode.GroupMask.Mask = mask(i * cpu_count() / nodes, cpu_count() / nodes);
    } else {
      all[i].Processor.EfficiencyClass = slow_cores && i < fast_cores;
      all[i].Processor.GroupCount = 1;
      all[i].Processor.GroupMask[0].Mask = i < fast_cores ? mask(2 * i, 2) : mask(fast_cores + i, 1);
    }
  }
  return all != nullptr;
}

EXPORT DWORD mock_GetActiveProcessorCount(WORD) { return DWORD(cpu_count()); }

EXPORT BOOL mock_GetProcessAffinityMask(HANDLE, DWORD_PTR* own, DWORD_PTR* all) {
  *all = mask(0, cpu_count());
  *own = allowed_cpus ? allowed_cpus : *all;
  return TRUE;
}

EXPORT BOOL mock_SetThreadGroupAffinity(HANDLE, const GROUP_AFFINITY* group, GROUP_AFFINITY*) {
  __atomic_fetch_or(&placed_on, group->Mask, __ATOMIC_SEQ_CST);
  __atomic_fetch_add(&placed_threads, 1, __ATOMIC_SEQ_CST);
  return TRUE;
}
}
