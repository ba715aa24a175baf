// ATTEND has two kernels: one takes a row at a time, and one takes tiles of prompt rows that see every key.
#pragma once

#include "cpu/cells.h"

namespace strata::cpu {

struct Attention {
  explicit Attention(const strata_op& op)
      : op(op),
        width(op.in[1].width / op.key_heads),
        groups(divide_up(width, 32)),
        sharing(op.heads / op.key_heads),
        cell_bytes(groups * (op.cache == STRATA_F16 ? HalfCell::kGroupBytes : ByteCell::kGroupBytes)),
        to_values(STRATA_PAGE_TOKENS * cell_bytes) {}

  uint8_t* key(const strata_span& span, int key_head, unsigned position) const {
    return static_cast<uint8_t*>(span.pages[position / STRATA_PAGE_TOKENS]) + op.state_offset +
           key_head * 2 * to_values + position % STRATA_PAGE_TOKENS * cell_bytes;
  }

  // Rows before this position see every key.
  int dense_end() const { return op.in[3].width ? (op.in[3].width + 1) * op.step - 1 : INT32_MAX; }

  // Applies the output gate, if there is one, to a finished head.
  void gate(int row, int head) const {
    if (!op.in[4].width) return;
    const float* gates = at(op.in[4], row) + (head + 1) * (op.in[4].width / op.heads) - width;
    float* out = at(op.out, row) + head * width;
    for_lanes(width, [&](auto lanes) { lanes.set(out, lanes(out) * sigmoid(lanes(gates))); });
  }

  void with_cell(auto visit) const { op.cache == STRATA_F16 ? visit(HalfCell{}) : visit(ByteCell{}); }

  const strata_op& op;
  int width, groups;
  int sharing;  // query heads for each key head
  size_t cell_bytes, to_values;
};

void attend_by_rows(const Attention& attention, const Step& step);   // decode rows, and sparse prompt rows
void attend_by_tiles(const Attention& attention, const Step& step);  // the other prompt rows

}  // namespace strata::cpu
