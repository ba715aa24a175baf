// The ops with recurrent state. Each records a verification batch's inputs after its state, and the next span
// begins by replaying those that were kept.
#include <span>

#include "cpu/op.h"

namespace strata::cpu {
namespace {

const float* state_in(const strata_op& op, const strata_span& span) {
  return reinterpret_cast<const float*>(static_cast<const uint8_t*>(span.state_in) + op.state_offset);
}

float* state_out(const strata_op& op, const strata_span& span) {
  return reinterpret_cast<float*>(static_cast<uint8_t*>(span.state_out) + op.state_offset);
}

// `taps` holds a row for each tap. A task takes `count` channels from `first` on.
void convolve(const strata_op& op, const float* taps, const strata_span& span, int first, int count) {
  const int width = op.out.width, tap_count = op.weights[0].columns, history = (tap_count - 1) * op.step;
  const float* before = state_in(op, span) + size_t(span.replay + history) * width;
  auto input = [&](int i) {
    return (i < 0 ? before + ptrdiff_t(i) * width : at(op.in[0], span.row + i)) + first;
  };
  for (int i = 0; i < int(span.rows); ++i) {
    float* out = at(op.out, span.row + i) + first;
    for_lanes(count, [&](auto lanes) {
      Floats total{};
      for (int k = 0; k < tap_count; ++k) {
        total =
            fma(lanes(taps + size_t(k) * width + first), lanes(input(i - history + k * int(op.step))), total);
      }
      if (op.flags & STRATA_SILU) total = silu(total);
      lanes.set(out, op.flags & STRATA_ACCUMULATE ? lanes(out) + total : total);
    });
  }
  float* after = state_out(op, span) + first;
  for (int i = (span.tentative ? 0 : span.rows) - history; i < int(span.rows); ++i, after += width) {
    std::copy_n(input(i), count, after);
  }
}

class GatedDelta {
 public:
  explicit GatedDelta(const strata_op& op)
      : op_(op),
        rates_(widen(op.weights[0])),
        biases_(widen(op.weights[1])),
        norm_(widen(op.weights[2])),
        width_(op.out.width / op.heads),
        record_width_(op.in[0].width + op.in[1].width) {}

  void operator()(const Step& step) const {
    const auto slabs = step.allocate_per_thread<SlabRow>(width_);
    const auto inputs = step.allocate_per_thread<Input>(STRATA_WINDOW_ROWS + step.rows);
    step.parallel(op_.heads, [&](int head, int thread) {
      for (const strata_span& span : std::span(step.batch.spans, step.batch.span_count)) {
        run(span, head, slabs[thread], inputs[thread]);
      }
    });
    for (const strata_span& span : std::span(step.batch.spans, step.batch.span_count)) {
      for (uint32_t i = 0; span.tentative && i < span.rows; ++i) {
        float* record = state_out(op_, span) + records_offset() + i * record_width_;
        record = std::copy_n(at(op_.in[0], span.row + i), op_.in[0].width, record);
        std::copy_n(at(op_.in[1], span.row + i), op_.in[1].width, record);
      }
    }
  }

 private:
  // The state's columns are independent, so a slab of them can stay in the first-level cache for a whole
  // span.
  static constexpr int kSlabVectors = 4, kSlab = kSlabVectors * kLanes;
  struct SlabRow {
    Vec v[kSlabVectors];
  };

  // One head's view of a row. The factors normalise the query and the key.
  struct Input {
    const float *query, *key, *value;
    float query_factor, key_factor, beta, decay;
  };

  size_t records_offset() const { return size_t(op_.heads) * width_ * width_; }

  Input read(const float* mixed, const float* gates, int head) const {
    // Heads lie in groups, and `gates` has each group's betas and then its alphas.
    const bool grouped = op_.flags & STRATA_GROUPED;
    const int together = grouped ? op_.heads / op_.key_heads : op_.heads, group = head / together;
    const float* query = mixed + (grouped ? group : head % op_.key_heads) * width_;
    gates += group * together;
    const float* key = query + op_.key_heads * width_;
    const float alpha = gates[together + head] + biases_[head];
    const float softplus = alpha > 20 ? alpha : std::log1p(std::exp(alpha));
    return {query,
            key,
            mixed + (2 * op_.key_heads + head) * width_,
            1 / std::sqrt((dot(query, query, width_) + 1e-6f) * float(width_)),
            1 / std::sqrt(dot(key, key, width_) + 1e-6f),
            sigmoid(gates[head]),
            std::exp(rates_[head] * softplus)};
  }

