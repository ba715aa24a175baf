// What the engine knows about each kind of op: which shapes are valid, and what state it needs.
#pragma once

#include <cstdint>

#include "strata.h"

namespace strata {

constexpr uint32_t kNoFile = UINT32_MAX;  // strata_weight.file of a constant, once the engine has copied it

// Throws unless the op's views, weights and parameters fit together. Backends rely on this.
void check_op(const strata_op& op);

inline bool is_routed(const strata_op& op) { return op.kind == STRATA_OP_EXPERTS && op.in[1].width; }

inline bool has_axes(const strata_op& op) { return op.kind == STRATA_OP_ANGLES && op.weights[1].count; }

// Whether what `out` held before the op still counts after it.
inline bool keeps_out(const strata_op& op) {
  return (op.flags & STRATA_ACCUMULATE) || op.kind == STRATA_OP_REPLACE;
}

// The floats that the op takes from the caller for a row.
inline uint32_t value_width(const strata_op& op) {
  if (op.kind == STRATA_OP_REPLACE) return op.out.width / op.heads;
  return op.kind == STRATA_OP_INPUT ? op.out.width : 0;
}

struct StateNeed {
  bool paged;
  uint64_t bytes;       // in each page, or in each sequence
  uint32_t window = 0;  // if not 0, its pages are of another kind, of which only the last few are kept

  uint64_t padded_bytes() const { return (bytes + 63) / 64 * 64; }
};

StateNeed state_need(const strata_op& op);

// Positions that are kept before a window, so that drafts and a reply's last tokens can be taken back.
constexpr uint32_t kWindowSlack = STRATA_PAGE_TOKENS;

// The most pages that a sequence keeps for a sliding window.
constexpr uint32_t pages_in_window(uint32_t window) {
  return window ? (window + kWindowSlack) / STRATA_PAGE_TOKENS + 2 : 0;
}

// The first minor version of the ABI that knows all of this op.
uint32_t minor_version_of(const strata_op& op);

// Whether the op needs its rows' sequences, which rows that come after GATHER no longer name.
bool needs_sequence(const strata_op& op);

// The bytes of one matrix of a weight, or 0 if its format is unknown or its rows hold no whole blocks.
uint64_t matrix_bytes(const strata_weight& weight);

}  // namespace strata
