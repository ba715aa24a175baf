// A sequence's tokens and state. The engine never looks inside state, so every kind has the same operations.
#pragma once

#include <array>
#include <deque>
#include <span>

#include "engine/block_pool.h"
#include "engine/embedded_rows.h"
#include "engine/placement.h"

namespace strata {

// Copying a Sequence forks it. A shared page is copied before it is written, and a step writes recurrent
// state to a new block, so no copy ever sees another change.
struct Sequence {
  std::vector<int32_t> tokens;  // with the placeholder for each of `embedded`
  EmbeddedRows embedded;
  std::vector<Memory> pages[kSides];
  std::vector<Memory> window_pages[kSides];  // of sliding layers; null before `first_window_page`
  Memory recurrent[kSides];
  uint32_t replay = 0;  // rows that `recurrent` has recorded but not applied: see strata_span
  uint32_t first_window_page = 0;
  uint32_t window_floor = 0;  // the least length whose window lies in the pages that are left

  uint32_t length() const { return uint32_t(tokens.size()); }
  uint32_t floor() const;
  void append(std::span<const int32_t> ids, int32_t placeholder);  // tokens alone
  void copy_ids(std::span<int32_t> ids) const;  // the first so many, as the caller gave them
  void keep(uint32_t length);
  void truncate(uint32_t length);  // tokens and pages alone; recurrent state is the caller's concern
  void slide(uint32_t window);     // lets go of the pages that the window has left behind
  void drop_window_pages(uint32_t first_kept, uint32_t window);
};

// Where sequences get their state.
class StateStore {
 public:
  StateStore(const Placement& placement, std::span<const Accelerator> accelerators, uint64_t limit,
             uint32_t max_rows);

  uint64_t used_bytes() const { return budget_.used; }
  uint32_t window() const { return placement_.window; }
  Sequence empty() const;

  // Gives the sequence pages of its own for its positions up to `length`. Its tokens are unchanged.
  void make_room(Sequence& sequence, uint32_t length);

  Memory take_recurrent(Side side) { return recurrent_[side].take(); }
  // Blocks for this many sequences to decode a while, as far as there is room. Holding them keeps that free.
  std::vector<Memory> take_headroom(size_t sequences);
  void expect_spans(size_t count);

  uint64_t exported_size(uint32_t length, uint32_t first_window_page) const;
  void export_to(const Sequence& sequence, uint8_t* bytes) const;
  Sequence import_from(std::span<const uint8_t> bytes);  // its tokens are the ids, unchecked

 private:
  void extend(std::vector<Memory>& pages, BlockPool& pool, Side side, uint32_t from, uint32_t to);
  void for_blocks(const Sequence& sequence, auto visit) const;

  const Placement& placement_;
  Budget budget_;
  std::deque<BlockPool> pages_, window_pages_, recurrent_;
  std::array<Memory, kSides> zeros_;
};

constexpr uint32_t pages_for(uint32_t length) {
  return (length + STRATA_PAGE_TOKENS - 1) / STRATA_PAGE_TOKENS;
}

}  // namespace strata
