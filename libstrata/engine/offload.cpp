#include "engine/offload.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "engine/failure.h"
#include "engine/ops.h"

namespace strata {
namespace {

constexpr int kMatrices = 3;  // of an expert

uint64_t slot_bytes(const strata_weight& weight) { return (matrix_bytes(weight) + 63) / 64 * 64; }

}  // namespace

Offload::Offload(const Device& cpu, const Device& device, const std::vector<strata_op*>& ops,
                 uint32_t max_rows)
    : cpu_(cpu), device_(device) {
  uint64_t widest = 0;
  for (const strata_op* op : ops)
    widest = std::max<uint64_t>({widest, op->in[0].width, op->in[1].width, op->out.width});
  const uint64_t floats = widest * max_rows;
  mailbox_ = device.allocate(64 + 3 * floats * sizeof(float), STRATA_MAPPED_MEMORY);
  float* rows = reinterpret_cast<float*>(mailbox_.get() + 64);
  mailbox() = {0, 0, 0, 0, rows, rows + floats, rows + 2 * floats};

  for (strata_op* op : ops) {
    Layer& layer = layers_.emplace_back();
    layer.on_cpu = *op;
    layer.on_cpu.flags &= ~STRATA_ACCUMULATE;
    auto bind = [](strata_view& view, float* data) { view.data = data, view.stride = view.width; };
    bind(layer.on_cpu.in[0], mailbox().input);
    bind(layer.on_cpu.in[1], mailbox().routes);
    bind(layer.on_cpu.out, mailbox().output);
    layer.run = cpu.prepare(&layer.on_cpu, 1);
    layer.slots.resize(kMatrices * op->weights[0].count);
    layer.device_slots = device.allocate(layer.slots.size() * sizeof(void*));
    layer.shared = {sizeof(strata_offload), uint32_t(layers_.size() - 1),
                    reinterpret_cast<const void* const*>(layer.device_slots.get()), &mailbox()};
    op->offload = &layer.shared;
    for (strata_weight& weight : op->weights) weight.data = nullptr;
  }
}

void Offload::fill(uint64_t budget) {
  std::vector<std::pair<Layer*, uint32_t>> chosen;
  uint64_t total = 0;
  for (uint32_t expert = 0, added = 1; std::exchange(added, 0); ++expert) {
    for (Layer& layer : layers_) {
      const strata_weight* weights = layer.on_cpu.weights;
      const uint64_t bytes = slot_bytes(weights[0]) + slot_bytes(weights[1]) + slot_bytes(weights[2]);
      if (expert >= weights[0].count || total + bytes > budget) continue;
      chosen.emplace_back(&layer, expert);
      total += bytes, ++added;
    }
  }
  pool_ = device_.allocate(total);
  uint8_t* slot = pool_.get();
  for (const auto& [layer, expert] : chosen) {
    for (int i = 0; i < kMatrices; ++i) {
      const strata_weight& weight = layer->on_cpu.weights[i];
      device_.copy(STRATA_TO_DEVICE, slot, static_cast<const uint8_t*>(weight.data) + expert * weight.stride,
                   matrix_bytes(weight), STRATA_TRANSFER_QUEUE);
      layer->slots[kMatrices * expert + i] = slot;
      slot += slot_bytes(weight);
    }
  }
  for (const Layer& layer : layers_) {
    device_.copy(STRATA_TO_DEVICE, layer.device_slots.get(), layer.slots.data(),
                 layer.slots.size() * sizeof(void*), STRATA_TRANSFER_QUEUE);
  }
  device_.finish(STRATA_TRANSFER_QUEUE);
}

void Offload::serve(const strata_batch& batch) {
  const uint32_t posted = std::atomic_ref(mailbox().posted).load(std::memory_order_acquire);
  std::atomic_ref served(mailbox().served);
  if (posted == served.load(std::memory_order_relaxed)) return;
  if (mailbox().op >= layers_.size())
    fail(STRATA_BACKEND_FAILED, "the device posted misses for an unknown op");
  cpu_.launch(layers_[mailbox().op].run.get(), batch);
  served.store(posted, std::memory_order_release);
}

}  // namespace strata
