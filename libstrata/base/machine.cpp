// Where threads go, on every system.
#include "base/machine.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

namespace strata::os {
namespace {

// Every op waits for its slowest thread, so efficiency cores are used only where there are no others.
std::vector<Cpu> preferred(std::vector<Cpu> cpus) {
  if (std::ranges::any_of(cpus, &Cpu::fast)) std::erase_if(cpus, [](const Cpu& cpu) { return !cpu.fast; });
  return cpus;
}

// A second thread on a core adds no memory bandwidth, and its spinning slows the first.
size_t count_cores(const std::vector<Cpu>& cpus) {
  std::set<int> cores;
  for (const Cpu& cpu : cpus) cores.insert(cpu.core);
  return cores.size();
}

}  // namespace

uint32_t usable_cores() {
  const double cores = double(count_cores(preferred(allowed_cpus())));
  return uint32_t(std::max(std::min(cores, std::floor(cpu_quota())), 1.0));
}

// No thread is tied to a single core, since another Model or process would choose the same ones.
std::vector<std::vector<int>> place_threads(uint32_t count) {
  std::vector<std::vector<int>> places(count);
  if (count == 1) return places;
  const std::vector<Cpu> allowed = allowed_cpus(), fast = preferred(allowed);
  std::map<int, std::vector<Cpu>> nodes;
  for (const Cpu& cpu : fast) nodes[cpu.node].push_back(cpu);
  std::vector<int> node_of_core;
  for (const auto& [node, cpus] : nodes) node_of_core.insert(node_of_core.end(), count_cores(cpus), node);
  if (count > node_of_core.size() || (nodes.size() == 1 && fast.size() == allowed.size())) return places;
  for (uint32_t thread = 0; thread < count; ++thread) {
    for (const Cpu& cpu : nodes[node_of_core[thread * node_of_core.size() / count]])
      places[thread].push_back(cpu.number);
  }
  return places;
}

}  // namespace strata::os
