#include "engine/binding.h"

#include <algorithm>
#include <utility>

namespace strata {

HostBuffers::HostBuffers(const Placement& placement, uint32_t rows, uint32_t outputs)
    : placement_(placement),
      rows_(rows),
      outputs_(outputs),
      holds_rows_(placement.buffer_widths.size()),
      buffers_(holds_rows_.size()) {
  for (const strata_op& op : placement.ops) {
    if (op.out.width && !(op.flags & STRATA_ON_OUTPUTS)) holds_rows_[op.out.buffer] = true;
  }
}

float* HostBuffers::operator[](uint32_t index) {
  if (!buffers_[index]) {
    const Device* owner = nullptr;
    for (const Device* device : placement_.sides) owner = device ? device : owner;
    buffers_[index] =
        owner->allocate(uint64_t(rows_of(index, rows_)) * placement_.buffer_widths[index] * sizeof(float),
                        STRATA_MAPPED_MEMORY);
  }
  return reinterpret_cast<float*>(buffers_[index].get());
}

Binding::Binding(const Placement& placement, HostBuffers& host, uint32_t rows, bool by_layer)
    : rows(rows), host_(host), ops_(placement.ops) {
  for (size_t i = 0; i < ops_.size(); ++i) {
    const Pass pass = Placement::pass_of(ops_[i]);
    if (runs.empty() || runs.back().device != placement.devices[i] || runs.back().pass != pass ||
        (by_layer && ops_[i].offload)) {
      runs.push_back({pass, placement.devices[i], placement.side_of(i), {}, {}, {}});
    }
    std::span<strata_op>& ops = runs.back().ops;
    ops = {&ops_[i] - ops.size(), ops.size() + 1};
  }
  bind_buffers(placement);
  find_second_gpu();
  try {
    for (Run& run : runs) run.handle = run.device->prepare(run.ops.data(), run.ops.size());
  } catch (...) {
    runs.clear();  // before the ops that they point at
    throw;
  }
}

void Binding::bind_buffers(const Placement& placement) {
  const std::vector<uint32_t>& widths = placement.buffer_widths;
  struct Freshness {
    Side writer = kHost;
    uint32_t on = ~0u;  // a bit for each side
    bool outputs = false;
  };
  std::vector<Freshness> fresh(widths.size());
  for (auto& buffers : buffers_) buffers.resize(widths.size());

  for (Run& run : runs) {
    auto bind = [&](strata_view& view) {
      view.stride = widths[view.buffer];
      if (Memory& own = buffers_[run.side][view.buffer]; run.side != kHost && !own) {
        own = run.device->allocate(uint64_t(host_.rows_of(view.buffer, rows)) * view.stride * sizeof(float));
      }
      view.data = buffer(run.side, view.buffer) + view.offset;
    };
    auto read = [&](const strata_view& view) {
      Freshness& f = fresh[view.buffer];
      if (f.on >> run.side & 1) return;
      host_[view.buffer];
      if (!(f.on & 1 << kHost)) run.inputs.push_back({view.buffer, f.writer, kHost, f.outputs});
      if (run.side != kHost) run.inputs.push_back({view.buffer, kHost, run.side, f.outputs});
      f.on |= 1 << run.side | 1 << kHost;
    };
    for (strata_op& op : run.ops) {
      for (strata_view& in : op.in) {
        if (in.width) {
          bind(in);
          read(in);
        }
      }
      if (!op.out.width) continue;
      bind(op.out);
      if ((op.flags & STRATA_ACCUMULATE) || op.out.width < op.out.stride) read(op.out);
      fresh[op.out.buffer] = {run.side, 1u << run.side, (op.flags & STRATA_ON_OUTPUTS) != 0};
      results[run.pass] =
          op.kind == STRATA_OP_SHORTLIST ? Result{run.side, op.in[0], op.out} : Result{run.side, op.out, {}};
    }
  }
}

// All that the second GPU needs is then fetched before its first run, since the first GPU goes on to other
// rows.
void Binding::find_second_gpu() {
  const auto end = std::ranges::find(runs, kDraftHead, &Run::pass),
             first = std::ranges::find(runs.begin(), end, 2, &Run::side);
  if (first == end || std::any_of(first, end, [](const Run& run) { return run.side != 2; })) return;
  second_gpu = first - runs.begin();
  for (auto run = first + 1; run < end; ++run)
    std::ranges::copy(std::exchange(run->inputs, {}), std::back_inserter(first->inputs));
}

}  // namespace strata
