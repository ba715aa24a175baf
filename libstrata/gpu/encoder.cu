// The row-wise ops that pictures and encoders need. They have kernels of their own, so that text pays
// nothing.
#include "gpu/step.h"

namespace strata::gpu {
namespace {

constexpr int kThreads = 256, kEach = 4;  // values that a thread of an elementwise kernel makes

dim3 elementwise_grid(int rows, int width) { return dim3(rows, divide_up(width, kThreads * kEach)); }

STRATA_INLINE void each_column(int width, auto visit) {
  STRATA_UNROLL for (int n = 0; n < kEach; ++n) {
    const int i = (blockIdx.y * kEach + n) * kThreads + threadIdx.x;
    if (i < width) visit(i);
  }
}

// Each row of `values`, over and over until it fills its row of `out`.
__global__ void spread(const float* values, int width, int first_row, View out) {
  await_inputs();
  const float* from = values + size_t(blockIdx.x) * width;
  each_column(out.width, [&](int i) { out[first_row + blockIdx.x][i] = from[i % width]; });
}

__global__ void join_rows(View in, const int* output_rows, View out) {
  await_inputs();
  const int first = output_rows[blockIdx.x] + 1 - out.width / in.width;
  each_column(out.width, [&](int i) { out[blockIdx.x][i] = in[first + i / in.width][i % in.width]; });
}

__global__ void biased_gelu(View in, const float* bias, bool by_tanh, View out) {
  await_inputs();
  each_column(out.width, [&](int i) {
    const float x = in[blockIdx.x][i] + bias[i];
    out[blockIdx.x][i] = by_tanh ? gelu(x) : 0.5f * x * erfcf(-0.70710678f * x);
  });
}

// A block takes a row, whose later passes come from the cache.
__global__ void layer_norm(View in, const float* gains, const float* biases, float epsilon, View out) {
  await_inputs();
  const float* x = in[blockIdx.x];
  float total = 0, squares = 0;
  for (int i = threadIdx.x; i < in.width; i += blockDim.x) total += x[i];
  const float mean = block_sum(total) / float(in.width);
  for (int i = threadIdx.x; i < in.width; i += blockDim.x) squares = fmaf(x[i] - mean, x[i] - mean, squares);
  const float factor = rsqrtf(block_sum(squares) / float(in.width) + epsilon);
  for (int i = threadIdx.x; i < in.width; i += blockDim.x)
    out[blockIdx.x][i] = fmaf((x[i] - mean) * factor, gains[i], biases[i]);
}

__global__ void angles_on_axes(const float* rates, const float* axes, const Row* rows,
                               const strata_place* places, int delay, float scale, View out) {
  await_inputs();
  const strata_place& place = places[blockIdx.x + (rows[blockIdx.x].span + 1) * STRATA_PAGE_TOKENS - delay];
  for (int i = threadIdx.x; i < out.width / 2; i += blockDim.x) {
    const float angle = reduced_angle(float(place.axes[int(axes[i])]) * rates[i]);
    out[blockIdx.x][i] = scale * cosf(angle);
    out[blockIdx.x][out.width / 2 + i] = scale * sinf(angle);
  }
}

// Calls visit(first, end) on each longest stretch of rows that have values and of which each `follows` the
// last.
void each_stretch(const Step& step, auto follows, auto visit) {
  for (int first = 0, end = 1; first < step.rows; first = end++) {
    if (!step.row_values[first]) continue;
    while (end < step.rows && step.row_values[end] && follows(end)) ++end;
    visit(first, end);
  }
}

}  // namespace

// Only prompt rows have values, so none of this is ever part of a graph.
Runner prepare_values(const strata_op& op, const Loader&) {
  const int width = op.kind == STRATA_OP_REPLACE ? op.out.width / op.heads : op.out.width;
  return [&op, width](Step& step) {
    const bool is_planned = step.measuring && op.kind == STRATA_OP_INPUT;
    if (!step.row_values && !is_planned) return;
    const size_t count = is_planned
                             ? step.rows
                             : step.rows - std::count(step.row_values, step.row_values + step.rows, nullptr);
    float* const values = step.allocate<float>(count * width);
    if (step.measuring) return;
    float* next = values;
    auto lies_next = [&](int row) { return step.row_values[row] == step.row_values[row - 1] + width; };
    each_stretch(step, lies_next, [&](int first, int end) {
      const size_t floats = size_t(end - first) * width;
      check(GPU(MemcpyAsync)(next, step.row_values[first], floats * sizeof(float), GPU(MemcpyDefault),
                             step.stream),
            "copying");
      next += floats;
    });
    next = values;
    each_stretch(
        step, [](int) { return true; },
        [&](int first, int end) {
          step.launch(spread, elementwise_grid(end - first, op.out.width), kThreads, 0, next, width, first,
                      op.out);
          next += size_t(end - first) * width;
        });
  };
}

Runner prepare_joining_gather(const strata_op& op, const Loader&) {
  return [&op](Step& step) {
    step.launch(join_rows, elementwise_grid(step.rows, op.out.width), kThreads, 0, op.in[0],
                step.batch.output_rows, op.out);
  };
}

Runner prepare_gelu(const strata_op& op, const Loader& loader) {
  return [&op, bias = loader.widen(op.weights[0])](Step& step) {
    step.launch(biased_gelu, elementwise_grid(step.rows, op.out.width), kThreads, 0, op.in[0], bias,
                op.flags & STRATA_TANH, op.out);
  };
}

Runner prepare_layer_norm(const strata_op& op, const Loader& loader) {
  return [&op, gains = loader.widen(op.weights[0]), biases = loader.widen(op.weights[1])](Step& step) {
    step.launch(layer_norm, step.rows, kThreads / 2, 0, op.in[0], gains, biases, op.epsilon, op.out);
  };
}

Runner prepare_angles_on_axes(const strata_op& op, const Loader& loader) {
  return [&op, rates = loader.widen(op.weights[0]), axes = loader.widen(op.weights[1])](Step& step) {
    step.launch(angles_on_axes, step.rows, 64, 0, rates, axes, step.batch.rows, step.places, op.step,
                op.scale, op.out);
  };
}

}  // namespace strata::gpu
