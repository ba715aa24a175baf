// ATTEND has two kernels: one takes a row at a time, and one takes tiles of queries that see the same keys.
//
// Both give the same bits. Keys go in blocks that begin at multiples of kBlockKeys, and each block has a
// softmax of its own. A score is summed in the order of its dimensions, and a block's values in the order of
// their keys. Blocks are then joined in order. A hidden key has a weight of exactly zero, so it changes
// nothing.
#pragma once

#include <cfloat>

#include "cpu/cells.h"
#include "cpu/tile.h"

namespace strata::cpu {

constexpr int kBlockKeys = 128;

// Below every score. It is finite, since a window may hide a whole block from some queries of a tile.
constexpr float kNoScore = -FLT_MAX;

// A softmax over some keys, whose weights are exp(score - top).
template <class V>
struct Softmax {
  V top, total;

  // What the sums of values so far, and those of the next block, are multiplied by when the two are joined.
  struct Shares {
    V ours, theirs;
    STRATA_INLINE V join(V our_sum, V their_sum) const { return fma(our_sum, ours, their_sum * theirs); }
  };

  STRATA_INLINE Shares join(const Softmax& block) {
    const V highest = maximum(top, block.top);
    const Shares shares = {exp(top - highest), exp(block.top - highest)};
    top = highest;
    total = shares.join(total, block.total);
    return shares;
  }
};

// A block's weights are added in eight chains, by the key's number modulo 8. This joins those.
STRATA_INLINE auto sum_chains(auto chain) {
  return ((chain(0) + chain(4)) + (chain(2) + chain(6))) + ((chain(1) + chain(5)) + (chain(3) + chain(7)));
}

struct Attention {
  explicit Attention(const strata_op& op)
      : op(op),
        width(op.in[1].width / op.key_heads),
        groups(divide_up(width, 32)),
        value_width(op.heads ? op.out.width / op.heads : 0),
        value_groups(divide_up(value_width, 32)),
        sharing(op.heads / op.key_heads),
        cell_bytes(groups * (op.cache == STRATA_F16 ? HalfCell::kGroupBytes : ByteCell::kGroupBytes)),
        to_values(op.in[2].width ? STRATA_PAGE_TOKENS * cell_bytes : 0),
        sinks(widen(op.weights[0])) {}

  uint8_t* key(const strata_span& span, int key_head, unsigned position) const {
    void* const* pages = span.pages + (op.window ? span.window_pages : 0);
    return static_cast<uint8_t*>(pages[position / STRATA_PAGE_TOKENS]) + op.state_offset +
           key_head * (STRATA_PAGE_TOKENS * cell_bytes + to_values) +
           position % STRATA_PAGE_TOKENS * cell_bytes;
  }

  // Rows before this position see every key.
  int dense_end() const { return op.in[3].width ? (op.in[3].width + 1) * op.step - 1 : INT32_MAX; }

  // Keys are counted from position 0, or along a selection. A window hides those before this one.
  int first_key(int position) const { return op.window ? std::max(0, position + 1 - int(op.window)) : 0; }

  int visible_keys(int position) const {
    return position < dense_end() ? position + 1 : op.in[3].width * op.step + (position + 1) % op.step;
  }

  // Whether one row's heads fill a tile by themselves, so that it need not share its keys with other rows.
  bool tiles_sparse_rows() const { return sharing >= kPanel; }

  // The keys `first` to `first + count` of a row, counting those that it can see.
  void list_cells(const Step& step, int row, int key_head, int first, int count,
                  const uint8_t** cells) const {
    const strata_span& span = step.span(row);
    const int position = step.position(row), size = op.step, chosen = op.in[3].width;
    if (position < dense_end()) {
      // A page at a time, or GCC would use a gather, which is slow on AMD and wrong in qemu 7.
      for (int j = 0; j < count;) {
        const int end = std::min(count, round_up(first + j + 1, STRATA_PAGE_TOKENS) - first);
        for (const uint8_t* cell = key(span, key_head, first + j); j < end; cell += cell_bytes)
          cells[j++] = cell;
      }
      return;
    }
    const int complete = (position + 1) / size;
    for (int j = 0, slot = first / size, within = first % size; j < count; ++slot, within = 0) {
      const float listed = slot < chosen ? at(op.in[3], row)[slot] : -1;
      const int block = slot == chosen ? complete : listed >= 0 && listed < float(complete) ? int(listed) : 0;
      for (; within < size && j < count; ++within) cells[j++] = key(span, key_head, block * size + within);
    }
  }

  // Calls visit(first, count) on each block of the keys from `begin` to `end`. The first block begins with up
  // to seven earlier keys, so that its chains are those of any other. They lie in the same page.
  static void for_blocks(int begin, int end, auto visit) {
    for (int first = begin / 8 * 8; first < end; first = round_up(first + 1, kBlockKeys)) {
      visit(first, std::min(end, round_up(first + 1, kBlockKeys)) - first);
    }
  }

  // What a head's softmax holds before its first key.
  Softmax<float> opening(int head) const {
    return sinks.empty() ? Softmax<float>{kNoScore, 0} : Softmax<float>{sinks[head], 1};
  }

  // Applies the output gate, if there is one, to a finished head.
  void gate(int row, int head) const {
    if (!op.in[4].width) return;
    const float* gates = at(op.in[4], row) + (head + 1) * (op.in[4].width / op.heads) - value_width;
    float* out = at(op.out, row) + head * value_width;
    for_lanes(value_width, [&](auto lanes) { lanes.set(out, lanes(out) * sigmoid(lanes(gates))); });
  }

  void with_cell(auto visit) const { op.cache == STRATA_F16 ? visit(HalfCell{}) : visit(ByteCell{}); }

  const strata_op& op;
  int width, groups, value_width, value_groups;
  int sharing;  // query heads for each key head
  size_t cell_bytes;
  size_t to_values;          // from a key; 0 in latent attention
  std::vector<float> sinks;  // empty, or each head's score for a key whose value is zero
};

// Decode rows, and sparse rows with few heads.
void attend_by_rows(const Attention& attention, const Step& step);

// The other prompt rows.
void attend_by_tiles(const Attention& attention, const Step& step);

// ATTEND_ALL, which has no cells.
void attend_all_by_tiles(const Attention& attention, const Step& step);

}  // namespace strata::cpu
