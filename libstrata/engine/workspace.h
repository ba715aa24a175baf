// The memory that steps compute in.
//
// Decode steps have a binding that lasts. On a device, a prompt borrows its far larger one from the experts,
// and gives it back when decoding goes on. The two share nothing, so a decode step can run while a prompt's
// is paused.
#pragma once

#include <optional>

#include "engine/binding.h"
#include "engine/offloads.h"

namespace strata {

class Workspace {
 public:
  Workspace(const Placement& placement, const Offloads& offloads, uint32_t slice_rows, uint32_t outputs);

  // Takes all the memory that the step needs, since none can be had from the experts once it has begun.
  // A step `within` another leaves that one's memory alone.
  const Binding& prepare(Pass pass, std::span<const Slice> slices, bool within, bool must_stream);

  bool is_borrowed(const Binding& binding) const { return &binding != &lasting_; }

 private:
  bool streams(std::span<const Slice> slices) const;
  void give_back(bool with_binding);

  const Placement& placement_;
  const Offloads& offloads_;
  const uint32_t slice_rows_, outputs_;
  HostBuffers lasting_host_, borrowed_host_;
  const Binding lasting_;
  std::optional<Binding> borrowed_;
};

}  // namespace strata
