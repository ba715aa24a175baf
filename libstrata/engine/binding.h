// A layout with its memory, and with its runs prepared by their backends.
#pragma once

#include "engine/layout.h"

namespace strata {

// The host's side of the buffers. It is pinned if a device is to copy it, which is slow, so it only grows.
class HostBuffers {
 public:
  explicit HostBuffers(const Placement& placement);

  // No binding may be left that uses the buffers as they were.
  void make_room(const Layout& layout);
  float* operator[](uint32_t buffer) const { return reinterpret_cast<float*>(buffers_[buffer].get()); }

 private:
  const Device* owner_ = nullptr;
  std::vector<Memory> buffers_;
  std::vector<uint64_t> bytes_;
};

class Binding {
 public:
  struct Transfer {
    Side device;
    bool to_host, outputs;
    float *on_host, *on_device;
    uint32_t width;
  };

  struct Run {
    Pass pass;
    const Device* device;
    Side side;
    std::span<strata_op> ops;
    std::vector<Transfer> inputs = {};
    std::shared_ptr<void> handle = {};
    mutable std::vector<std::shared_ptr<void>> on_cpu = {};  // of each op that its backend has handed back
  };

  struct Result {
    Side side;
    strata_view logits, shortlist;  // on that side; the shortlist may be absent
  };

  Binding(const Placement& placement, const Layout& layout, HostBuffers& host);
  ~Binding() { runs.clear(); }  // before the ops and the memory that they point at

  std::span<const Run> runs_of(Pass pass) const;

  const uint32_t rows;
  const size_t second_gpu;  // as in Layout
  HostBuffers& host;
  std::vector<Run> runs;
  Result results[kPasses];

 private:
  Run bind(const Layout& layout, const Layout::Run& planned);

  std::vector<strata_op> ops_;
  std::array<Memory, kSides> arenas_;
};

}  // namespace strata
