// ATTEND, as its kernels see it. rotate.cu stores the keys and values where it has just rotated the keys.
#pragma once

#include "gpu/cells.h"

namespace strata::gpu {

struct Attention {
  View q, k, v, selection, gate, out;
  int heads, key_heads, width, value_width, block;
  uint32_t format;
  float scale;
  size_t state_offset;
  int window;
  const float* sinks;  // null, or each head's score for a key whose value is zero
  int gate_stride;     // from one head to the next

  STRATA_INLINE int to_values() const { return v.width ? STRATA_PAGE_TOKENS * cell_bytes(format, width) : 0; }
  STRATA_INLINE uint8_t* key(const Row& row, int key_head, unsigned position) const {
    return row.pages[(window ? row.window_pages : 0) + position / STRATA_PAGE_TOKENS] + state_offset +
           (key_head * (v.width ? 2 : 1) * STRATA_PAGE_TOKENS + position % STRATA_PAGE_TOKENS) *
               cell_bytes(format, width);
  }
  STRATA_INLINE bool is_sparse(const Row& row) const {
    return selection.width && (row.position + 1) / block > selection.width;
  }
  STRATA_INLINE int visible(const Row& row) const {
    if (window) return smaller(window, row.position + 1);
    return is_sparse(row) ? selection.width * block + (row.position + 1) % block : row.position + 1;
  }
  // The key at this position, or at this place in a selection or a window.
  STRATA_INLINE const uint8_t* visible_key(const Row& row, int index, int key_head, int position) const {
    if (is_sparse(row)) {
      const int slot = position / block, complete = (row.position + 1) / block;
      const float listed = slot < selection.width ? selection[index][slot] : -1;
      const int chosen = slot == selection.width                   ? complete
                         : listed >= 0 && listed < float(complete) ? int(listed)
                                                                   : 0;
      position = chosen * block + position % block;
    }
    return key(row, key_head, window ? position + row.position + 1 - visible(row) : position);
  }
  STRATA_INLINE float gain(int row, int head, int i) const {
    return gate.width ? sigmoid(gate[row][(head + 1) * gate_stride - value_width + i]) : 1;
  }
  STRATA_INLINE void finish(int row, int head, int i, float value) const {
    out[row][head * value_width + i] = value * gain(row, head, i);
  }
};

Attention attention_of(const strata_op& op, const Loader& loader);

// Once the step's keys and values are stored.
void attend_to_stored(Step& step, const Attention& attention);

}  // namespace strata::gpu
