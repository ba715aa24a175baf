// A placed program made ready for steps of some size: its buffers, its runs, and the transfers between them.
#pragma once

#include "engine/placement.h"

namespace strata {

// The host's side of the buffers, which all bindings share. It is pinned if a device is to copy it.
class HostBuffers {
 public:
  HostBuffers(const Placement& placement, uint32_t rows, uint32_t outputs);

  uint32_t rows_of(uint32_t buffer, uint32_t step_rows) const {
    return holds_rows_[buffer] ? std::max(step_rows, outputs_) : outputs_;
  }
  float* operator[](uint32_t buffer);

 private:
  const Placement& placement_;
  const uint32_t rows_, outputs_;
  std::vector<bool> holds_rows_;
  std::vector<Memory> buffers_;
};

class Binding {
 public:
  struct Transfer {
    uint32_t buffer;
    Side from, to;
    bool outputs;  // whether it holds a row for each output, or for each row of the step
  };

  struct Run {
    Pass pass;
    const Device* device;
    Side side;
    std::span<strata_op> ops;
    std::vector<Transfer> inputs;
    std::shared_ptr<void> handle;
    mutable std::vector<std::shared_ptr<void>> on_cpu{};  // of each op that its backend has handed back
  };

  struct Result {
    Side side;
    strata_view logits, shortlist;  // on that side; the shortlist may be absent
  };

  // With `by_layer`, each op with an `offload` starts a run.
  Binding(const Placement& placement, HostBuffers& host, uint32_t rows, bool by_layer);
  ~Binding() { runs.clear(); }

  float* buffer(Side side, uint32_t index) const {
    return side == kHost ? host_[index] : reinterpret_cast<float*>(buffers_[side][index].get());
  }

  const uint32_t rows;
  std::vector<Run> runs;
  size_t second_gpu = 0;  // its first run, if it can work on one slice while the runs before work on the next
  Result results[kPasses];

 private:
  void bind_buffers(const Placement& placement);
  void find_second_gpu();

  HostBuffers& host_;
  std::vector<strata_op> ops_;
  std::array<std::vector<Memory>, kSides> buffers_;
};

}  // namespace strata
