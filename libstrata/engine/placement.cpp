#include "engine/placement.h"

#include <algorithm>
#include <map>

#include "base/failure.h"
#include "base/uploader.h"
#include "program/ops.h"

namespace strata {

Placement::Placement(const Backends& backends, bool uploads)
    : buffer_widths(backends.program.buffer_widths()) {
  const Program& program = backends.program;
  const std::vector<Accelerator>& accelerators = backends.accelerators;
  sides[kHost] = &backends.cpu;
  for (size_t i = 0; i < accelerators.size(); ++i)
    sides[1 + i] = accelerators[i].device->has_memory() ? accelerators[i].device.get() : nullptr;

  std::vector<const Device*> takers;
  std::map<uint32_t, const Device*> states;  // ops that share state stay together, if need be on the CPU
  for (const strata_op& op : program.ops()) {
    const Device* offered = nullptr;
    for (const Accelerator& accelerator : accelerators)
      offered = op.index >= accelerator.first_op ? accelerator.device.get() : offered;
    const bool knows = offered && offered->minor_version() >= minor_version_of(op);
    takers.push_back(knows && offered->supports(op) ? offered : nullptr);
    if (op.state && states.try_emplace(op.state, takers.back()).first->second != takers.back())
      states[op.state] = nullptr;
  }
  for (const strata_op& op : program.ops()) {
    const Device* taker = op.state ? states[op.state] : takers[op.index];
    places.push_back(!taker ? 0 : taker == accelerators[0].device.get() ? 1 : 2);
    declined_ops += !accelerators.empty() && !taker;
    ops.push_back(op);
    const Device* on_host = backends.ngram_reader.supports(op) ? &backends.ngram_reader : &backends.cpu;
    devices.push_back(taker ? taker : on_host);
    const bool is_last = op.index + 1 == program.draft_begin() || op.index + 1 == program.ops().size();
    if (is_last && backends.gives_logits) add_shortlist(op, *devices.back());
  }
  lay_out_state();
  for (Side side = 1; uploads && side < kSides; ++side) upload_weights(backends, side);
}

void Placement::add_shortlist(strata_op last, const Device& device) {
  constexpr uint32_t kWidth = STRATA_SHORTLIST_STRETCHES * (1 + STRATA_STRETCH_LOGITS);
  strata_op op{};
  op.size = sizeof op;
  op.kind = STRATA_OP_SHORTLIST;
  op.index = last.index;
  op.flags = last.flags & (STRATA_ON_OUTPUTS | STRATA_IN_DRAFT_HEAD);
  op.in[0] = last.out;
  op.out = {uint32_t(buffer_widths.size()), 0, kWidth, 0, nullptr};
  if (last.out.width <= kWidth || !device.has_memory() || !device.supports(op)) return;
  ops.push_back(op);
  devices.push_back(&device);
  buffer_widths.push_back(kWidth);
}

// The hash covers the blocks of all sides laid end to end, so state can move between devices that keep its
// order.
void Placement::lay_out_state() {
  std::map<uint32_t, uint64_t> named;
  for (Side side = 0; side < kSides; ++side) {
    for (size_t i = 0; i < ops.size(); ++i) {
      if (side_of(i) != side) continue;
      strata_op& op = ops[i];
      const StateNeed need = state_need(op);
      uint64_t& end = need.window  ? layouts[side].window_page
                      : need.paged ? layouts[side].page
                                   : layouts[side].recurrent;
      window = std::max(window, need.window);
      op.state_offset = op.state ? named.try_emplace(op.state, end).first->second : end;
      op.state_bytes = need.bytes;
      if (op.state_offset < end || !need.bytes) continue;
      end += need.padded_bytes();
      layout_hash =
          (layout_hash ^ uint64_t(need.window) << 39 ^ (need.bytes << 8 | op.kind << 1)) * 0x100000001b3;
    }
  }
  // Ops of one shape in another order must not pass for the same layout.
  Side furthest = kHost;
  for (size_t i = 0; i < ops.size(); ++i) {
    if (!ops[i].state_bytes) continue;
    if (side_of(i) < furthest) layout_hash = (layout_hash ^ (ops[i].index << 2 | side_of(i))) * 0x100000001b3;
    furthest = std::max(furthest, side_of(i));
  }
}

// In one allocation, since a driver rounds each up. Tied weights go up once, and the matrices of routed
// experts are the offload's concern.
void Placement::upload_weights(const Backends& backends, Side side) {
  std::map<std::pair<const void*, uint64_t>, std::vector<strata_weight*>> users;
  for (size_t i = 0; i < ops.size(); ++i) {
    if (side_of(i) != side) continue;
    for (strata_weight& weight : std::span(ops[i].weights).subspan(is_routed(ops[i]) ? 3 : 0)) {
      if (weight.count) users[{weight.data, matrix_bytes(weight)}].push_back(&weight);
    }
  }
  uint64_t total = 0;
  for (const auto& [source, weights] : users) total += aligned(source.second);
  if (total == 0) return;
  weights_[side] = sides[side]->allocate(total);
  uint8_t* to = weights_[side].get();
  Uploader uploader(*sides[side], backends.host, total);
  for (const auto& [source, weights] : users) {
    const auto [from, bytes] = source;
    uploader.add(to, {static_cast<const uint8_t*>(from), backends.program.file_of(*weights[0]), false},
                 bytes);
    for (strata_weight* weight : weights) weight->data = to;
    to += aligned(bytes);
  }
  uploader.wait(uploader.mark());
}

}  // namespace strata
