// Attention a row at a time, straight from the cells. A decode row's blocks of keys are shared out among the
// threads.
#include <span>

#include "cpu/attention.h"

namespace strata::cpu {
namespace {

constexpr int kHeadsTogether = 3, kTaskHeads = 18;
constexpr int kKeysTogether = 32;  // whose scores are summed side by side, since each is one long chain
static_assert(kKeysTogether <= kCellsAhead && kBlockKeys % kKeysTogether == 0);

// One row's keys from `begin` to `end`, counting those that it can see: all of them, or else one block.
struct Task {
  int row, begin, end;
  int slot;  // where a block's results wait for the others, or -1
};

// Calls visit(d, values) with dimension d of a group, in eight cells.
template <class Cell>
STRATA_INLINE void transpose_group(Cell, const uint8_t* const* cells, size_t offset, auto visit) {
  STRATA_UNROLL for (int i = 0; i < 4; ++i) {
    Ints square[8];
    STRATA_UNROLL for (int j = 0; j < 8; ++j) square[j] = bits_as<Ints>(Cell::eight(cells[j] + offset, i));
    transpose(square);
    STRATA_UNROLL for (int d = 0; d < 8; ++d) visit(8 * i + d, bits_as<Floats>(square[d]));
  }
}

// Bytes are transposed four to a lane, and each is then read as that lane's top byte.
STRATA_INLINE void transpose_group(ByteCell, const uint8_t* const* cells, size_t offset, auto visit) {
  const auto halves = gather_shorts([&](int j) { return cells[j] + offset; });
  const Floats scales = load_halves(&halves) * 0x1p-24f;
  Ints quads[8];
  STRATA_UNROLL for (int j = 0; j < 8; ++j) quads[j] = load<Ints>(cells[j] + offset + 2);
  transpose(quads);
  STRATA_UNROLL for (int d = 0; d < 32; ++d) {
    visit(d, to_floats(quads[d / 4] << (24 - d % 4 * 8) & -0x1000000) * scales);
  }
}

// scores[h][j] = queries[h] . cells[j]
template <class Cell>
void score_keys(const Attention& a, const float* queries, int heads, const uint8_t* const* cells, int count,
                float (*scores)[kBlockKeys]) {
  constexpr int kAcross = kKeysTogether / kLanes;
  for (int first = 0; first < count; first += kKeysTogether) {
    const bool is_last = first + kKeysTogether >= count;  // and then the first values come next
    const uint8_t* const* next = is_last ? cells : cells + first + kKeysTogether;
    const size_t next_offset = is_last ? a.to_values : 0;
    for (int g = 0; g < a.groups; ++g) {
      const size_t offset = g * Cell::kGroupBytes;
      alignas(Vec) float keys[32][kKeysTogether];
      for (int j = 0; j < kKeysTogether; j += 8) {
        STRATA_UNROLL for (int i = 0; i < 8; ++i) __builtin_prefetch(next[j + i] + next_offset + offset);
        transpose_group(Cell{}, cells + first + j, offset,
                        [&](int d, Floats values) { store(&keys[d][j], values); });
      }
      for_tiles<kHeadsTogether>(heads, [&](int head, auto some) {
        Vec sums[some][kAcross];
        STRATA_UNROLL for (int i = 0; i < some.value * kAcross; ++i) {
          sums[i / kAcross][i % kAcross] =
              g ? load<Vec>(&scores[head + i / kAcross][first + i % kAcross * kLanes]) : Vec{};
        }
        for (int d = 0; d < std::min(32, a.width - 32 * g); ++d) {
          STRATA_UNROLL for (int h = 0; h < some.value; ++h) {
            const Vec query = splat<Vec>(queries[((head + h) * a.groups + g) * 32 + d]);
            STRATA_UNROLL for (int v = 0; v < kAcross; ++v) {
              sums[h][v] = fma(load<Vec>(&keys[d][v * kLanes]), query, sums[h][v]);
            }
          }
        }
        STRATA_UNROLL for (int i = 0; i < some.value * kAcross; ++i) {
          store(&scores[head + i / kAcross][first + i % kAcross * kLanes], sums[i / kAcross][i % kAcross]);
        }
      });
    }
  }
}

// The first `hidden` keys get no weight.
Softmax<float> to_weights(float* scores, int hidden, int count) {
  std::fill_n(scores, hidden, -INFINITY);
  std::fill(scores + count, scores + round_up(count, 8), -INFINITY);
  Floats tops = splat<Floats>(kNoScore), chains{};
  for (int j = 0; j < count; j += 8) tops = maximum(tops, load<Floats>(scores + j));
  const float top = largest(tops);
  for (int j = 0; j < count; j += 8) {
    const Floats weights = exp(load<Floats>(scores + j) - top);
    store(scores + j, weights);
    chains = chains + weights;
  }
  return {top, sum_chains([&](int i) { return chains[i]; })};
}

// sums[h] += weights[h][j] * the value beside cells[j]
template <class Cell, int kHeads>
void blend_values(const Attention& a, const float (*weights)[kBlockKeys], const uint8_t* const* cells,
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
        STRATA_UNROLL for (int i = 0; i < 4; ++i) {
          const Floats value = Cell::eight(group, i) * Cell::scale(group);
          STRATA_UNROLL for (int h = 0; h < kHeads; ++h) {
            totals[h][i] = fma(value, splat<Floats>(weights[h][j]), totals[h][i]);
          }
        }
      }
      STRATA_UNROLL for (int i = 0; i < 4 * kHeads; ++i) {
        store(sums + (i / 4 * a.value_groups + g) * 32 + i % 4 * 8, totals[i / 4][i % 4]);
      }
    }
  }
}

