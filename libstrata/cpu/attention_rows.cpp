// Attention a row at a time, straight from the cells. A decode row's keys are split among the threads at
// fixed places, so that its result depends on neither the batch nor the number of threads.
#include "cpu/attention.h"

namespace strata::cpu {
namespace {

constexpr int kSplitKeys = 256, kHeadsTogether = 3, kTaskHeads = 18;

// One row's keys `first` to `first + count`, counting those that it can see.
struct Split {
  int row, first, count;
};

// A head's result over a split: values summed with the weights exp(score - top), and the weights' total.
struct Summary {
  float top, total;
};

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
    for (int g = 0; g < a.value_groups; ++g) {
      const size_t offset = a.to_values + g * Cell::kGroupBytes;
      Floats totals[kHeads][4];
      STRATA_UNROLL for (int i = 0; i < 4 * kHeads; ++i) {
        totals[i / 4][i % 4] = load<Floats>(sums + (i / 4 * a.value_groups + g) * 32 + i % 4 * 8);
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
        store(sums + (i / 4 * a.value_groups + g) * 32 + i % 4 * 8, totals[i / 4][i % 4]);
      }
    }
  }
}

// Joins one head's splits, which lie `stride` heads apart.
void merge(const Attention& a, int head, const Summary* summaries, const float* sums, int splits,
           size_t stride, float* out) {
  float top = summaries[0].top, total = 0;
  for (int s = 1; s < splits; ++s) top = std::max(top, summaries[s * stride].top);
  if (!a.sinks.empty()) {
    top = std::max(top, a.sinks[head]);
    total = std::exp(a.sinks[head] - top);
  }
  std::fill_n(out, a.value_width, 0.0f);
  for (int s = 0; s < splits; ++s, summaries += stride, sums += stride * a.value_groups * 32) {
    const float share = std::exp(summaries->top - top);
    total += share * summaries->total;
    for_lanes(a.value_width, [&](auto lanes) { lanes.set(out, lanes(out) + lanes(sums) * share); });
  }
  for_lanes(a.value_width, [&](auto lanes) { lanes.set(out, lanes(out) * (1 / total)); });
}

}  // namespace

void attend_by_rows(const Attention& a, const Step& step) {
  auto for_splits = [&](auto visit) {
    for (int row = 0; row < step.rows; ++row) {
      if (row >= step.decode_rows && (step.position(row) < a.dense_end() || a.tiles_sparse_rows())) continue;
      const int keys = a.visible_keys(step.position(row)), each = row < step.decode_rows ? kSplitKeys : keys;
      for (int first = a.first_key(step.position(row)); first < keys; first += each)
        visit(Split{row, first, std::min(each, keys - first)});
    }
  };
  int count = 0, longest = 0;
  for_splits([&](const Split& split) {
    ++count;
    longest = std::max(longest, split.count);
  });
  if (count == 0) return;
  Split* splits = step.allocate<Split>(count);
  for_splits([next = splits](const Split& split) mutable { *next++ = split; });

  const int heads = a.op.heads, padded = a.value_groups * 32, stride = round_up(longest, 8);
  const int query_floats = a.groups * 32, pieces = divide_up(a.sharing, kTaskHeads);
  Summary* summaries = step.allocate<Summary>(size_t(count) * heads);
  float* sums = step.allocate<float>(size_t(count) * heads * padded);
  const auto cells = step.allocate_per_thread<const uint8_t*>(longest + kCellsAhead);
  const auto queries = step.allocate_per_thread<float>(kTaskHeads * query_floats);
  const auto scores = step.allocate_per_thread<float>(kHeadsTogether * stride);
  step.parallel(count * pieces * a.op.key_heads, [&](int index, int thread) {
    const int key_head = index / count / pieces, skipped = index / count % pieces * kTaskHeads;
    const int head = key_head * a.sharing + skipped, taken = std::min(kTaskHeads, a.sharing - skipped);
    const Split& split = splits[index % count];
    const size_t result = size_t(index % count) * heads + head;
    a.list_cells(step, split.row, key_head, split.first, split.count, cells[thread]);
    std::fill_n(cells[thread] + split.count, kCellsAhead, cells[thread][split.count - 1]);
    pad_queries(at(a.op.in[0], split.row) + head * a.width, taken, a.width, a.op.scale, queries[thread]);
    std::fill_n(sums + result * padded, taken * padded, 0.0f);
    a.with_cell([&]<class Cell>(Cell) {
      for_tiles<kHeadsTogether>(taken, [&](int h, auto some) {
        score_cells<Cell, some>(queries[thread] + h * query_floats, cells[thread], split.count, a.groups,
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
      merge(a, head, summaries + result, sums + result * padded, int(end - begin), heads,
            at(a.op.out, row) + head * a.value_width);
      a.gate(row, head);
    }
  });
}

}  // namespace strata::cpu
