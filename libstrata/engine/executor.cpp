#include "engine/executor.h"

#include <algorithm>
#include <map>
#include <set>
#include <span>
#include <utility>

#include "engine/failure.h"
#include "engine/ops.h"

namespace strata {

Executor::Executor(const Program& program, const Device& cpu, const Device* guest,
                   const strata_config& config)
    : program_(program), cpu_(cpu), guest_(guest), ops_(program.ops()) {
  abort_word_ = device(kDevice).allocate(sizeof(uint32_t), STRATA_MAPPED_MEMORY);
  *abort_word() = 0;
  place();
  lay_out_state();
  bind_buffers(config);
  upload_weights(config);
  for (Run& run : runs_) run.handle = run.device->prepare(&ops_[run.first], run.count);
}

void Executor::place() {
  std::vector<bool> accepted;
  std::set<uint32_t> declined_states;
  for (const strata_op& op : ops_) {
    accepted.push_back(guest_ && guest_->supports(op));
    if (op.state && !accepted.back()) declined_states.insert(op.state);
  }
  for (size_t i = 0; i < ops_.size(); ++i) {
    const Pass pass = i < program_.draft_begin() ? kTrunk : kDraftHead;
    const Device* chosen = accepted[i] && !declined_states.contains(ops_[i].state) ? guest_ : &cpu_;
    declined_ops_ += guest_ && chosen != guest_;
    if (runs_.empty() || runs_.back().device != chosen || runs_.back().pass != pass)
      runs_.push_back({pass, chosen, i, 0, {}, {}});
    ++runs_.back().count;
  }
}

void Executor::lay_out_state() {
  std::map<uint32_t, uint64_t> named;
  for (const Run& run : runs_) {
    for (strata_op& op : std::span(ops_).subspan(run.first, run.count)) {
      const Side side = run.device->side();
      const StateNeed need = state_need(op);
      uint64_t& end = need.paged ? layouts_[side].page : layouts_[side].recurrent;
      op.state_offset = op.state ? named.try_emplace(op.state, end).first->second : end;
      op.state_bytes = need.bytes;
      if (op.state_offset < end) continue;
      end += (need.bytes + 63) / 64 * 64;
      if (need.bytes) layout_hash_ = (layout_hash_ ^ (need.bytes << 8 | op.kind << 1 | side)) * 0x100000001b3;
    }
  }
}

void Executor::bind_buffers(const strata_config& config) {
  const std::vector<uint32_t>& widths = program_.buffer_widths();
  std::vector<uint64_t> rows(widths.size(), config.max_outputs);
  for (const strata_op& op : ops_) {
    if (op.out.width && !(op.flags & STRATA_ON_OUTPUTS)) rows[op.out.buffer] = config.max_rows;
  }
  struct Freshness {
    bool on[kSides] = {true, true}, outputs = false;
  };
  std::vector<Freshness> fresh(widths.size());
  for (auto& buffers : buffers_) buffers.resize(widths.size());

  auto bind = [&](strata_view& view, Side side) {
    Memory& buffer = buffers_[side][view.buffer];
    view.stride = widths[view.buffer];
    if (!buffer) buffer = device(side).allocate(rows[view.buffer] * view.stride * sizeof(float));
    view.data = reinterpret_cast<float*>(buffer.get()) + view.offset;
  };
  auto read = [&](const strata_view& view, Side side, std::vector<Transfer>& transfers) {
    if (!std::exchange(fresh[view.buffer].on[side], true))
      transfers.push_back({view.buffer, fresh[view.buffer].outputs});
  };
  for (Run& run : runs_) {
    const Side side = run.device->side();
    for (strata_op& op : std::span(ops_).subspan(run.first, run.count)) {
      for (strata_view& in : op.in) {
        if (in.width) bind(in, side), read(in, side, run.inputs);
      }
      if (!op.out.width) continue;
      bind(op.out, side);
      if ((op.flags & STRATA_ACCUMULATE) || op.out.width < op.out.stride) read(op.out, side, run.inputs);
      fresh[op.out.buffer] = {{side == kHost, side == kDevice}, (op.flags & STRATA_ON_OUTPUTS) != 0};
    }
    if (const size_t end = run.first + run.count; end == program_.draft_begin() || end == ops_.size()) {
      bind(logits_[run.pass] = ops_[end - 1].out, kHost);
      read(logits_[run.pass], kHost, results_[run.pass]);
    }
  }
}

void Executor::upload_weights(const strata_config& config) {
  if (device(kDevice).side() != kDevice) return;
  std::vector<strata_op*> routed;
  std::map<std::pair<const void*, uint64_t>, const void*> uploaded;  // tied weights go up once
  for (const Run& run : runs_) {
    if (run.device != guest_) continue;
    for (strata_op& op : std::span(ops_).subspan(run.first, run.count)) {
      if (op.kind == STRATA_OP_EXPERTS && op.in[1].width) {
        routed.push_back(&op);
        continue;
      }
      for (strata_weight& weight : op.weights) {
        if (!weight.count) continue;
        const uint64_t bytes = matrix_bytes(weight);
        const void*& copy = uploaded[{weight.data, bytes}];
        if (!copy) {
          copy = device_weights_.emplace_back(guest_->allocate(bytes)).get();
          guest_->copy(STRATA_TO_DEVICE, device_weights_.back().get(), weight.data, bytes);
          guest_->finish();  // a later failure must not free memory that is still being written
        }
        weight.data = copy;
      }
    }
  }
  if (routed.empty()) return;
  offload_.emplace(cpu_, *guest_, routed, config.max_rows);
  // Experts get what is left after one full sequence, a snapshot of it, and the state that a step writes.
  const StateLayout& state = layouts_[kDevice];
  const uint64_t reserve = state.page * (config.context / STRATA_PAGE_TOKENS + 2) + state.recurrent * 4;
  offload_->fill(std::max(guest_->available(), reserve) - reserve);
}

void Executor::fetch(const std::vector<Transfer>& transfers, Side side, const strata_batch& batch) {
  for (const auto& [buffer, outputs] : transfers) {
    const uint64_t floats = uint64_t(outputs ? batch.outputs : batch.rows) * program_.buffer_widths()[buffer];
    guest_->copy(side == kHost ? STRATA_TO_HOST : STRATA_TO_DEVICE, buffers_[side][buffer].get(),
                 buffers_[side == kHost ? kDevice : kHost][buffer].get(), floats * sizeof(float));
  }
  if (side == kDevice) return;
  std::function<void()> serve;
  if (offload_) serve = [&] { offload_->serve(batch); };
  device(kDevice).finish(STRATA_COMPUTE_QUEUE, serve);
}

void Executor::execute(Pass pass, const std::array<strata_batch, kSides>& batches) {
  try {
    for (const Run& run : runs_) {
      if (run.pass != pass) continue;
      const Side side = run.device->side();
      fetch(run.inputs, side, batches[kHost]);
      run.device->launch(run.handle.get(), batches[side]);
    }
    fetch(results_[pass], kHost, batches[kHost]);
  } catch (...) {
    // Queued work still points at this step's memory, so it has to end before the step does.
    std::atomic_ref(*abort_word()).store(1);
    device(kDevice).drain();
    if (offload_) offload_->forget();
    std::atomic_ref(*abort_word()).store(0);
    throw;
  }
  if (offload_) offload_->forget();
  if (std::atomic_ref(*abort_word()).exchange(0)) fail(STRATA_ABORTED, "the step was aborted");
}

}  // namespace strata