// Joins the blocks of one head of one row, in its output.
class HeadOutput {
 public:
  HeadOutput() = default;
  HeadOutput(const Attention& a, int row, int head)
      : a_(&a),
        row_(row),
        head_(head),
        out_(at(a.op.out, row) + head * a.value_width),
        softmax_(spread(a.opening(head))) {
    std::fill_n(out_, a.value_width, 0.0f);
  }

  void add(Softmax<float> block, const float* sums) {
    const auto shares = softmax_.join(spread(block));
    for_lanes(a_->value_width, [&](auto lanes) { lanes.set(out_, shares.join(lanes(out_), lanes(sums))); });
  }

  void finish() const {
    const float factor = 1 / softmax_.total[0];
    for_lanes(a_->value_width, [&](auto lanes) { lanes.set(out_, lanes(out_) * factor); });
    a_->gate(row_, head_);
  }

 private:
  static Softmax<Floats> spread(Softmax<float> one) {
    return {splat<Floats>(one.top), splat<Floats>(one.total)};
  }

  const Attention* a_;
  int row_, head_;
  float* out_;
  Softmax<Floats> softmax_;
};

// Some heads' results over one block of a row's keys. `sums` has whole groups for each head.
void attend_to_block(const Attention& a, const Step& step, int row, int key_head, int first, int count,
                     const float* queries, int heads, Softmax<float>* softmaxes, float* sums) {
  const uint8_t* cells[kBlockKeys + kCellsAhead];
  a.list_cells(step, row, key_head, first, count, cells);
  std::fill_n(cells + count, kCellsAhead, cells[count - 1]);
  const int hidden = std::max(0, a.first_key(step.position(row)) - first), padded = a.value_groups * 32;
  std::fill_n(sums, heads * padded, 0.0f);
  alignas(Vec) float scores[kTaskHeads][kBlockKeys];
  a.with_cell([&]<class Cell>(Cell) {
    score_keys<Cell>(a, queries, heads, cells, count, scores);
    for (int h = 0; h < heads; ++h) softmaxes[h] = to_weights(scores[h], hidden, count);
    for_tiles<kHeadsTogether>(heads, [&](int h, auto some) {
      blend_values<Cell, some>(a, scores + h, cells, count, sums + h * padded);
    });
  });
}

