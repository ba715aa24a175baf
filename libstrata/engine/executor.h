// A program placed on backends: its runs of ops, its buffers and the transfers between them.
#pragma once

#include <array>
#include <atomic>
#include <optional>

#include "engine/device.h"
#include "engine/offload.h"
#include "engine/program.h"

namespace strata {

// The bytes of state on one side.
struct StateLayout {
  uint64_t page = 0, recurrent = 0;
};

enum Pass { kTrunk, kDraftHead, kPasses };

class Executor {
 public:
  // `guest`, if there is one, is offered every op before the CPU.
  Executor(const Program& program, const Device& cpu, const Device* guest, const strata_config& config);

  const Device& device(Side side) const { return side == kDevice && guest_ ? *guest_ : cpu_; }
  const StateLayout& layout(Side side) const { return layouts_[side]; }
  uint64_t layout_hash() const { return layout_hash_; }
  uint32_t declined_ops() const { return declined_ops_; }
  uint32_t* abort_word() const { return reinterpret_cast<uint32_t*>(abort_word_.get()); }

  // Runs a step, which each side sees with the addresses of its own state.
  void execute(Pass pass, const std::array<strata_batch, kSides>& batches);

  const float* logits(Pass pass, uint32_t output) const {
    return logits_[pass].data + size_t(output) * logits_[pass].stride;
  }

 private:
  struct Transfer {
    uint32_t buffer;
    bool outputs;  // whether it holds a row for each output, or for each row of the step
  };

  struct Run {
    Pass pass;
    const Device* device;
    size_t first, count;
    std::vector<Transfer> inputs;  // buffers whose last writer was on the other side
    std::shared_ptr<void> handle;
  };

  void place();
  void lay_out_state();
  void bind_buffers(const strata_config& config);
  void upload_weights(const strata_config& config);
  void fetch(const std::vector<Transfer>& transfers, Side side, const strata_batch& batch);

  const Program& program_;
  const Device &cpu_, *guest_;
  std::vector<strata_op> ops_;
  std::array<StateLayout, kSides> layouts_;
  uint64_t layout_hash_ = 0;
  uint32_t declined_ops_ = 0;
  Memory abort_word_;
  std::array<std::vector<Memory>, kSides> buffers_;
  std::vector<Memory> device_weights_;
  std::optional<Offload> offload_;
  std::vector<Run> runs_;
  std::vector<Transfer> results_[kPasses];
  strata_view logits_[kPasses];  // on the host
};

}  // namespace strata
