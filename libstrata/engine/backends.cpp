#include "engine/backends.h"

#include <algorithm>

#include "base/failure.h"
#include "base/machine.h"

namespace strata {
namespace {

constexpr uint32_t kMostThreads = 1024;

std::string choose_build(const char* wanted) {
  const std::vector<std::string> builds = os::cpu_builds();
  if (!wanted) return builds.front();
  if (std::ranges::count(builds, wanted)) return wanted;
  std::string names;
  for (const std::string& build : builds) names += (names.empty() ? "" : ", ") + build;
  fail(STRATA_BACKEND_FAILED, "this processor cannot run the CPU build '", wanted, "'; it can run: ", names);
}

std::vector<Accelerator> load_libraries(std::vector<Accelerator> accelerators, const strata_config& config,
                                        const strata_host& host) {
  require(config.flags < 2 * STRATA_NO_LOGITS, "strata_config has an unknown flag");
  for (size_t i = 0; i < accelerators.size(); ++i) {
    if (!accelerators[i].device) accelerators[i].device = std::make_unique<Device>(config.devices[i], host);
  }
  return accelerators;
}

}  // namespace

Backends::Backends(const strata_config& config, std::vector<Accelerator> given)
    : program(config),
      gives_logits(!(config.flags & STRATA_NO_LOGITS)),
      pool(in_range(config.threads ? config.threads : os::usable_cores(), kMostThreads, "threads")),
      host(pool.as_host()),
      cpu_build(choose_build(config.cpu)),
      ngrams(program, host),
      cpu(strata_device{0, 0, 0, ("cpu-" + cpu_build).c_str(), nullptr, 0, 0, 0, 0, nullptr}, host),
      ngram_reader(ngrams.table()),
      accelerators(load_libraries(std::move(given), config, host)) {}

}  // namespace strata