  static void copy_columns(void* to, const void* from, int columns) {
    columns == kSlab ? std::memcpy(to, from, sizeof(SlabRow))
                     : std::memcpy(to, from, columns * sizeof(float));
  }

  SlabRow advance(SlabRow* slab, const Input& in, int first, int columns) const {
    SlabRow recalled{}, change{}, out{};
    for (int k = 0; k < width_; ++k) {
      STRATA_UNROLL for (int v = 0; v < kSlabVectors; ++v) {
        recalled.v[v] = fma(splat<Vec>(in.key[k]), slab[k].v[v], recalled.v[v]);
      }
    }
    copy_columns(&change, in.value + first, columns);
    STRATA_UNROLL for (int v = 0; v < kSlabVectors; ++v) {
      change.v[v] = (change.v[v] - recalled.v[v] * (in.decay * in.key_factor)) * (in.beta * in.key_factor);
    }
    const float decay = in.decay;
    for (int k = 0; k < width_; ++k) {
      const Vec key = splat<Vec>(in.key[k]), query = splat<Vec>(in.query[k]);
      STRATA_UNROLL for (int v = 0; v < kSlabVectors; ++v) {
        slab[k].v[v] = fma(key, change.v[v], slab[k].v[v] * decay);
        out.v[v] = fma(query, slab[k].v[v], out.v[v]);
      }
    }
    for (Vec& lanes : out.v) lanes = lanes * in.query_factor;
    return out;
  }

  void run(const strata_span& span, int head, SlabRow* slab, Input* inputs) const {
    for (uint32_t i = 0; i < span.replay; ++i) {
      const float* record = state_in(op_, span) + records_offset() + i * record_width_;
      inputs[i] = read(record, record + op_.in[0].width, head);
    }
    for (uint32_t i = 0; i < span.rows; ++i) {
      inputs[span.replay + i] = read(at(op_.in[0], span.row + i), at(op_.in[1], span.row + i), head);
    }
    for (int first = 0; first < width_; first += kSlab) {
      const int columns = std::min(kSlab, width_ - first);
      const size_t corner = size_t(head) * width_ * width_ + first;
      auto save = [&] {
        for (int k = 0; k < width_; ++k)
          copy_columns(state_out(op_, span) + corner + k * width_, slab + k, columns);
      };
      if (columns < kSlab) std::fill_n(slab, width_, SlabRow{});
      for (int k = 0; k < width_; ++k)
        copy_columns(slab + k, state_in(op_, span) + corner + k * width_, columns);
      for (uint32_t i = 0; i < span.replay + span.rows; ++i) {
        if (i == span.replay && span.tentative) save();
        const SlabRow out = advance(slab, inputs[i], first, columns);
        if (i >= span.replay)
          copy_columns(at(op_.out, span.row + i - span.replay) + head * width_ + first, &out, columns);
      }
      if (!span.tentative) save();
    }
    for (uint32_t row = span.row; row < span.row + span.rows; ++row) {
      float* out = at(op_.out, row) + head * width_;
      normalize(out, norm_.data(), width_, op_.epsilon, out);
      for_lanes(width_, [&](auto lanes) {
        const Floats gate = lanes(at(op_.in[2], row) + head * width_);
        lanes.set(out, lanes(out) * (op_.flags & STRATA_SILU ? silu(gate) : sigmoid(gate)));
      });
    }
  }

  const strata_op& op_;
  std::vector<float> rates_, biases_, norm_;
  int width_;
  size_t record_width_;
};

}  // namespace

Runner prepare_convolve(const strata_op& op) {
  const std::vector<float> by_channel = widen(op.weights[0]);
  const size_t tap_count = op.weights[0].columns;
  std::vector<float> taps(by_channel.size());
  for (size_t i = 0; i < taps.size(); ++i) taps[i % tap_count * op.out.width + i / tap_count] = by_channel[i];
  return [&op, taps](const Step& step) {
    constexpr int kChannels = 512;
    step.parallel(divide_up(op.out.width, kChannels), [&](int task, int) {
      const int first = task * kChannels, count = std::min<int>(kChannels, op.out.width - first);
      for (uint32_t i = 0; i < step.batch.span_count; ++i)
        convolve(op, taps.data(), step.batch.spans[i], first, count);
    });
  };
}

Runner prepare_gated_delta(const strata_op& op) { return GatedDelta(op); }

}  // namespace strata::cpu
