// SELECT: sparse attention's choice of blocks.
#include "cpu/cells.h"

namespace strata::cpu {
namespace {

template <class Cell>
class Select {
 public:
  explicit Select(const strata_op& op)
      : op_(op), width_(op.in[1].width), groups_(divide_up(width_, 32)), kept_(op.out.width) {}

  void operator()(const Step& step) const {
    int most = 0;
    for (int row = 0; row < step.rows; ++row) {
      const int complete = blocks(step, row);
      most = std::max(most, complete);
      if ((step.position(row) + 1) % op_.step == 0) {
        write_cell<Cell>(cell(step.span(row), complete - 1), at(op_.in[1], row), width_);
      }
    }
    if (!kept_) return;
    // A few rows at a time: at long contexts, the scores of a whole chunk would take hundreds of megabytes.
    const int together = std::min<int>(step.rows, 8 * step.host.threads), chunks = divide_up(most, kChunk);
    const size_t stride = size_t(chunks) * kChunk;
    float* scores = step.allocate<float>(together * stride);
    const auto queries = step.allocate_per_thread<float>(op_.heads * groups_ * 32);
    const auto ranked = step.allocate_per_thread<float>(most);
    for (int top = 0; top < step.rows; top += together) {
      const int rows = std::min(together, step.rows - top);
      step.parallel(most > kept_ ? rows * chunks : 0, [&](int index, int thread) {
        score(step, top + index % rows, index / rows * kChunk, queries[thread],
              scores + index % rows * stride);
      });
      step.parallel(rows, [&](int i, int thread) {
        choose(scores + i * stride, blocks(step, top + i), ranked[thread], at(op_.out, top + i));
      });
    }
  }

 private:
  static constexpr int kChunk = 256, kHeadsTogether = 4;

  int blocks(const Step& step, int row) const { return (step.position(row) + 1) / op_.step; }

  uint8_t* cell(const strata_span& span, int block) const {
    const int each = STRATA_PAGE_TOKENS / op_.step;
    return static_cast<uint8_t*>(span.pages[block / each]) + op_.state_offset +
           block % each * groups_ * Cell::kGroupBytes;
  }

  void score(const Step& step, int row, int first, float* queries, float* scores) const {
    const int count = std::min(kChunk, blocks(step, row) - first);
    if (blocks(step, row) <= kept_ || count <= 0) return;
    const uint8_t* cells[kChunk + kCellsAhead];
    for (int j = 0; j < count; ++j) cells[j] = cell(step.span(row), first + j);
    std::fill_n(cells + count, kCellsAhead, cells[count - 1]);
    pad_queries(at(op_.in[0], row), op_.heads, width_, 1, queries);
    std::fill_n(scores + first, count, 0.0f);
    for_tiles<kHeadsTogether>(op_.heads, [&](int head, auto heads) {
      float by_head[heads * kChunk];
      score_cells<Cell, heads>(queries + head * groups_ * 32, cells, count, groups_, by_head, kChunk);
      for (int h = 0; h < heads; ++h) {
        const float share = op_.in[2].width ? at(op_.in[2], row)[head + h] : 1;
        for (int j = 0; j < count; ++j) scores[first + j] += share * maximum(by_head[h * kChunk + j], 0.0f);
      }
    });
    for (int j = first; j < first + count; ++j)
      scores[j] = maximum(scores[j], -INFINITY);  // NaN has no order
  }

  // Writes the best blocks in rising order; of equal scores, the earlier block wins.
  void choose(const float* scores, int count, float* ranked, float* out) const {
    if (count <= kept_) {
      for (int i = 0; i < kept_; ++i) out[i] = i < count ? float(i) : -1;
      return;
    }
    std::copy_n(scores, count, ranked);
    std::nth_element(ranked, ranked + kept_ - 1, ranked + count, std::greater<>());
    const float lowest = ranked[kept_ - 1];
    auto ties = std::count(ranked, ranked + kept_, lowest);
    for (int block = 0; block < count; ++block) {
      if (scores[block] > lowest || (scores[block] == lowest && ties-- > 0)) *out++ = float(block);
    }
  }

  const strata_op& op_;
  int width_, groups_, kept_;
};

}  // namespace

Runner prepare_select(const strata_op& op) {
  return op.cache == STRATA_F16 ? Runner(Select<HalfCell>(op)) : Select<FloatCell>(op);
}

}  // namespace strata::cpu
