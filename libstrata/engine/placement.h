// A program placed on backends: who runs each op, where its state lies, and its dense weights on the devices.
#pragma once

#include <algorithm>
#include <array>
#include <span>

#include "engine/backends.h"
#include "program/ops.h"

namespace strata {

// The bytes of state on one side.
struct StateLayout {
  uint64_t page = 0, window_page = 0, recurrent = 0;
};

enum Pass { kTrunk, kDraftHead, kPasses };

// Rows that go through the program together, as each side sees them: with the addresses of its own state.
using Slice = std::array<strata_batch, kSides>;

struct Placement {
  // An op that its accelerator declines goes to the n-gram reader if that takes it, and else to the CPU.
  // Without `uploads`, no weight is read, and the placement is only good for measuring.
  Placement(const Backends& backends, bool uploads);

  Side side_of(size_t op) const {
    return Side(std::ranges::find(sides.begin() + 1, sides.end(), devices[op]) - sides.begin()) % kSides;
  }
  static Pass pass_of(const strata_op& op) { return op.flags & STRATA_IN_DRAFT_HEAD ? kDraftHead : kTrunk; }

  // The state of a sequence that does not grow.
  uint64_t fixed_bytes(Side side) const {
    return layouts[side].recurrent + pages_in_window(window) * layouts[side].window_page;
  }
  // Sliding layers keep all the rows of a step until it ends.
  uint64_t passing_bytes(Side side, uint32_t rows) const {
    return (rows + STRATA_PAGE_TOKENS - 1) / STRATA_PAGE_TOKENS * layouts[side].window_page;
  }

  std::array<const Device*, kSides> sides{};  // who owns each one's memory; null if it is not in use
  std::vector<strata_op> ops;                 // with the shortlists; their views have no `data`
  std::vector<const Device*> devices;         // of each op
  std::vector<uint32_t> places;  // of each of the program's ops, as strata_engine_placement gives them
  std::vector<uint32_t> buffer_widths;
  std::array<StateLayout, kSides> layouts;
  uint32_t window = 0;  // the longest sliding window, in positions
  uint64_t layout_hash = 0;
  uint32_t declined_ops = 0;

 private:
  void add_shortlist(strata_op last, const Device& device);
  void lay_out_state();
  void upload_weights(const Backends& backends, Side side);

  std::array<Memory, kSides> weights_;
};

}  // namespace strata
