// PROJECT: several matrices on one input, as one set of tasks.
#include "cpu/matrix.h"

namespace strata::cpu {
namespace {

void project(const strata_op& op, std::vector<Matrix> parts, const Step& step) {
  const int task_rows = task_rows_for(step, op.out.width / op.heads);
  for (Matrix& part : parts) part.task_rows = task_rows;
  PackedRows inputs[std::extent_v<decltype(op.weights)>];
  const int heads = op.heads, count = step.rows * heads;
  Token* tokens = step.allocate<Token>(parts.size() * count);
  int tasks = 0;
  for (size_t i = 0, column = 0; i < parts.size(); column += parts[i++].weight.rows) {
    size_t same = 0;
    while (!parts[i].takes_inputs_of(parts[same])) ++same;
    inputs[i] = same < i ? inputs[same] : PackedRows(step, parts[i], op.in[0], heads);
    for (int t = 0; t < count; ++t) {
      tokens[i * count + t] = {inputs[i][t],
                               at(op.out, t / heads) + t % heads * (op.out.width / heads) + column, op.scale};
    }
    tasks += parts[i].tasks();
  }

  auto locate = [&](int index) {
    int task = index % tasks, part = 0;
    while (task >= parts[part].tasks()) task -= parts[part++].tasks();
    return std::pair(part, task);
  };
  const RowRanges ranges(step, tasks, step.rows);
  const auto scratch = step.allocate_per_thread<uint8_t>(kProductScratch);
  step.parallel(tasks * ranges.count(), [&](int index, int thread) {
    const int begin = ranges.begin(index / tasks) * heads, end = ranges.begin(index / tasks + 1) * heads;
    const auto [part, task] = locate(index);
    const auto [next_part, next_task] = locate(index + 1);
    parts[part].multiply(0, task, parts[next_part].weights_of(0, next_task),
                         {tokens + part * count + begin, size_t(end - begin)}, task * task_rows,
                         op.flags & STRATA_ACCUMULATE, scratch[thread]);
  });
}

// `weight` holds a matrix for each part.
void project_grouped(const strata_op& op, const strata_weight& weight, const Step& step) {
  const Matrix matrix(weight);
  const int heads = op.heads;
  const PackedRows inputs(step, matrix, op.in[0], heads);
  Token* tokens = step.allocate<Token>(size_t(heads) * step.rows);
  for (int t = 0; t < heads * step.rows; ++t) {
    const int head = t / step.rows, row = t % step.rows;
    tokens[t] = {inputs[row * heads + head], at(op.out, row) + head * weight.rows, op.scale};
  }
  const auto scratch = step.allocate_per_thread<uint8_t>(kProductScratch);
  step.parallel(heads * matrix.tasks(), [&](int index, int thread) {
    const int head = index / matrix.tasks(), task = index % matrix.tasks();
    const uint8_t* next =
        matrix.weights_of((index + 1) / matrix.tasks() % heads, (index + 1) % matrix.tasks());
    matrix.multiply(head, task, next, {tokens + head * step.rows, size_t(step.rows)}, task * kTaskRows,
                    op.flags & STRATA_ACCUMULATE, scratch[thread]);
  });
}

}  // namespace

Runner prepare_project(const strata_op& op) {
  if (op.flags & STRATA_GROUPED) {
    strata_weight each = op.weights[0];
    each.count = op.heads;
    each.rows /= op.heads;
    each.stride = each.rows * Matrix(each).row_bytes;
    return [&op, each](const Step& step) { project_grouped(op, each, step); };
  }
  std::vector<Matrix> parts;
  for (const strata_weight& weight : op.weights) {
    if (weight.count) parts.emplace_back(weight);
  }
  return [&op, parts](const Step& step) { project(op, parts, step); };
}

}  // namespace strata::cpu
