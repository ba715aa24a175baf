// The ops with recurrent state. docs/ops.md has its layout, and how a verification batch is replayed.
#include "gpu/delta.h"

namespace strata::gpu {
namespace {

struct Convolution {
  View in, out;
  const float* taps;
  int tap_count, dilation;
  uint32_t flags;
  size_t state_offset;
};

// A thread takes a channel. The first blocks each compute a chunk, and the rest each write a span's state.
// The spans of a sequence are consecutive rows, so only the first one's state is ever read.
template <int kRows>
__global__ void convolve(Convolution c, Batch batch) {
  const int channel = blockIdx.y * blockDim.x + threadIdx.x, width = c.out.width,
            history = (c.tap_count - 1) * c.dilation;
  const int index = int(blockIdx.x) - batch.chunk_count;
  const Chunk chunk = batch.chunks[index < 0 ? blockIdx.x : 0];
  const Span span = batch.spans[index < 0 ? chunk.span : index], head = batch.spans[span.chain];
  const float* before =
      reinterpret_cast<const float*>(head.state_in + c.state_offset) + size_t(head.replay + history) * width;
  if (channel < width && index < 0 && chunk.row == head.row) {
    prefetch(c.taps + channel * c.tap_count);
    for (int back = 1; back <= history; ++back) prefetch(before - back * width + channel);
  }
  await_inputs();
  if (channel >= width) return;
  auto input = [&](int at) {
    return (at >= head.row ? c.in[at] : before + ptrdiff_t(at - head.row) * width)[channel];
  };
  for (int first = chunk.row + blockIdx.z * kRows, end = chunk.row + chunk.rows; index < 0 && first < end;
       first += gridDim.z * kRows) {
    float totals[kRows] = {};
    STRATA_UNROLL_BY(4) for (int k = 0; k < c.tap_count; ++k) {
      const float tap = c.taps[channel * c.tap_count + k];
      STRATA_UNROLL for (int i = 0; i < kRows; ++i) totals[i] =
          fmaf(tap, input(smaller(first + i, end - 1) - history + k * c.dilation), totals[i]);
    }
    STRATA_UNROLL for (int i = 0; i < kRows; ++i) {
      if (first + i >= end) break;
      const float total = c.flags & STRATA_SILU ? silu(totals[i]) : totals[i];
      c.out[first + i][channel] = c.flags & STRATA_ACCUMULATE ? c.out[first + i][channel] + total : total;
    }
  }
  if (index < 0) return;
  constexpr int kKept = kRows < 4 ? 4 : kRows;
  float* after = reinterpret_cast<float*>(span.state_out + c.state_offset) + channel;
  const int end = span.row + span.rows, begin = (span.tentative ? span.row : end) - history;
  for (int first = begin + blockIdx.z * kKept; first < end; first += gridDim.z * kKept) {
    float kept[kKept];
    STRATA_UNROLL for (int i = 0; i < kKept; ++i) kept[i] = input(smaller(first + i, end - 1));
    STRATA_UNROLL for (int i = 0; i < kKept; ++i) {
      if (first + i < end) after[size_t(first + i - begin) * width] = kept[i];
    }
  }
}

constexpr int kSlab = 32, kStaged = 32, kDeltaThreads = 128, kOwnKeys = kWidestDeltaHead / 4;

// Block (slab, head, span) holds 32 columns of a head's state in registers, four lanes to a column, and takes
// them through its sequence's rows. The rows are normalised into shared memory some at a time. For a
// chunked span it only replays.
__global__ void __launch_bounds__(kDeltaThreads) gated_delta(Delta d, Batch batch) {
  struct alignas(16) Input {
    float query[kWidestDeltaHead], key[kWidestDeltaHead], value[kSlab], beta, decay;
  };
  __shared__ Input inputs[kStaged];
  const int head = blockIdx.y, lane = threadIdx.x % 32, warp = threadIdx.x / 32, part = lane / 8;
  const int slab_column = warp * 8 + lane % 8, column = blockIdx.x * kSlab + slab_column, width = d.width;
  const int record_width = d.mixed.width + d.gates.width;
  const size_t records = size_t(d.heads) * width * width;
  auto key_of = [&](int i) { return i / 4 * 16 + part * 4 + i % 4; };  // four at a time, for wide reads
  auto in_state = [&](int i) { return key_of(i) < width && column < width; };
  auto place = [&](int i) { return (size_t(head) * width + key_of(i)) * width + column; };

  Span span = batch.spans[blockIdx.z];
  const bool leads = span.chain == int(blockIdx.z);
  const float* before =
      reinterpret_cast<const float*>(span.state_in + d.state_offset);  // an earlier step wrote it
  float state[kOwnKeys];
  STRATA_UNROLL for (int i = 0; i < kOwnKeys; ++i) state[i] = leads && in_state(i) ? before[place(i)] : 0;
  const float rate = d.rates[head], bias = d.biases[head];
  await_inputs();
  if (!leads) return;

  auto stage = [&](int first, int count) {
    for (int base = warp; base < count; base += 4 * (kDeltaThreads / 32)) {
      float query[4][4], key[4][4], value[4], beta[4], alpha[4];  // four rows' loads are in flight together
      STRATA_UNROLL for (int n = 0; n < 4; ++n) {
        const int at = first + smaller(base + n * (kDeltaThreads / 32), count - 1),
                  row = span.row + at - span.replay;
        const float* mixed = at < span.replay ? before + records + size_t(at) * record_width : d.mixed[row];
        const float* gates = at < span.replay ? mixed + d.mixed.width : d.gates[row];
        const float* q = mixed + d.key_head_of(head) * width;
        STRATA_UNROLL for (int j = 0; j < 4; ++j) {
          const int i = lane + 32 * j;
          query[n][j] = i < width ? q[i] : 0;
          key[n][j] = i < width ? q[d.key_heads * width + i] : 0;
        }
        const int v = blockIdx.x * kSlab + lane;
        value[n] = v < width ? mixed[(2 * d.key_heads + head) * width + v] : 0;
        beta[n] = gates[d.beta_of(head)];
        alpha[n] = gates[d.alpha_of(head)] + bias;
      }
      STRATA_UNROLL for (int n = 0; n < 4; ++n) {
        if (base + n * (kDeltaThreads / 32) >= count) break;
        Input& in = inputs[base + n * (kDeltaThreads / 32)];
        const float query_factor = rsqrtf(squared_length(query[n]) * float(width)),
                    key_factor = rsqrtf(squared_length(key[n]));
        STRATA_UNROLL for (int j = 0; j < 4; ++j) {
          in.query[lane + 32 * j] = query[n][j] * query_factor;
          in.key[lane + 32 * j] = key[n][j] * key_factor;
        }
        in.value[lane] = value[n];
        if (lane == 0) {
          in.beta = sigmoid(beta[n]);
          in.decay = expf(rate * softplus(alpha[n]));
        }
      }
    }
  };

  auto advance = [&](const Input& in) {
    auto over_parts = [](const float (&x)[4]) {
      const float own = (x[0] + x[1]) + (x[2] + x[3]), two = own + shuffle_xor(own, 8);
      return two + shuffle_xor(two, 16);
    };
    float key[kOwnKeys], recalled[4] = {}, out[4] = {};
    STRATA_UNROLL for (int i = 0; i < kOwnKeys; ++i) {
      key[i] = in.key[key_of(i)];
      recalled[i % 4] = fmaf(key[i], state[i], recalled[i % 4]);
    }
    const float decay = in.decay,
                change = in.beta * fmaf(-decay, over_parts(recalled), in.value[slab_column]);
    STRATA_UNROLL for (int i = 0; i < kOwnKeys; ++i) {
      state[i] = fmaf(key[i], change, state[i] * decay);
      out[i % 4] = fmaf(in.query[key_of(i)], state[i], out[i % 4]);
    }
    return over_parts(out);
  };

  for (int index = blockIdx.z;;) {
    float* after = reinterpret_cast<float*>(span.state_out + d.state_offset);
    const int total = span.replay + (span.chunked ? 0 : span.rows),
              applied = span.tentative ? span.replay : total;
    for (int at = 0;; ++at) {
      if (at == applied) {
        STRATA_UNROLL for (int i = 0; i < kOwnKeys; ++i) {
          if (in_state(i)) after[place(i)] = state[i];
        }
      }
      if (at == total) break;
      if (at % kStaged == 0) {
        __syncthreads();
        stage(at, smaller(kStaged, total - at));
        __syncthreads();
      }
      const float out = advance(inputs[at % kStaged]);
      if (at >= span.replay && part == 0 && column < width)
        d.out[span.row + at - span.replay][head * width + column] = out;
    }
    const int thread = (head * gridDim.x + blockIdx.x) * kDeltaThreads + threadIdx.x;
    for (int i = thread; span.tentative && i < span.rows * record_width;
         i += gridDim.x * gridDim.y * kDeltaThreads) {
      const int row = span.row + i / record_width, within = i % record_width;
      after[records + i] =
          within < d.mixed.width ? d.mixed[row][within] : d.gates[row][within - d.mixed.width];
    }
    if (span.chunked || ++index == batch.span_count || batch.spans[index].chain != span.chain) break;
    span = batch.spans[index];
  }
}

// A warp takes one head of the result.
__global__ void gate_heads(Delta d) {
  prefetch(d.norm + threadIdx.x % d.width);
  await_inputs();
  const int row = blockIdx.x, head = blockIdx.y * (blockDim.x / 32) + threadIdx.x / 32,
            lane = threadIdx.x % 32;
  if (head >= d.heads) return;
  float *out = d.out[row] + head * d.width, value[4], gain[4], squares = 0;
  STRATA_UNROLL for (int j = 0; j < 4; ++j) {
    const int i = smaller(lane + 32 * j, d.width - 1);
    const float gate = d.gate[row][head * d.width + i];
    value[j] = lane + 32 * j < d.width ? out[i] : 0;
    gain[j] = d.norm[i] * (d.silu ? silu(gate) : sigmoid(gate));
    squares = fmaf(value[j], value[j], squares);
  }
  const float factor = rsqrtf(warp_sum(squares) / float(d.width) + d.epsilon);
  STRATA_UNROLL for (int j = 0; j < 4; ++j) {
    if (lane + 32 * j < d.width) out[lane + 32 * j] = value[j] * factor * gain[j];
  }
}

}  // namespace

Runner prepare_convolve(const strata_op& op, const Loader& loader) {
  const Convolution c{
      op.in[0], op.out,         loader.widen(op.weights[0]), int(op.weights[0].columns), int(op.step),
      op.flags, op.state_offset};
  return [c](Step& step) {
    const bool decoding = step.rows == step.decode_rows;
    dim3 grid(step.batch.chunk_count + step.batch.span_count, divide_up(c.out.width, 256));
    if (decoding) {
      grid.z = divide_up(step.rows, step.batch.chunk_count);
    } else if (int(grid.x * grid.y) < 8 * step.gpu.processors) {  // too few blocks to hide their loads
      grid.z = kChunkRows / 8;
    }
    step.launch(decoding ? convolve<1> : convolve<8>, grid, 256, 0, c, step.batch);
  };
}

Runner prepare_gated_delta(const strata_op& op, const Loader& loader) {
  const Delta d{op.in[0],
                op.in[1],
                op.in[2],
                op.out,
                loader.widen(op.weights[0]),
                loader.widen(op.weights[1]),
                loader.widen(op.weights[2]),
                int(op.heads),
                int(op.key_heads),
                int(op.out.width / op.heads),
                op.epsilon,
                (op.flags & STRATA_SILU) != 0,
                (op.flags & STRATA_GROUPED) != 0,
                op.state_offset};
  return [d](Step& step) {
    step.launch(gated_delta, dim3(divide_up(d.width, kSlab), d.heads, step.batch.span_count), kDeltaThreads,
                0, d, step.batch);
    advance_in_chunks(step, d);
    step.launch(gate_heads, dim3(step.rows, divide_up(d.heads, 8)), 256, 0, d);
  };
}

}  // namespace strata::gpu
