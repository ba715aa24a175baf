// Flash attention for prompt rows. Queries are the lanes of panels, so the softmax never adds across lanes,
// and each block of keys and values is widened once for all the panels of a task.
#include <span>

#include "cpu/attention.h"

namespace strata::cpu {
namespace {

constexpr int kTaskQueries = 128, kTaskPanels = kTaskQueries / kPanel;

// Queries of one span and key head, counted over the span's rows and then the heads that share the key head.
// Sparse rows see different keys, so a task has only one of them, and its positions count the keys that it
// sees.
struct Task {
  const strata_span* span;
  int key_head, first, count;
};

struct Panel {
  PanelRow position;
  Softmax<Vec> softmax[kVectors];
  Softmax<Vec>::Shares shares[kVectors];
  PanelRow weights[kBlockKeys];
  int first_position, last_position;
};

// An odd number of cache lines, so that a block's keys fall into different sets.
size_t widened_floats(const Attention& a) { return a.groups * 32 + 16; }

class Tiles {
 public:
  Tiles(const Attention& a, const Step& step, const Task& task, Panel* panels, PanelRow* columns,
        float* block)
      : a_(a),
        step_(step),
        task_(task),
        count_(divide_up(task.count, kPanel)),
        padded_(widened_floats(a)),
        panels_(panels),
        queries_(columns),
        sums_(columns + count_ * a.width),
        block_(block) {}

  template <class Cell>
  void run() {
    begin();
    const int end = panels_[count_ - 1].last_position + 1;
    a_.for_blocks(a_.first_key(panels_[0].first_position), end, [&](int base, int keys) {
      const uint8_t* cells[kBlockKeys];
      a_.list_cells(step_, task_.span->row + row_of(task_.count - 1), task_.key_head, base, keys, cells);
      widen<Cell>(cells, keys, 0);
      for (int p = 0; p < count_; ++p) weigh(p, base, keys_for(p, base, keys));
      if (a_.to_values) widen<Cell>(cells, keys, a_.to_values);
      for (int p = 0; p < count_; ++p) blend(p, keys_for(p, base, keys));
    });
    finish();
  }

  // For ATTEND_ALL, whose keys and values are the span's own rows.
  void run_both_ways() {
    begin();
    a_.for_blocks(0, task_.span->rows, [&](int base, int keys) {
      copy_rows(a_.op.in[1], base, keys);
      for (int p = 0; p < count_; ++p) weigh(p, base, keys);
      copy_rows(a_.op.in[2], base, keys);
      for (int p = 0; p < count_; ++p) blend(p, keys);
    });
    finish();
  }

 private:
  static float& lane(PanelRow& row, int i) { return reinterpret_cast<float*>(&row)[i]; }
  int row_of(int query) const { return (task_.first + query) / a_.sharing; }
  int head_of(int query) const { return task_.key_head * a_.sharing + (task_.first + query) % a_.sharing; }
  int last_key(int query) const {
    if (a_.op.kind == STRATA_OP_ATTEND_ALL) return task_.span->rows - 1;
    return a_.visible_keys(task_.span->position + row_of(query)) - 1;
  }
  int keys_for(int p, int base, int keys) const {
    if (base + keys <= a_.first_key(panels_[p].first_position)) return 0;
    return std::min(keys, panels_[p].last_position + 1 - base);
  }

  void begin() {
    for (int i = 0; i < count_ * kPanel; ++i) {
      const int query = std::min(i, task_.count - 1);
      const int position = last_key(query);
      Panel& panel = panels_[i / kPanel];
      if (i % kPanel == 0) panel.first_position = position;
      panel.last_position = position;
      lane(panel.position, i % kPanel) = float(position);
      const auto [top, total] = a_.opening(head_of(query));
      panel.softmax[i % kPanel / kLanes].top[i % kLanes] = top;
      panel.softmax[i % kPanel / kLanes].total[i % kLanes] = total;
      const float* from = at(a_.op.in[0], task_.span->row + row_of(query)) + head_of(query) * a_.width;
      PanelRow* to = queries_ + i / kPanel * a_.width;
      for (int d = 0; d < a_.width; ++d) lane(to[d], i % kPanel) = from[d] * a_.op.scale;
    }
    std::fill_n(sums_, count_ * a_.value_width, PanelRow{});
  }

