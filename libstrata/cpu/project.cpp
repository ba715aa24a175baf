// PROJECT: several matrices on one input, as one set of tasks.
#include "cpu/matrix.h"

namespace strata::cpu {
namespace {

void project(const strata_op& op, const std::vector<Matrix>& parts, const Step& step) {
  PackedRows inputs[std::size(op.weights)];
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

  const RowRanges ranges(step, tasks, step.rows);
  const auto scratch = step.allocate_per_thread<uint8_t>(kProductScratch);
  step.parallel(tasks * ranges.count(), [&](int index, int thread) {
    const int begin = ranges.begin(index / tasks) * heads, end = ranges.begin(index / tasks + 1) * heads;
    int task = index % tasks, part = 0;
    while (task >= parts[part].tasks()) task -= parts[part++].tasks();
    parts[part].multiply(0, task, {tokens + part * count + begin, size_t(end - begin)},
                         std::clamp(step.decode_rows * heads, begin, end) - begin, task * kTaskRows,
                         op.flags & STRATA_ACCUMULATE, scratch[thread]);
  });
}

}  // namespace

Runner prepare_project(const strata_op& op) {
  std::vector<Matrix> parts;
  for (const strata_weight& weight : op.weights) {
    if (weight.count) parts.emplace_back(weight);
  }
  return [&op, parts](const Step& step) { project(op, parts, step); };
}

}  // namespace strata::cpu
