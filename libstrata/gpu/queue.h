// One GPU, and the stream on which it runs ops.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "gpu/memory.h"
#include "gpu/step.h"

namespace strata::gpu {

struct Run {
  struct Op {
    Runner run;
    bool on_outputs;
    std::span<uint8_t> scratch;  // that the engine lends
  };
  std::vector<Op> ops;
  std::vector<Loader::Memory> derived;  // from its weights

  // Steps of decode rows become a graph once for each shape, and replayed.
  using Shape = std::array<int, 6>;
  std::map<Shape, Graph> graphs;
  uint64_t epoch = 0;  // of the addresses in them
};

class Stream {
 public:
  explicit Stream(int priority = 0) {
    check(GPU(StreamCreateWithPriority)(&stream_, GPU(StreamNonBlocking), priority), "starting");
  }
  ~Stream() { (void)GPU(StreamDestroy)(stream_); }
  Stream(const Stream&) = delete;
  operator GPU(Stream_t)() const { return stream_; }

 private:
  GPU(Stream_t) stream_;
};

class Event {
 public:
  Event() { check(GPU(EventCreateWithFlags)(&event_, GPU(EventDisableTiming)), "starting"); }
  ~Event() { (void)GPU(EventDestroy)(event_); }
  Event(const Event&) = delete;
  operator GPU(Event_t)() const { return event_; }

 private:
  GPU(Event_t) event_;
};

class Queue {
 public:
  Queue(int index, size_t memory_limit, const char* options);

  bool supports(const strata_op& op) const;
  void measure(std::span<const strata_op> ops, uint32_t rows, uint32_t outputs, strata_op_needs* needs) const;
  std::unique_ptr<Run> prepare(std::span<const strata_op> ops);
  void reserve(Run& run, const strata_batch& batch);
  void launch(Run& run, const strata_batch& batch);
  void discard(Run* run);
  void pick(const strata_pick* picks, int count);  // once a run has been prepared
  // Copies from mapped memory with a kernel. The copy engine would first finish all that `transfers` holds.
  void fetch(void* to, const void* from, size_t bytes);

  const int index;
  const Gpu gpu;
  const Stream stream;
  std::optional<Stream> transfers;  // made when first used: a further hardware queue can keep a GPU awake
  std::vector<Copy> pending;        // for `transfers`, until an event is asked for
  const VideoMemory video;
  Heap heap;
  Mapped mapped;

 private:
  struct Buffer {
    std::shared_ptr<uint8_t> memory;
    size_t bytes = 0;
  };

  void grow(Buffer& buffer, size_t bytes);
  Step lay_out(const strata_batch& batch);
  void upload(const strata_batch& batch, const Step& step);
  size_t run_ops(const Run& run, const strata_batch& batch, Step step);
  void build_graph(Run& run, const strata_batch& batch, const Step& step);

  Buffer decode_scratch_, prompt_scratch_, tables_, staging_;
  std::map<std::tuple<const void*, uint32_t, size_t>, std::weak_ptr<uint8_t>> derived_;
  std::shared_ptr<uint8_t> ticket_, pick_scratch_;
  const Event staged_;
  uint64_t epoch_ = 1;  // rises when a buffer that graphs use moves
};

}  // namespace strata::gpu