  template <class Cell>
  void widen(const uint8_t* const* cells, int count, size_t offset) {
    for (int j = 0; j < count; ++j) {
      float* to = block_ + j * padded_;
      const uint8_t* group = cells[j] + offset;
      for (int left = a_.groups; left > 0; --left, group += Cell::kGroupBytes) {
        const Floats scale = Cell::scale(group);
        STRATA_UNROLL for (int i = 0; i < 4; ++i, to += 8) store(to, Cell::eight(group, i) * scale);
      }
    }
  }

  // Side by side they stay in the first-level cache, where rows a whole buffer apart would share a few sets.
  void copy_rows(const strata_view& view, int base, int keys) {
    for (int j = 0; j < keys; ++j) {
      const float* from = at(view, task_.span->row + base + j) + task_.key_head * a_.width;
      float* to = block_ + j * padded_;
      for_lanes(a_.width, [=](auto lanes) { lanes.set(to, lanes(from)); });
    }
  }

  [[gnu::noinline]] void weigh(int p, int base, int keys) {
    Panel& panel = panels_[p];
    if (keys <= 0) return;
    for_tiles<kTileRows>(keys, [&](int first, auto some) {
      PanelRow scores[some] = {};
      const float* key = block_ + first * padded_;
      multiply_tile(scores, queries_ + p * a_.width, a_.width,
                    [&](size_t i, size_t d) { return key[i * padded_ + d]; });
      STRATA_UNROLL for (int i = 0; i < some.value * kVectors; ++i) {
        panel.weights[first + i / kVectors].v[i % kVectors] = scores[i / kVectors].v[i % kVectors];
      }
    });
    for (int j = std::max(0, panel.first_position + 1 - base); j < keys; ++j) {
      for (int v = 0; v < kVectors; ++v) {
        Vec& score = panel.weights[j].v[v];
        score = panel.position.v[v] < float(base + j) ? splat<Vec>(-INFINITY) : score;
      }
    }
    for (int j = 0; j < std::min(keys, a_.first_key(panel.last_position) - base); ++j) {
      for (int v = 0; v < kVectors; ++v) {
        Vec& score = panel.weights[j].v[v];
        score = panel.position.v[v] < float(base + j + int(a_.op.window)) ? score : splat<Vec>(-INFINITY);
      }
    }
    Vec top[kVectors];
    STRATA_UNROLL for (int v = 0; v < kVectors; ++v) top[v] = splat<Vec>(kNoScore);
    for (int j = 0; j < keys; ++j) {
      STRATA_UNROLL for (int v = 0; v < kVectors; ++v) top[v] = maximum(top[v], panel.weights[j].v[v]);
    }
    PanelRow chains[8] = {};
    for (int j = 0; j < keys; ++j) {
      STRATA_UNROLL for (int v = 0; v < kVectors; ++v) {
        Vec& weight = panel.weights[j].v[v];
        weight = exp(weight - top[v]);
        chains[j % 8].v[v] += weight;
      }
    }
    STRATA_UNROLL for (int v = 0; v < kVectors; ++v) {
      panel.shares[v] = panel.softmax[v].join({top[v], sum_chains([&](int i) { return chains[i].v[v]; })});
    }
  }

  [[gnu::noinline]] void blend(int p, int keys) {
    const Panel& panel = panels_[p];
    if (keys <= 0) return;
    for_tiles<kTileRows>(a_.value_width, [&](int first, auto some) {
      PanelRow added[some] = {}, *sums = sums_ + p * a_.value_width + first;
      const float* value = block_ + first;
      multiply_tile(added, panel.weights, keys, [&](size_t i, size_t j) { return value[j * padded_ + i]; });
      STRATA_UNROLL for (int i = 0; i < some.value * kVectors; ++i) {
        Vec& sum = sums[i / kVectors].v[i % kVectors];
        sum = panel.shares[i % kVectors].join(sum, added[i / kVectors].v[i % kVectors]);
      }
    });
  }

