// One card, and the stream on which it runs ops.
#pragma once

#include <array>
#include <vector>

#include "gpu/memory.h"
#include "gpu/step.h"

namespace strata::gpu {

struct Run {
  struct Op {
    Runner run;
    bool on_outputs;
  };
  std::vector<Op> ops;
  std::vector<std::shared_ptr<uint8_t>> widened;

  // Steps of decode rows are captured once for each shape, and replayed.
  std::map<std::array<int, 4>, std::shared_ptr<std::remove_pointer_t<GPU(GraphExec_t)>>> graphs;
  uint64_t epoch = 0;  // of the addresses in them
};

class Queue {
 public:
  explicit Queue(int index);
  ~Queue();

  static bool supports(const strata_op& op);
  std::unique_ptr<Run> prepare(std::span<const strata_op> ops);
  void launch(Run& run, const strata_batch& batch);

  const int index;
  const Card card;
  GPU(Stream_t) stream = nullptr;
  Heap heap;

 private:
  struct Buffer {
    std::shared_ptr<uint8_t> memory;
    size_t bytes = 0;
  };

  void reserve(Buffer& buffer, size_t bytes);
  void require_resident(const strata_op& op);
  Batch upload(const strata_batch& batch);
  size_t run_ops(const Run& run, const strata_batch& batch, Step step);

  Buffer scratch_, tables_, staging_;
  uint64_t epoch_ = 1;  // rises when a buffer moves
};

}  // namespace strata::gpu
