// Ops that take each row by itself, and have neither a matrix product nor state.
#include "gpu/step.h"
#include "quant/decode.h"

namespace strata::gpu {
namespace {

struct Table {
  explicit Table(const strata_weight& w)
      : data(static_cast<const uint8_t*>(w.data)),
        format(w.format),
        columns(w.columns),
        row_bytes(quant::geometry(w.format).bytes_of(w.columns)) {}
  const uint8_t* data;
  uint32_t format;
  int columns;
  size_t row_bytes;
};

// Block x writes scale * a row of the table, over and over until it fills `out`. Without `rows`, that is row
// x.
__global__ void embed(Table table, const Row* rows, float scale, View out) {
  await_inputs();
  const uint8_t* row = table.data + (rows ? rows[blockIdx.x].token : blockIdx.x) * table.row_bytes;
  const int first = 8 * (blockIdx.y * blockDim.x + threadIdx.x);
  if (first >= table.columns) return;
  Floats values;
  quant::with_format(table.format, [&]<class F>(F) {
    if constexpr (quant::IsQuantized<F>) {
      const Group w = unpack<F>(row, first / 32);
      STRATA_UNROLL for (int part = 0; part < 4; ++part) {
        if (part != first / 8 % 4) continue;
        values = Floats::of([&](int i) {
          return w.scale[part / 2] * float(int8_t(w.codes.word[2 * part + i / 4] >> i % 4 * 8)) -
                 w.minimum[part / 2];
        });
      }
    } else {
      values = F::eight(row + size_t(first) * F::kBytes);
    }
  });
  for (int at = first; at < out.width; at += table.columns) {
    STRATA_UNROLL for (int i = 0; i < 8; ++i) {
      if (first + i < table.columns) out[blockIdx.x][at + i] = scale * values.lane[i];
    }
  }
}

__global__ void angles(const float* rates, const Row* rows, int delay, float scale, int period, float growth,
                       View out) {
  await_inputs();
  if (period) scale *= fmaf(growth, logf(float(1 + rows[blockIdx.x].position / period)), 1);
  for (int i = threadIdx.x; i < out.width / 2; i += blockDim.x) {
    const float angle = reduced_angle(float(rows[blockIdx.x].position - delay) * rates[i]);
    out[blockIdx.x][i] = scale * cosf(angle);
    out[blockIdx.x][out.width / 2 + i] = scale * sinf(angle);
  }
}

// Adds 2 sigmoid(shares[s]) * block to stream s, if there is a block.
struct HyperWrite {
  View block, shares;
};

// Block (row, group). It first does the write into `x`; then, if there is an `out`, the norm.
__global__ void __launch_bounds__(1024)
    norm(HyperWrite write, View x, const float* weight, int weight_count, float epsilon, View out) {
  constexpr int kKept = 5;  // values that a thread holds between its two passes
  const int row = blockIdx.x, width = x.width / gridDim.y, first = blockIdx.y * width;
  const float* gains = weight_count > width ? weight + first : weight;
  float kept[kKept], kept_gains[kKept];
  STRATA_UNROLL for (int k = 0; k < kKept; ++k) {
    const int i = threadIdx.x + k * blockDim.x;
    kept_gains[k] = out.width && i < width ? gains[i] : 0;
  }
  await_inputs();
  const float share = write.block.width ? 2 * sigmoid(write.shares[row][blockIdx.y]) : 0;
  auto read = [&](int i) {
    return write.block.width ? fmaf(share, write.block[row][i], x[row][first + i]) : x[row][first + i];
  };
  float squares = 0;
  auto take = [&](int i, float value) {
    squares = fmaf(value, value, squares);
    if (write.block.width) x[row][first + i] = value;
  };
  STRATA_UNROLL for (int k = 0; k < kKept; ++k) {
    const int i = threadIdx.x + k * blockDim.x;
    kept[k] = i < width ? read(i) : 0;
  }
  STRATA_UNROLL for (int k = 0; k < kKept; ++k) {
    if (const int i = threadIdx.x + k * blockDim.x; i < width) take(i, kept[k]);
  }
  for (int i = threadIdx.x + kKept * blockDim.x; i < width; i += blockDim.x) take(i, read(i));
  if (!out.width) return;
  const float factor = rsqrtf(block_sum(squares) / float(width) + epsilon);
  STRATA_UNROLL for (int k = 0; k < kKept; ++k) {
    if (const int i = threadIdx.x + k * blockDim.x; i < width)
      out[row][first + i] = kept[k] * factor * kept_gains[k];
  }
  for (int i = threadIdx.x + kKept * blockDim.x; i < width; i += blockDim.x) {
    out[row][first + i] = x[row][first + i] * factor * gains[i];
  }
}

int threads_for(int width) { return std::min(1024, round_up(divide_up(width, 5), 32)); }

// The ops in which a thread makes one value.
__global__ void elementwise(uint32_t kind, uint32_t flags, View a, View b, const float* weight, int parts,
                            float limit, const int* output_rows, View out) {
  await_inputs();
  const int row = blockIdx.x, i = blockIdx.y * blockDim.x + threadIdx.x;
  if (i >= out.width) return;
  float value = 0;
  switch (kind) {
    case STRATA_OP_ADD:
      value = out[row][i] + (weight ? weight[i] : a[row][i]);
      break;
    case STRATA_OP_SILU:
      value = flags & STRATA_GELU ? gelu(a[row][i]) : silu(a[row][i]);
      break;
    case STRATA_OP_MULTIPLY:
      value = a[row][i] * (weight ? weight[i] : b[row][i]);
      break;
    case STRATA_OP_SOFTCAP:
      value = 2 * limit * (sigmoid(a[row][i] * (2 / limit)) - 0.5f);
      break;
    case STRATA_OP_GATHER:
      value = a[output_rows[row]][i];
      break;
    case STRATA_OP_JOIN: {
      if (weight) {
        const int column = int(weight[i]);
        value = column < a.width ? a[row][column] : b[row][column - a.width];
        break;
      }
      const int part = i / (out.width / parts), within = i % (out.width / parts);
      value = within < a.width ? a[row][within] : b[row][part * (b.width / parts) + within - a.width];
      break;
    }
    case STRATA_OP_HYPER_MIX:
      STRATA_UNROLL_BY(4)
      for (int at = i; at < a.width; at += out.width) value = fmaf(a[row][at], sigmoid(b[row][at]), value);
      value *= float(out.width) / float(a.width);
  }
  out[row][i] = value;
}

// Block (row, stream).
__global__ void match_gate(View keys, View queries, View value, float epsilon, View out) {
  await_inputs();
  const int row = blockIdx.x, first = blockIdx.y * value.width;
  float match = 0;
  for (int i = threadIdx.x; i < value.width; i += blockDim.x)
    match = fmaf(keys[row][first + i], queries[row][first + i], match);
  match = block_sum(match) * rsqrtf(float(value.width));
  const float root = sqrtf(fabsf(match) < epsilon ? epsilon : fabsf(match));
  const float gain = sigmoid(match == 0 ? 0 : copysignf(root, match));
  for (int i = threadIdx.x; i < value.width; i += blockDim.x) out[row][first + i] = gain * value[row][i];
}

Runner prepare_write_and_norm(HyperWrite write, const strata_view& x, int groups, const strata_op* normed,
                              const Loader& loader) {
  const float* weight = normed ? loader.widen(normed->weights[0]) : nullptr;
  return [=, &x](Step& step) {
    const strata_op op = normed ? *normed : strata_op{};
    step.launch(norm, dim3(step.rows, groups), threads_for(x.width / groups), 0, write, x, weight,
                op.weights[0].rows * op.weights[0].columns, op.epsilon, op.out);
  };
}

}  // namespace

void launch_widen(const Step& step, const strata_weight& weight, float* out) {
  step.launch(embed, dim3(weight.rows, divide_up(weight.columns, 8 * 32)), 32, 0, Table(weight), nullptr, 1,
              strata_view{0, 0, weight.columns, weight.columns, out});
}

Runner prepare_embed(const strata_op& op, const Loader&) {
  return [&op](Step& step) {
    const Table table(op.weights[0]);
    step.launch(embed, dim3(step.rows, divide_up(table.columns, 8 * 64)), 64, 0, table, step.batch.rows,
                op.scale, op.out);
  };
}

Runner prepare_angles(const strata_op& op, const Loader& loader) {
  return [&op, rates = loader.widen(op.weights[0])](Step& step) {
    step.launch(angles, step.rows, 64, 0, rates, step.batch.rows, op.step, op.scale, op.window, op.growth,
                op.out);
  };
}

Runner prepare_norm(const strata_op& op, const Loader& loader) {
  return prepare_write_and_norm({}, op.in[0], op.heads, &op, loader);
}

Runner prepare_hyper_write(const strata_op& op, const Loader& loader) {
  const strata_op* normed = loader.fused.empty() ? nullptr : &loader.fused[0];
  return prepare_write_and_norm({op.in[0], op.in[1]}, op.out, op.in[1].width, normed, loader);
}

Runner prepare_elementwise(const strata_op& op, const Loader& loader) {
  return [&op, bias = loader.widen(op.weights[0])](Step& step) {
    step.launch(elementwise, dim3(step.rows, divide_up(op.out.width, 256)), 256, 0, op.kind, op.flags,
                op.in[0], op.in[1], bias, op.heads, op.limit, step.batch.output_rows, op.out);
  };
}

Runner prepare_match_gate(const strata_op& op, const Loader&) {
  return [&op](Step& step) {
    step.launch(match_gate, dim3(step.rows, op.out.width / op.in[2].width), threads_for(op.in[2].width), 0,
                op.in[0], op.in[1], op.in[2], op.epsilon, op.out);
  };
}

}  // namespace strata::gpu
