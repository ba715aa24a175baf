// The row-wise ops of encoders: INPUT, REPLACE, LAYER_NORM and GELU. They see many rows, so they work in the
// widest registers.
#include "cpu/op.h"

namespace strata::cpu {
namespace {

// As Lanes, for a whole register.
template <bool kWhole>
struct Register {
  int first, count;
  STRATA_INLINE Vec operator()(const float* row, float padding = 0) const {
    Vec lanes = splat<Vec>(padding);
    std::memcpy(&lanes, row + first, (kWhole ? kLanes : count) * sizeof(float));
    return lanes;
  }
  STRATA_INLINE void set(float* row, Vec lanes) const {
    std::memcpy(row + first, &lanes, (kWhole ? kLanes : count) * sizeof(float));
  }
};

STRATA_INLINE void for_registers(int width, auto visit) {
  int i = 0;
  for (; i + kLanes <= width; i += kLanes) visit(Register<true>{i, kLanes});
  if (i < width) visit(Register<false>{i, width % kLanes});
}

STRATA_INLINE float total(Vec lanes) {
  float values[kLanes];
  store(values, lanes);
  STRATA_UNROLL for (int half = kLanes / 2; half > 0; half /= 2) {
    STRATA_UNROLL for (int i = 0; i < half; ++i) values[i] += values[half + i];
  }
  return values[0];
}

STRATA_INLINE Vec gelu_by_tanh(Vec x) {
  return x / (1.0f + exp(-x * fma(x * x, splat<Vec>(kGeluCubic), splat<Vec>(kGeluLinear))));
}

// The normal distribution's tail is formula 26.2.17 of Abramowitz and Stegun, which is within 8e-8.
STRATA_INLINE Vec gelu_by_erf(Vec x) {
  const Vec size = maximum(x, -x);
  const Vec t = 1.0f / fma(size, splat<Vec>(0.2316419f), splat<Vec>(1.0f));
  Vec series = splat<Vec>(1.330274429f);
  for (float c : {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f})
    series = fma(series, t, splat<Vec>(c));
  constexpr float kLogOfPeak = -0.918938533f;  // of the density, 1 / sqrt(2 pi)
  const Vec tail = series * t * exp(fma(x * -0.5f, x, splat<Vec>(kLogOfPeak)));
  return fma(-size, tail, maximum(x, Vec{}));
}

template <Vec (*kGelu)(Vec)>
Runner gelu_runner(const strata_op& op) {
  return [&op, bias = widen(op.weights[0])](const Step& step) {
    step.for_rows(op.out.width, [&](int row) {
      const float *in = at(op.in[0], row), *biases = bias.data();
      float* out = at(op.out, row);
      for_registers(op.out.width, [=](auto lanes) { lanes.set(out, kGelu(lanes(in) + lanes(biases))); });
    });
  };
}

void layer_norm(const float* in, const float* gains, const float* biases, int width, float epsilon,
                float* out) {
  Vec sums{}, squares{};
  for_registers(width, [&](auto lanes) { sums += lanes(in); });
  const float mean = total(sums) / float(width);
  for_registers(width, [&](auto lanes) {
    const Vec centred = lanes(in, mean) - mean;
    squares = fma(centred, centred, squares);
  });
  const float factor = 1.0f / std::sqrt(total(squares) / float(width) + epsilon);
  for_registers(width, [=](auto lanes) {
    lanes.set(out, fma((lanes(in) - mean) * factor, lanes(gains), lanes(biases)));
  });
}

}  // namespace

Runner prepare_values(const strata_op& op) {
  return [&op](const Step& step) {
    if (!step.batch.row_values) return;
    const uint32_t width = op.kind == STRATA_OP_REPLACE ? op.out.width / op.heads : op.out.width;
    step.for_rows(op.out.width, [&](int row) {
      const float* values = step.batch.row_values[row];
      for (uint32_t i = 0; values && i < op.out.width; i += width)
        std::copy_n(values, width, at(op.out, row) + i);
    });
  };
}

Runner prepare_layer_norm(const strata_op& op) {
  return [&op, gains = widen(op.weights[0]), biases = widen(op.weights[1])](const Step& step) {
    step.for_rows(op.out.width, [&](int row) {
      layer_norm(at(op.in[0], row), gains.data(), biases.data(), op.out.width, op.epsilon, at(op.out, row));
    });
  };
}

Runner prepare_gelu(const strata_op& op) {
  return op.flags & STRATA_TANH ? gelu_runner<gelu_by_tanh>(op) : gelu_runner<gelu_by_erf>(op);
}

}  // namespace strata::cpu
