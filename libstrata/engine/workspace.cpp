#include "engine/workspace.h"

#include <algorithm>

namespace strata {
namespace {

constexpr uint32_t kLastingRows = 64;  // eight verification batches
constexpr uint32_t kRowGranule =
    256;  // of a borrowed binding; one this small is worth keeping for the next turn

uint32_t lasting_rows(const Placement& placement, uint32_t slice_rows, uint32_t outputs) {
  const bool on_host = !placement.sides[1] && !placement.sides[2];
  return on_host ? slice_rows : std::min(slice_rows, std::max(kLastingRows, outputs));
}

void reserve(const Binding& binding, Pass pass, std::span<const Slice> slices) {
  for (const Binding::Run& run : binding.runs_of(pass)) {
    for (const Slice& slice : slices) run.device->reserve(run.handle.get(), slice[run.side]);
  }
}

}  // namespace

Workspace::Workspace(const Placement& placement, const Offloads& offloads, uint32_t slice_rows,
                     uint32_t outputs)
    : placement_(placement),
      offloads_(offloads),
      slice_rows_(slice_rows),
      outputs_(outputs),
      lasting_host_(placement),
      borrowed_host_(placement),
      lasting_(placement, Layout(placement, lasting_rows(placement, slice_rows, outputs), outputs, false),
               lasting_host_) {}

bool Workspace::streams(std::span<const Slice> slices) const {
  for (const Offload* offload : offloads_.all()) {
    for (const Slice& slice : slices) {
      if (offload->wants_streaming(slice[kHost])) return true;
    }
  }
  return false;
}

void Workspace::give_back(bool with_binding) {
  if (with_binding) borrowed_.reset();
  for (Offload* offload : offloads_.all()) offload->release_stages();
}

const Binding& Workspace::prepare(Pass pass, std::span<const Slice> slices, bool within, bool must_stream) {
  uint32_t rows = 0;
  for (const Slice& slice : slices) rows = std::max(rows, slice[kHost].rows);
  if (within || (rows <= lasting_.rows && !must_stream && !streams(slices))) {
    const bool experts_lack_room = !std::ranges::all_of(offloads_.all(), &Offload::holds_all);
    if (experts_lack_room && !within) give_back(borrowed_ && borrowed_->rows > kRowGranule);
    reserve(lasting_, pass, slices);
    if (within || !streams(slices)) return lasting_;  // reserving may have evicted experts
  }
  try {
    if (!borrowed_ || borrowed_->rows < rows) {
      borrowed_.reset();
      const uint32_t rounded = std::min(slice_rows_, (rows + kRowGranule - 1) / kRowGranule * kRowGranule);
      borrowed_.emplace(placement_, Layout(placement_, rounded, outputs_, true), borrowed_host_);
    }
    reserve(*borrowed_, pass, slices);
  } catch (...) {
    give_back(true);
    throw;
  }
  return *borrowed_;
}

}  // namespace strata
