// EXPERTS: rows are grouped by expert, so that each expert's weights are read and unpacked once in a step.
// A dense feed-forward block is the case of one expert that takes every row.
#include "cpu/matrix.h"

namespace strata::cpu {
namespace {

struct Visit {
  int row;
  int hidden;  // its row of hidden activations
  float gain;
};

// The visits to one expert, by rising row.
struct Visits {
  int expert;
  const Visit *begin, *end;

  const Visit* from(int row) const {
    return std::partition_point(begin, end, [&](const Visit& visit) { return visit.row < row; });
  }
  Visits within(const RowRanges& ranges, int range) const {
    return {expert, from(ranges.begin(range)), from(ranges.begin(range + 1))};
  }
  size_t size() const { return end - begin; }
};

class Experts {
 public:
  explicit Experts(const strata_op& op)
      : op_(op),
        gate_(op.weights[0]),
        up_(op.weights[1]),
        down_(op.weights[2]),
        used_(std::max(1u, op.in[1].width / 2)),
        terms_(widen(op.weights[3])) {
    if (!op.offload) return;
    gate_.table = op.offload->slots;
    up_.table = op.offload->slots + 1;
    down_.table = op.offload->slots + 2;
  }

  void operator()(const Step& step) const {
    if (!(op_.flags & STRATA_ACCUMULATE)) {
      step.for_rows(op_.out.width, [&](int row) { std::fill_n(at(op_.out, row), op_.out.width, 0.0f); });
    }
    const std::span<const Visits> groups = group_by_expert(step);
    if (groups.empty()) return;
    size_t most = 0;
    for (const Visits& visits : groups) most = std::max(most, visits.size());
    const Work work{step,
                    groups,
                    step.rows * used_ / int(groups.size()),
                    PackedRows(step, down_, step.rows * used_),
                    step.allocate_per_thread<Token>(most),
                    step.allocate_per_thread<uint8_t>(kProductScratch)};
    expand(work, most);
    contract(work);
  }

 private:
  struct Work {
    const Step& step;
    std::span<const Visits> groups;
    int mean_visits;
    PackedRows hidden;
    PerThread<Token> tokens;
    PerThread<uint8_t> scratch;
  };

  std::span<const Visits> group_by_expert(const Step& step) const {
    const int experts = gate_.weight.count;
    const bool routed = op_.in[1].width > 0;
    auto for_routes = [&](auto visit) {
      for (int row = 0; row < step.rows; ++row) {
        for (int i = 0; i < used_; ++i) {
          const float id = routed ? at(op_.in[1], row)[i] : 0;
          if (id >= 0 && id < float(experts)) visit(int(id), row, i);
        }
      }
    };
    int* next = step.allocate<int>(experts);
    std::fill_n(next, experts, 0);
    for_routes([&](int expert, int, int) { ++next[expert]; });

    Visit* visits = step.allocate<Visit>(step.rows * used_);
    Visits* groups = step.allocate<Visits>(experts);
    size_t active = 0;
    for (int expert = 0, first = 0; expert < experts; ++expert) {
      const int count = std::exchange(next[expert], first);
      if (count) groups[active++] = {expert, visits + first, visits + first + count};
      first += count;
    }
    for_routes([&](int expert, int row, int i) {
      float gain = routed ? op_.scale * at(op_.in[1], row)[used_ + i] : op_.scale;
      if (op_.in[2].width) gain *= sigmoid(*at(op_.in[2], row));
      visits[next[expert]++] = {row, row * used_ + i, gain};
    });
    return {groups, active};
  }

  const float* terms_of(int expert) const { return terms_.data() + size_t(expert) * op_.weights[3].columns; }
  bool has_biases() const { return op_.weights[3].columns > kFactors; }

  // `both` has some columns of the gate's product, and `pitch` further on those of the other.
  void apply_terms(int expert, int first, int columns, float* both, int pitch) const {
    const float* terms = terms_of(expert);
    for (int part : {kGateFactor, kUpFactor}) {
      float* values = both + part * pitch;
      for_lanes(columns, [&](auto lanes) {
        const Floats bias =
            has_biases() ? lanes(terms + kFactors + part * gate_.weight.rows + first) : Floats{};
        lanes.set(values, lanes(values) * terms[part] + bias);
      });
    }
  }

  STRATA_INLINE Floats activate(Floats gate, Floats up) const {
    if (!(op_.flags & STRATA_CLAMPED)) return (op_.flags & STRATA_GELU ? gelu(gate) : silu(gate)) * up;
    const Floats lowest = splat<Floats>(-op_.limit);
    gate = -maximum(lowest, -gate);
    up = -maximum(lowest, -maximum(lowest, up));
    return gate * sigmoid(gate * kClampedSlope) * (up + 1.0f);
  }

