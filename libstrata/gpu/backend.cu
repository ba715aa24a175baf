// The GPU backend's table.
#include <chrono>
#include <thread>

#include "gpu/fork_gate.h"
#include "gpu/queue.h"

namespace strata::gpu {
namespace {

// Makes a GPU the calling thread's current one, and gives the host application its own back.
class Current {
 public:
  explicit Current(int index) {
    if (GPU(GetDevice)(&before_) != GPU(Success) || before_ == index) before_ = -1;
    (void)GPU(SetDevice)(index);
  }
  ~Current() {
    if (before_ >= 0) (void)GPU(SetDevice)(before_);
  }

 private:
  int before_;
};

strata_status with_queue(void* self, strata_error* error, auto body) {
  Queue& queue = *static_cast<Queue*>(self);
  const std::lock_guard inside(ForkGate::instance());
  const Current current(queue.index);
  return guard(error, [&] { body(queue); });
}

uint64_t available(void* self) {
  uint64_t bytes = 0;
  with_queue(self, nullptr, [&](Queue& q) { bytes = q.heap.available(); });
  return bytes;
}

void* allocate(void* self, uint32_t kind, uint64_t bytes) {
  void* memory = nullptr;
  with_queue(self, nullptr, [&](Queue& q) {
    memory = kind == STRATA_MAPPED_MEMORY ? q.mapped.allocate(bytes) : q.heap.allocate(bytes);
  });
  return memory;
}

void release(void* self, uint32_t kind, void* memory) {
  with_queue(self, nullptr, [&](Queue& q) {
    kind == STRATA_MAPPED_MEMORY ? q.mapped.release(memory) : q.heap.release(memory);
  });
}

const void* pin(void* self, const void* memory, uint64_t bytes) {
  void* pinned = nullptr;
  with_queue(self, nullptr, [&](Queue& q) {
    if (!q.gpu.pins_files) return;
    check(GPU(HostRegister)(const_cast<void*>(memory), bytes, kPinReadOnly), "pinning");
    const GPU(Error_t) result = GPU(HostGetDevicePointer)(&pinned, const_cast<void*>(memory), 0);
    if (result != GPU(Success)) (void)GPU(HostUnregister)(const_cast<void*>(memory));
    check(result, "pinning");
  });
  return pinned;
}

void unpin(void* self, const void* memory) {
  with_queue(self, nullptr,
             [&](Queue&) { check(GPU(HostUnregister)(const_cast<void*>(memory)), "unpinning"); });
}

strata_status copy(void* self, uint32_t queue, uint32_t direction, void* to, const void* from, uint64_t bytes,
                   strata_error* error) {
  return with_queue(self, error, [&](Queue& q) {
    if (queue == STRATA_COMPUTE_QUEUE && direction == STRATA_TO_DEVICE && q.mapped.holds(from))
      return q.fetch(to, from, bytes);
    if (queue == STRATA_COMPUTE_QUEUE)
      return check(GPU(MemcpyAsync)(to, from, bytes, GPU(MemcpyDefault), q.stream), "copying");
    q.pending.push_back({to, from, bytes});
  });
}

// AMD's runtime has separate hardware queues for each priority. In the same one, a layer's kernels would wait
// for the next layer's copies.
constexpr int kTransferPriority = -1;

const Stream& stream_of(Queue& q, uint32_t queue) {
  if (queue == STRATA_COMPUTE_QUEUE || q.gpu.choices.one_queue) return q.stream;
  return q.transfers ? *q.transfers : q.transfers.emplace(kTransferPriority);
}

// One by one, copies of an expert's size reach only four fifths of the link's rate.
void queue_copies([[maybe_unused]] const Gpu& gpu, const std::vector<Copy>& copies, GPU(Stream_t) stream) {
  if (copies.empty()) return;
#if CUDART_VERSION >= 13000 || defined(STRATA_SIMT)
  if (gpu.batches_copies) {
    std::vector<void*> to;
    std::vector<const void*> from;
    std::vector<size_t> bytes;
    for (const Copy& copy : copies) {
      to.push_back(copy.to);
      from.push_back(copy.from);
      bytes.push_back(copy.bytes);
    }
    GPU(MemcpyAttributes) attributes{};
    attributes.srcAccessOrder = GPU(MemcpySrcAccessOrderStream);
    size_t first = 0;
    return check(GPU(MemcpyBatchAsync)(to.data(), from.data(), bytes.data(), to.size(), &attributes, &first,
                                       1, stream),
                 "copying");
  }
#endif
  for (const Copy& copy : copies)
    check(GPU(MemcpyAsync)(copy.to, copy.from, copy.bytes, GPU(MemcpyDefault), stream), "copying");
}

struct DestroyEvent {
  void operator()(GPU(Event_t) event) const { (void)GPU(EventDestroy)(event); }
};
using OwnedEvent = std::unique_ptr<std::remove_pointer_t<GPU(Event_t)>, DestroyEvent>;

strata_status record(void* self, uint32_t queue, uint64_t* event, strata_error* error) {
  return with_queue(self, error, [&](Queue& q) {
    const auto copies = queue == STRATA_TRANSFER_QUEUE ? std::exchange(q.pending, {}) : std::vector<Copy>{};
    const Stream& stream = stream_of(q, queue);
    queue_copies(q.gpu, copies, stream);
    GPU(Event_t) made;
    check(GPU(EventCreateWithFlags)(&made, GPU(EventDisableTiming)), "marking its queue");
    OwnedEvent owned(made);
    check(GPU(EventRecord)(made, stream), "marking its queue");
    *event = reinterpret_cast<uint64_t>(owned.release());
  });
}

// Polls, since the runtime has no wait with a limit.
strata_status wait(void* self, uint64_t event, uint32_t timeout_us, int32_t* reached, strata_error* error) {
  return with_queue(self, error, [&](Queue&) {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(timeout_us);
    OwnedEvent owned(reinterpret_cast<GPU(Event_t)>(event));
    GPU(Error_t) result;
    while ((result = GPU(EventQuery)(owned.get())) == GPU(ErrorNotReady)) {
      if (std::chrono::steady_clock::now() >= deadline) return void(owned.release());
      std::this_thread::yield();
    }
    check(result, "computing");
    *reached = 1;
  });
}

void open(const strata_host& host, strata_backend& table) {
  const std::lock_guard inside(ForkGate::instance());
  load_runtime();
  const int index = int(host.device_index);
  int count = 0;
  check(GPU(GetDeviceCount)(&count), "being looked for; is its driver installed and recent");
  if (index >= count)
    throw Failure(STRATA_BACKEND_FAILED,
                  "there is no GPU " + std::to_string(index) + "; there are " + std::to_string(count));
  const Current current(index);
  Queue* queue = new Queue(index, host.memory_limit, host.options);
  table = {};
  table.size = sizeof table;
  table.abi_version = STRATA_ABI_VERSION;
  table.self = queue;
  table.name = queue->gpu.name.c_str();
  table.close = [](void* self) { with_queue(self, nullptr, [](Queue& q) { delete &q; }); };
  table.supports = [](void* self, const strata_op* op) {
    return int32_t(static_cast<Queue*>(self)->supports(*op));
  };
  table.prepare = [](void* self, const strata_op* ops, uint32_t op_count, void** run, strata_error* error) {
    return with_queue(self, error, [&](Queue& q) { *run = q.prepare({ops, op_count}).release(); });
  };
  table.launch = [](void* self, void* run, const strata_batch* batch, strata_error* error) {
    return with_queue(self, error, [&](Queue& q) { q.launch(*static_cast<Run*>(run), *batch); });
  };
  table.discard = [](void* self, void* run) {
    with_queue(self, nullptr, [&](Queue& q) { q.discard(static_cast<Run*>(run)); });
  };
  table.reserve = [](void* self, void* run, const strata_batch* batch, strata_error* error) {
    return with_queue(self, error, [&](Queue& q) { q.reserve(*static_cast<Run*>(run), *batch); });
  };
  table.measure = [](void* self, const strata_op* ops, uint32_t op_count, uint32_t rows, uint32_t outputs,
                     strata_op_needs* needs, strata_error* error) {
    return with_queue(self, error, [&](Queue& q) { q.measure({ops, op_count}, rows, outputs, needs); });
  };
  table.pick = [](void* self, const strata_pick* picks, uint32_t pick_count, strata_error* error) {
    return with_queue(self, error, [&](Queue& q) { q.pick(picks, pick_count); });
  };
  if (queue->gpu.integrated) table.flags |= STRATA_INTEGRATED;
  if (queue->gpu.choices.no_waiting) table.flags |= STRATA_NO_WAITING;
  if (!queue->gpu.choices.no_pinning) {
    table.pin = pin;
    table.unpin = unpin;
  }
  table.total_bytes = queue->video.total();
  table.used_bytes = queue->video.total() - queue->video.free();
  table.display_bytes = queue->video.for_display();
  if (const auto bytes = queue->video.pinnable()) table.pinnable_bytes = std::max<uint64_t>(*bytes, 1);
  table.available = available;
  table.allocate = allocate;
  table.release = release;
  table.copy = copy;
  table.record = record;
  table.wait = wait;
}

}  // namespace
}  // namespace strata::gpu

extern "C" STRATA_API strata_status strata_backend_open(const strata_host* host, strata_backend* table,
                                                        strata_error* error) {
  return strata::guard(error, [&] { strata::gpu::open(*host, *table); });
}
