#include "base/link.h"

#include <algorithm>
#include <cstring>

#include "base/failure.h"
#include "base/stopwatch.h"

namespace strata {
namespace {

constexpr uint64_t kBytes = 64 << 20;  // milliseconds on the fastest link, so that latency does not count
constexpr int kRounds = 8;             // an idle link runs at a lower rate, and takes a few copies to wake

}  // namespace

strata_link measure_link(const Device& device, uint64_t most_bytes) {
  require(device.has_memory(), "a device that computes in the host's memory has no link");
  const uint64_t bytes = std::clamp<uint64_t>(device.available() / 2, 1, std::min(kBytes, most_bytes));
  const Memory on_host = device.allocate(bytes, STRATA_MAPPED_MEMORY), on_device = device.allocate(bytes);
  std::memset(on_host.get(), 0, bytes);
  auto best_rate = [&](uint32_t direction, const Memory& to, const Memory& from) {
    double best = 0;
    for (int round = 0; round < kRounds; ++round) {
      const Stopwatch stopwatch;
      device.copy(direction, to.get(), from.get(), bytes, STRATA_TRANSFER_QUEUE);
      device.finish(STRATA_TRANSFER_QUEUE);
      best = std::max(best, double(bytes) / stopwatch.seconds());
    }
    return best;
  };
  strata_link link{};
  link.to_device = best_rate(STRATA_TO_DEVICE, on_device, on_host);
  link.to_host = best_rate(STRATA_TO_HOST, on_host, on_device);
  return link;
}

}  // namespace strata
