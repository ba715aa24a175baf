#include "engine/layout.h"

#include <algorithm>
#include <optional>

#include "program/ops.h"

namespace strata {

// What a buffer holds at some point of the program.
struct Layout::Value {
  uint32_t buffer, width;
  bool outputs = false;
  Side writer = kHost;
  uint32_t fresh = ~0u;  // a bit for each side that has it
  std::array<std::optional<uint32_t>, kSides> blocks = {};
};

Layout::Layout(const Placement& placement, uint32_t rows, uint32_t outputs, bool by_layer)
    : rows(rows),
      outputs(outputs),
      ops(placement.ops),
      blocks(ops.size()),
      host_bytes(placement.buffer_widths.size()) {
  for (strata_op& op : ops) {
    for (strata_view& in : op.in) in.stride = in.width ? placement.buffer_widths[in.buffer] : 0;
    op.out.stride = op.out.width ? placement.buffer_widths[op.out.buffer] : 0;
  }
  cut_runs(placement, by_layer);
  find_second_gpu();
  time_ops();
  follow_values(placement);
  for (Side side = 1; side < kSides; ++side) arena_bytes[side] = arenas[side].pack();
}

void Layout::cut_runs(const Placement& placement, bool by_layer) {
  for (size_t i = 0; i < ops.size(); ++i) {
    const Run next{Placement::pass_of(ops[i]), placement.devices[i], placement.side_of(i), i, i};
    const bool starts_layer = by_layer && next.side != kHost && is_routed(ops[i]);
    if (runs.empty() || runs.back().device != next.device || runs.back().pass != next.pass || starts_layer)
      runs.push_back(next);
    ++runs.back().end;
  }
}

void Layout::find_second_gpu() {
  const auto end = std::ranges::find(runs, kDraftHead, &Run::pass);
  const auto first = std::ranges::find(runs.begin(), end, 2, &Run::side);
  if (first != end && std::all_of(first, end, [](const Run& run) { return run.side == 2; }))
    second_gpu = first - runs.begin();
}

void Layout::time_ops() {
  for (const Run& run : runs) {
    const auto needs =
        run.device->measure(std::span(ops).subspan(run.begin, run.end - run.begin), rows, outputs);
    shares_[run.side] = !needs.empty();
    for (size_t i = run.begin; i < run.end; ++i) {
      const bool fused = i > run.begin && !needs.empty() && needs[i - run.begin].fused;
      times_.push_back(fused ? times_.back() : uint32_t(i));
      if (needs.empty() || fused) continue;
      blocks[i].gets_scratch = true;
      lasting_bytes += needs[i - run.begin].lasting_bytes;
      arenas[run.side].note_scratch(times_[i], needs[i - run.begin].scratch_bytes);
    }
  }
}

// Notes that a side uses its copy of the value, and returns the block that holds it.
uint32_t Layout::touch(Value& value, Side side, uint32_t time) {
  const uint64_t bytes = uint64_t(value.outputs ? outputs : rows) * value.width * sizeof(float);
  if (side == kHost) {
    host_bytes[value.buffer] = std::max(host_bytes[value.buffer], bytes);
    return 0;
  }
  if (!value.blocks[side]) value.blocks[side] = arenas[side].add_block();
  arenas[side].note_use(*value.blocks[side], shares_[side] ? time : 0, bytes);
  return *value.blocks[side];
}

// All that the second GPU needs comes before its first run, since the first GPU then goes on to other rows.
void Layout::bring(Value& value, Run& reader) {
  if (value.fresh >> reader.side & 1) return;
  const bool is_second = second_gpu && reader.pass == kTrunk && reader.side == 2;
  Run& run = is_second ? runs[second_gpu] : reader;
  const uint32_t time = times_[run.begin];
  touch(value, kHost, time);
  if (!(value.fresh & 1 << kHost))
    run.inputs.push_back(
        {value.buffer, value.writer, touch(value, value.writer, time), value.width, true, value.outputs});
  if (run.side != kHost)
    run.inputs.push_back(
        {value.buffer, run.side, touch(value, run.side, time), value.width, false, value.outputs});
  value.fresh |= 1 << run.side | 1 << kHost;
}

void Layout::follow_values(const Placement& placement) {
  std::vector<Value> values;
  for (uint32_t width : placement.buffer_widths) values.push_back({uint32_t(values.size()), width});
  for (Run& run : runs) {
    for (size_t i = run.begin; i < run.end; ++i) {
      const strata_op& op = ops[i];
      for (size_t n = 0; n < std::size(op.in); ++n) {
        if (!op.in[n].width) continue;
        bring(values[op.in[n].buffer], run);
        blocks[i].in[n] = touch(values[op.in[n].buffer], run.side, times_[i]);
      }
      if (!op.out.width) continue;
      Value& out = values[op.out.buffer];
      if (keeps_out(op) || op.out.width < op.out.stride) {
        bring(out, run);
      } else {  // nothing of the buffer's earlier value is left, so this one may lie elsewhere
        for (Side side = 1; side < kSides; ++side) {
          if (shares_[side]) out.blocks[side].reset();
        }
      }
      out.outputs = op.flags & STRATA_ON_OUTPUTS;
      out.writer = run.side;
      out.fresh = 1u << run.side;
      blocks[i].out = touch(out, run.side, times_[i]);
      // The host reads the logits and the shortlist after the last op.
      const bool ends_pass = i + 1 == ops.size() || Placement::pass_of(ops[i + 1]) != run.pass;
      if (ends_pass) touch(out, kHost, times_[i]);
      if (op.kind == STRATA_OP_SHORTLIST) touch(values[op.in[0].buffer], kHost, times_[i]);
    }
  }
}

}  // namespace strata
