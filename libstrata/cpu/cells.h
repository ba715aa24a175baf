// Cells of paged state: one head's key or value at one position, in groups of 32 padded with zeros.
#pragma once

#include "cpu/op.h"

namespace strata::cpu {

// A group's values are scale(group) * eight(group, i), for i below 4. That product is exact.
struct ByteCell {
  static constexpr int kGroupBytes = 34;
  STRATA_INLINE static Floats scale(const uint8_t* group) { return splat_half(group); }
  STRATA_INLINE static Floats eight(const uint8_t* group, int i) {
    return to_floats(widen_i8(group + 2 + 8 * i));
  }
  static void write(uint8_t* group, const float* values) {
    const Group packed = quantize(values);
    uint16_t halves[8];
    store_halves(halves, splat<Floats>(packed.scale));
    store(group, halves[0]);
    store(group + 2, narrow(packed.codes));
  }
};

struct HalfCell {
  static constexpr int kGroupBytes = 64;
  STRATA_INLINE static Floats scale(const uint8_t*) { return splat<Floats>(1.0f); }
  STRATA_INLINE static Floats eight(const uint8_t* group, int i) { return load_halves(group + 16 * i); }
  static void write(uint8_t* group, const float* values) {
    const Floats lowest = splat<Floats>(-65504.0f);  // saturating keeps an infinity out of every later row
    for (int i = 0; i < 32; i += 8) {
      store_halves(group + 2 * i, -maximum(lowest, -maximum(lowest, load<Floats>(values + i))));
    }
  }
};

struct FloatCell {
  static constexpr int kGroupBytes = 128;
  STRATA_INLINE static Floats scale(const uint8_t*) { return splat<Floats>(1.0f); }
  STRATA_INLINE static Floats eight(const uint8_t* group, int i) { return load<Floats>(group + 32 * i); }
  static void write(uint8_t* group, const float* values) { std::memcpy(group, values, kGroupBytes); }
};

template <class Cell>
void write_cell(uint8_t* cell, const float* values, int width) {
  for (int i = 0; i < width; i += 32, cell += Cell::kGroupBytes) {
    float padded[32] = {};
    if (width - i < 32) std::copy(values + i, values + width, padded);
    Cell::write(cell, width - i < 32 ? padded : values + i);
  }
}

// Copies `heads` vectors of `width`, times `scale`, padding each to whole groups.
inline void pad_queries(const float* from, int heads, int width, float scale, float* to) {
  const int padded = round_up(width, 32);
  for (int head = 0; head < heads; ++head, from += width, to += padded) {
    for_lanes(width, [&](auto lanes) { lanes.set(to, lanes(from) * scale); });
    std::fill(to + width, to + padded, 0.0f);
  }
}

constexpr int kCellsAhead = 32;  // a list of cells ends with this many repeats, for prefetching and for tails

// scores[h * stride + j] = queries[h] . cells[j], for j up to `count` rounded up to 8.
template <class Cell, int kHeads>
void score_cells(const float* queries, const uint8_t* const* cells, int count, int groups, float* scores,
                 size_t stride) {
  for (int first = 0; first < count; first += 8) {
    Floats totals[kHeads][8];
    for (int j = 0; j < 8; ++j) {
      Floats sums[kHeads] = {};
      for (int g = 0; g < groups; ++g) {
        const uint8_t* group = cells[first + j] + g * Cell::kGroupBytes;
        __builtin_prefetch(cells[first + j + kCellsAhead - 8] + g * Cell::kGroupBytes);
        Floats partial[kHeads];
        STRATA_UNROLL for (int i = 0; i < 4; ++i) {
          const Floats key = Cell::eight(group, i);
          STRATA_UNROLL for (int h = 0; h < kHeads; ++h) {
            const Floats query = load<Floats>(queries + (h * groups + g) * 32 + 8 * i);
            partial[h] = i ? fma(query, key, partial[h]) : query * key;
          }
        }
        STRATA_UNROLL for (int h = 0; h < kHeads; ++h) sums[h] = fma(partial[h], Cell::scale(group), sums[h]);
      }
      STRATA_UNROLL for (int h = 0; h < kHeads; ++h) totals[h][j] = sums[h];
    }
    STRATA_UNROLL for (int h = 0; h < kHeads; ++h) store(scores + h * stride + first, sum_each(totals[h]));
  }
}

}  // namespace strata::cpu