std::span<const Task> list_tasks(const Attention& a, const Step& step) {
  auto for_tasks = [&](auto visit) {
    for (int row = 0, slot = 0; row < step.rows; ++row) {
      const int position = step.position(row), begin = a.first_key(position), end = a.visible_keys(position);
      if (row < step.decode_rows && begin / kBlockKeys < (end - 1) / kBlockKeys) {
        a.for_blocks(begin, end,
                     [&](int first, int count) { visit(Task{row, first, first + count, slot++}); });
      } else if (row < step.decode_rows || (position >= a.dense_end() && !a.tiles_sparse_rows())) {
        visit(Task{row, begin, end, -1});
      }
    }
  };
  size_t count = 0;
  for_tasks([&](const Task&) { ++count; });
  Task* tasks = step.allocate<Task>(count);
  for_tasks([next = tasks](const Task& task) mutable { *next++ = task; });
  return {tasks, count};
}

}  // namespace

void attend_by_rows(const Attention& a, const Step& step) {
  const std::span<const Task> tasks = list_tasks(a, step);
  const int count = int(tasks.size()), heads = a.op.heads, pieces = divide_up(a.sharing, kTaskHeads);
  const size_t slots = std::ranges::count_if(tasks, [](const Task& task) { return task.slot >= 0; });
  const size_t padded = a.value_groups * 32;
  auto* softmaxes = step.allocate<Softmax<float>>(slots * heads);
  float* sums = step.allocate<float>(slots * heads * padded);
  const auto queries = step.allocate_per_thread<float>(kTaskHeads * a.groups * 32);
  const auto block_sums = step.allocate_per_thread<float>(kTaskHeads * padded);
  step.parallel(count * pieces * a.op.key_heads, [&](int index, int thread) {
    const int key_head = index / count / pieces, skipped = index / count % pieces * kTaskHeads;
    const int head = key_head * a.sharing + skipped, taken = std::min(kTaskHeads, a.sharing - skipped);
    const Task& task = tasks[index % count];
    pad_queries(at(a.op.in[0], task.row) + head * a.width, taken, a.width, a.op.scale, queries[thread]);
    if (task.slot >= 0) {
      const size_t result = size_t(task.slot) * heads + head;
      return attend_to_block(a, step, task.row, key_head, task.begin, task.end - task.begin, queries[thread],
                             taken, softmaxes + result, sums + result * padded);
    }
    HeadOutput outputs[kTaskHeads];
    for (int h = 0; h < taken; ++h) outputs[h] = HeadOutput(a, task.row, head + h);
    a.for_blocks(task.begin, task.end, [&](int first, int keys) {
      Softmax<float> block[kTaskHeads];
      attend_to_block(a, step, task.row, key_head, first, keys, queries[thread], taken, block,
                      block_sums[thread]);
      for (int h = 0; h < taken; ++h) outputs[h].add(block[h], block_sums[thread] + h * padded);
    });
    for (int h = 0; h < taken; ++h) outputs[h].finish();
  });
  if (slots == 0) return;

  // Enough heads to a task to pay for handing it out.
  const int each = int(std::clamp<size_t>(8192 * step.decode_rows / (slots * padded), 1, heads));
  const int parts = divide_up(heads, each);
  step.parallel(step.decode_rows * parts, [&](int index, int) {
    const int row = index / parts, first = index % parts * each;
    const auto blocks = std::ranges::equal_range(tasks, row, {}, &Task::row);
    for (int head = first; blocks[0].slot >= 0 && head < std::min(heads, first + each); ++head) {
      HeadOutput output(a, row, head);
      for (const Task& block : blocks) {
        const size_t result = size_t(block.slot) * heads + head;
        output.add(softmaxes[result], sums + result * padded);
      }
      output.finish();
    }
  });
}

}  // namespace strata::cpu
