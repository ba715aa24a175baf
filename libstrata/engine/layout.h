// How a placed program runs in steps of some size: its runs, the transfers between them, and where its values
// lie in each device's memory. Making one allocates none of that.
#pragma once

#include "engine/arena.h"
#include "engine/placement.h"

namespace strata {

class Layout {
 public:
  // A buffer's rows, between the host and a block of a device's arena.
  struct Transfer {
    uint32_t buffer;
    Side device;
    uint32_t block, width;
    bool to_host;
    bool outputs;  // whether it holds a row for each output, or for each row of the step
  };

  // Consecutive ops on one backend.
  struct Run {
    Pass pass;
    const Device* device;
    Side side;
    size_t begin, end;
    std::vector<Transfer> inputs = {};
  };

  // The blocks of an op on a device.
  struct Blocks {
    uint32_t out = 0, in[sizeof(strata_op::in) / sizeof(strata_view)] = {};
    bool gets_scratch = false;
  };

  // With `by_layer`, each routed op on a device starts a run.
  Layout(const Placement& placement, uint32_t rows, uint32_t outputs, bool by_layer);

  const uint32_t rows, outputs;
  std::vector<strata_op> ops;  // with their strides
  std::vector<Blocks> blocks;
  std::vector<Run> runs;
  // The second GPU's first run, if it can work on one slice while the runs before work on the next; else 0.
  size_t second_gpu = 0;
  std::array<Arena, kSides> arenas;
  std::array<uint64_t, kSides> arena_bytes{};
  std::vector<uint64_t> host_bytes;  // of each buffer; 0 if the host never holds it
  uint64_t lasting_bytes = 0;        // as in strata_step_memory

 private:
  struct Value;

  void cut_runs(const Placement& placement, bool by_layer);
  void find_second_gpu();
  void time_ops();
  void follow_values(const Placement& placement);
  uint32_t touch(Value& value, Side side, uint32_t time);
  void bring(Value& value, Run& run);

  std::vector<uint32_t> times_;  // of each op: its number, or that of the first op that it is fused with
  std::array<bool, kSides> shares_{};  // whether different buffers may share the side's memory
};

}  // namespace strata
