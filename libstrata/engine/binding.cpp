#include "engine/binding.h"

#include <algorithm>

namespace strata {

HostBuffers::HostBuffers(const Placement& placement)
    : buffers_(placement.buffer_widths.size()), bytes_(buffers_.size()) {
  for (const Device* device : placement.sides) owner_ = device ? device : owner_;
}

void HostBuffers::make_room(const Layout& layout) {
  for (size_t buffer = 0; buffer < buffers_.size(); ++buffer) {
    if (layout.host_bytes[buffer] <= bytes_[buffer]) continue;
    buffers_[buffer] = owner_->allocate(layout.host_bytes[buffer], STRATA_MAPPED_MEMORY);
    bytes_[buffer] = layout.host_bytes[buffer];
  }
}

Binding::Binding(const Placement& placement, const Layout& layout, HostBuffers& host)
    : rows(layout.rows), second_gpu(layout.second_gpu), host(host), ops_(layout.ops) {
  host.make_room(layout);
  for (Side side = 1; side < kSides; ++side) {
    if (placement.sides[side]) arenas_[side] = placement.sides[side]->allocate(layout.arena_bytes[side]);
  }
  for (const Layout::Run& planned : layout.runs) runs.push_back(bind(layout, planned));
  try {
    for (Run& run : runs) run.handle = run.device->prepare(run.ops.data(), run.ops.size());
  } catch (...) {
    runs.clear();
    throw;
  }
}

Binding::Run Binding::bind(const Layout& layout, const Layout::Run& planned) {
  const Side side = planned.side;
  Run run{planned.pass, planned.device, side,
          std::span(ops_).subspan(planned.begin, planned.end - planned.begin)};
  auto in_arena = [&](Side device, uint32_t block) {
    return reinterpret_cast<float*>(arenas_[device].get() + layout.arenas[device].offset(block));
  };
  auto point = [&](strata_view& view, uint32_t block) {
    if (view.width) view.data = (side == kHost ? host[view.buffer] : in_arena(side, block)) + view.offset;
  };
  for (size_t i = planned.begin; i < planned.end; ++i) {
    strata_op& op = ops_[i];
    for (size_t n = 0; n < std::size(op.in); ++n) point(op.in[n], layout.blocks[i].in[n]);
    point(op.out, layout.blocks[i].out);
    if (layout.blocks[i].gets_scratch) {
      const Arena::Gap gap = layout.arenas[side].scratch(uint32_t(i));
      op.scratch = arenas_[side].get() + gap.offset;
      op.scratch_bytes = gap.bytes;
    }
    if (op.kind == STRATA_OP_SHORTLIST) {
      results[run.pass] = {side, op.in[0], op.out};
    } else if (op.out.width) {
      results[run.pass] = {side, op.out, {}};
    }
  }
  for (const auto& [buffer, device, block, width, to_host, outputs] : planned.inputs)
    run.inputs.push_back({device, to_host, outputs, host[buffer], in_arena(device, block), width});
  return run;
}

std::span<const Binding::Run> Binding::runs_of(Pass pass) const {
  const auto drafts = std::ranges::find(runs, kDraftHead, &Run::pass);
  return pass == kTrunk ? std::span(runs.begin(), drafts) : std::span(drafts, runs.end());
}

}  // namespace strata