  void add_down_bias(const Visits& visits, int first, int columns) const {
    const float* bias = terms_of(visits.expert) + kFactors + 2 * gate_.weight.rows + first;
    for (const Visit& visit : std::span(visits.begin, visits.end)) {
      float* out = at(op_.out, visit.row) + first;
      for_lanes(columns, [&](auto lanes) { lanes.set(out, lanes(out) + lanes(bias) * visit.gain); });
    }
  }

  // A task computes some columns of silu(gate x) * (up x) and packs them, so they never leave its cache as
  // floats.
  void expand(const Work& work, size_t most_visits) const {
    const Step& step = work.step;
    const int task_rows = task_rows_for(step, int(work.groups.size()) * gate_.weight.rows);
    const Matrix gate = gate_.with_tasks_of(task_rows);
    const Matrix up = up_.with_tasks_of(task_rows);
    const PackedRows gate_inputs(step, gate, op_.in[0]);
    const PackedRows up_inputs = up.takes_inputs_of(gate) ? gate_inputs : PackedRows(step, up, op_.in[0]);
    const auto results = step.allocate_per_thread<float>(most_visits * 2 * task_rows);
    const int tasks = int(work.groups.size()) * gate.tasks();
    const RowRanges ranges(step, tasks, work.mean_visits);
    step.parallel(tasks * ranges.count(), [&](int index, int thread) {
      const Visits visits = work.groups[index % tasks / gate.tasks()].within(ranges, index / tasks);
      const int task = index % gate.tasks(), columns = gate.rows_of(task);
      auto multiply = [&](const Matrix& matrix, const PackedRows& inputs, int offset, const uint8_t* next) {
        for (size_t i = 0; i < visits.size(); ++i) {
          work.tokens[thread][i] = {inputs[visits.begin[i].row], results[thread] + i * 2 * task_rows, 1};
        }
        matrix.multiply(visits.expert, task, next, {work.tokens[thread], visits.size()}, offset, false,
                        work.scratch[thread]);
      };
      const int next = (index + 1) % tasks;
      multiply(gate, gate_inputs, 0, up.weights_of(visits.expert, task));
      multiply(up, up_inputs, task_rows,
               gate.weights_of(work.groups[next / gate.tasks()].expert, next % gate.tasks()));
      for (size_t i = 0; i < visits.size(); ++i) {
        float* both = results[thread] + i * 2 * task_rows;
        if (!terms_.empty()) apply_terms(visits.expert, task * task_rows, columns, both, task_rows);
        for_lanes(columns,
                  [&](auto lanes) { lanes.set(both, activate(lanes(both), lanes(both + task_rows))); });
        work.hidden.pack(visits.begin[i].hidden, both, task * task_rows, columns);
      }
    });
  }

  // A task owns some columns of the output and adds the experts to them by rising id, whatever the batch.
  void contract(const Work& work) const {
    const Matrix down = down_.with_tasks_of(task_rows_for(work.step, down_.weight.rows));
    const RowRanges ranges(work.step, down.tasks(), work.mean_visits);
    work.step.parallel(down.tasks() * ranges.count(), [&](int index, int thread) {
      const int task = index % down.tasks();
      for (const Visits& all : work.groups) {
        const Visits visits = all.within(ranges, index / down.tasks());
        const float factor = op_.weights[3].columns > kDownFactor ? terms_of(visits.expert)[kDownFactor] : 1;
        std::transform(visits.begin, visits.end, work.tokens[thread], [&](const Visit& visit) {
          return Token{work.hidden[visit.hidden], at(op_.out, visit.row), visit.gain * factor};
        });
        const uint8_t* next = &all == &work.groups.back()
                                  ? down.weights_of(work.groups[0].expert, (task + 1) % down.tasks())
                                  : down.weights_of((&all + 1)->expert, task);
        down.multiply(visits.expert, task, next, {work.tokens[thread], visits.size()}, task * down.task_rows,
                      true, work.scratch[thread]);
        if (has_biases()) add_down_bias(visits, task * down.task_rows, down.rows_of(task));
      }
    });
  }

  const strata_op& op_;
  Matrix gate_, up_, down_;
  int used_;
  std::vector<float> terms_;  // w3
};

}  // namespace

Runner prepare_experts(const strata_op& op) { return Experts(op); }

}  // namespace strata::cpu
