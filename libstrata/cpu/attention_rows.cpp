// Attention a row at a time, straight from the cells. A decode row's keys are split among the threads at
// fixed places, so that its result depends on neither the batch nor the number of threads.
#include "cpu/attention.h"

namespace strata::cpu {
namespace {

constexpr int kSplitKeys = 256, kHeadsTogether = 3;

// One row's keys `first` to `first + count`, counting those that it can see.
struct Split {
  int row, first, count;
};

// A head's result over a split: values summed with the weights exp(score - top), and the weights' total.
struct Summary {
  float top, total;
};

int visible_keys(const Attention& a, int position) {
  return position < a.dense_end() ? position + 1 : a.op.in[3].width * a.op.step + (position + 1) % a.op.step;
}

void list_cells(const Attention& a, const Step& step, const Split& split, int key_head,
                const uint8_t** cells) {
  const strata_span& span = step.span(split.row);
  const int position = step.position(split.row), size = a.op.step, chosen = a.op.in[3].width;
  if (position < a.dense_end()) {
    for (int j = 0; j < split.count; ++j) cells[j] = a.key(span, key_head, split.first + j);
  } else {
    const int complete = (position + 1) / size;
    for (int j = 0, slot = split.first / size, within = split.first % size; j < split.count;
         ++slot, within = 0) {
      const float listed = slot < chosen ? at(a.op.in[3], split.row)[slot] : -1;
      const int block = slot == chosen ? complete : listed >= 0 && listed < float(complete) ? int(listed) : 0;
      for (; within < size && j < split.count; ++within)
        cells[j++] = a.key(span, key_head, block * size + within);
    }
  }
  std::fill_n(cells + split.count, kCellsAhead, cells[split.count - 1]);
}

Summary to_weights(float* scores, int count) {
  std::fill(scores + count, scores + round_up(count, 8), -INFINITY);
  Floats tops = load<Floats>(scores), totals{};
  for (int j = 8; j < count; j += 8) tops = maximum(tops, load<Floats>(scores + j));
  const float top = largest(tops);
  for (int j = 0; j < count; j += 8) {
    const Floats weights = exp(load<Floats>(scores + j) - top);
    store(scores + j, weights);
    totals = totals + weights;
  }
  return {top, sum(totals)};
}

// sums[h] += weights[h * stride + j] * the value beside cells[j]
template <class Cell, int kHeads>
void blend_values(const Attention& a, const float* weights, size_t stride, const uint8_t* const* cells,
                  int count, float* sums) {
  for (int first = 0; first < count; first += kCellsAhead) {
    for (int g = 0; g < a.groups; ++g) {
      const size_t offset = a.to_values + g * Cell::kGroupBytes;
      Floats totals[kHeads][4];
      STRATA_UNROLL for (int i = 0; i < 4 * kHeads; ++i) {
        totals[i / 4][i % 4] = load<Floats>(sums + (i / 4 * a.groups + g) * 32 + i % 4 * 8);
      }
      for (int j = first; j < std::min(count, first + kCellsAhead); ++j) {
        const uint8_t* group = cells[j] + offset;
        __builtin_prefetch(cells[j + kCellsAhead] + offset);
        Floats scaled[kHeads];
        STRATA_UNROLL for (int h = 0; h < kHeads; ++h) scaled[h] =
            Cell::scale(group) * weights[h * stride + j];
        STRATA_UNROLL for (int i = 0; i < 4; ++i) {
          const Floats value = Cell::eight(group, i);
          STRATA_UNROLL for (int h = 0; h < kHeads; ++h) totals[h][i] = fma(scaled[h], value, totals[h][i]);
        }
      }
      STRATA_UNROLL for (int i = 0; i < 4 * kHeads; ++i) {
        store(sums + (i / 4 * a.groups + g) * 32 + i % 4 * 8, totals[i / 4][i % 4]);
      }
    }
  }
}

// Joins one head's splits, which lie `stride` heads apart.
void merge(const Attention& a, const Summary* summaries, const float* sums, int splits, size_t stride,
           float* out) {
  float top = summaries[0].top, total = 0;
  for (int s = 1; s < splits; ++s) top = std::max(top, summaries[s * stride].top);
  std::fill_n(out, a.width, 0.0f);
  for (int s = 0; s < splits; ++s, summaries += stride, sums += stride * a.groups * 32) {
    const float share = std::exp(summaries->top - top);
    total += share * summaries->total;
    for_lanes(a.width, [&](auto lanes) { lanes.set(out, lanes(out) + lanes(sums) * share); });
  }
  for_lanes(a.width, [&](auto lanes) { lanes.set(out, lanes(out) * (1 / total)); });
}

}  // namespace

void attend_by_rows(const Attention& a, const Step& step) {
  auto for_splits = [&](auto visit) {
    for (int row = 0; row < step.rows; ++row) {
      if (row >= step.decode_rows && step.position(row) < a.dense_end()) continue;
      const int keys = visible_keys(a, step.position(row)), each = row < step.decode_rows ? kSplitKeys : keys;
      for (int first = 0; first < keys; first += each) visit(Split{row, first, std::min(each, keys - first)});
    }
  };
  int count = 0, longest = 0;
  for_splits([&](const Split& split) { ++count, longest = std::max(longest, split.count); });
  if (count == 0) return;
  Split* splits = step.allocate<Split>(count);
  for_splits([next = splits](const Split& split) mutable { *next++ = split; });

  const int heads = a.op.heads, padded = a.groups * 32, stride = round_up(longest, 8);
  Summary* summaries = step.allocate<Summary>(size_t(count) * heads);
  float* sums = step.allocate<float>(size_t(count) * heads * padded);
  const auto cells = step.allocate_per_thread<const uint8_t*>(longest + kCellsAhead);
  const auto queries = step.allocate_per_thread<float>(a.sharing * padded);
  const auto scores = step.allocate_per_thread<float>(kHeadsTogether * stride);
  step.parallel(count * a.op.key_heads, [&](int index, int thread) {
    const int key_head = index / count, head = key_head * a.sharing;
    const Split& split = splits[index % count];
    const size_t result = size_t(index % count) * heads + head;
    list_cells(a, step, split, key_head, cells[thread]);
    pad_queries(at(a.op.in[0], split.row) + head * a.width, a.sharing, a.width, a.op.scale, queries[thread]);
    std::fill_n(sums + result * padded, a.sharing * padded, 0.0f);
    a.with_cell([&]<class Cell>(Cell) {
      for_tiles<kHeadsTogether>(a.sharing, [&](int h, auto some) {
        score_cells<Cell, some>(queries[thread] + h * padded, cells[thread], split.count, a.groups,
                                scores[thread], stride);
        for (int i = 0; i < some; ++i)
          summaries[result + h + i] = to_weights(scores[thread] + i * stride, split.count);
        blend_values<Cell, some>(a, scores[thread], stride, cells[thread], split.count,
                                 sums + (result + h) * padded);
      });
    });
  });

  step.for_rows(a.op.out.width, [&](int row) {
    const auto [begin, end] = std::equal_range(splits, splits + count, Split{row, 0, 0},
                                               [](const Split& x, const Split& y) { return x.row < y.row; });
    for (int head = 0; begin < end && head < heads; ++head) {
      const size_t result = (begin - splits) * heads + head;
      merge(a, summaries + result, sums + result * padded, int(end - begin), heads,
            at(a.op.out, row) + head * a.width);
      a.gate(row, head);
    }
  });
}

}  // namespace strata::cpu