  void finish() {
    for (int query = 0; query < task_.count; ++query) {
      const int row = task_.span->row + row_of(query);
      const float factor = 1 / panels_[query / kPanel].softmax[query % kPanel / kLanes].total[query % kLanes];
      PanelRow* from = sums_ + query / kPanel * a_.value_width;
      float* out = at(a_.op.out, row) + head_of(query) * a_.value_width;
      for (int d = 0; d < a_.value_width; ++d) out[d] = lane(from[d], query % kPanel) * factor;
      a_.gate(row, head_of(query));
    }
  }

  const Attention& a_;
  const Step& step_;
  const Task& task_;
  const int count_;
  const size_t padded_;
  Panel* const panels_;
  PanelRow *const queries_, *const sums_;
  float* const block_;
};

void run_tasks(const Attention& a, const Step& step, std::span<const Task> tasks, auto run) {
  const auto panels = step.allocate_per_thread<Panel>(kTaskPanels);
  const auto columns = step.allocate_per_thread<PanelRow>(2 * kTaskPanels * a.width);
  const auto block = step.allocate_per_thread<float>(kBlockKeys * widened_floats(a));
  step.parallel(int(tasks.size()), [&](int index, int thread) {
    Tiles tiles(a, step, tasks[index], panels[thread], columns[thread], block[thread]);
    run(tiles);
  });
}

}  // namespace

void attend_all_by_tiles(const Attention& a, const Step& step) {
  Task* tasks = step.allocate<Task>(size_t(a.op.heads) * (step.rows / kTaskQueries + step.batch.span_count));
  Task* end = tasks;
  for (const strata_span& span : std::span(step.batch.spans, step.batch.span_count)) {
    for (int head = 0; head < int(a.op.heads); ++head) {
      for (int first = 0; first < int(span.rows); first += kTaskQueries)
        *end++ = {&span, head, first, std::min<int>(kTaskQueries, span.rows - first)};
    }
  }
  run_tasks(a, step, {tasks, end}, [](Tiles& tiles) { tiles.run_both_ways(); });
}

void attend_by_tiles(const Attention& a, const Step& step) {
  if (step.rows == step.decode_rows) return;
  const size_t most = a.op.key_heads * (step.rows * a.sharing / kTaskQueries + step.rows);
  Task* tasks = step.allocate<Task>(most);
  int count = 0;
  for (int key_head = 0; key_head < int(a.op.key_heads); ++key_head) {
    for (const strata_span& span : std::span(step.batch.spans, step.batch.span_count)) {
      if (int(span.row) < step.decode_rows) continue;
      const int dense = std::clamp<int>(a.dense_end() - int(span.position), 0, span.rows),
                queries = dense * a.sharing;
      for (int row = dense; a.tiles_sparse_rows() && row < int(span.rows); ++row) {
        for (int head = 0; head < a.sharing; head += kTaskQueries)
          tasks[count++] = {&span, key_head, row * a.sharing + head,
                            std::min(kTaskQueries, a.sharing - head)};
      }
      // Later rows see more keys, and the threads finish closer together if the long tasks come first.
      for (int first = (divide_up(queries, kTaskQueries) - 1) * kTaskQueries; first >= 0;
           first -= kTaskQueries) {
        tasks[count++] = {&span, key_head, first, std::min(kTaskQueries, queries - first)};
      }
    }
  }
  run_tasks(a, step, {tasks, tasks + count},
            [&](Tiles& tiles) { a.with_cell([&]<class Cell>(Cell) { tiles.run<Cell>(); }); });
}

}  // namespace strata::cpu
