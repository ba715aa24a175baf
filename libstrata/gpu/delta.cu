// GATED_DELTA, a row at a time. docs/ops.md has the state's layout, and how a verification batch is replayed.
#include "gpu/delta.h"

namespace strata::gpu {
namespace {

constexpr int kNarrowSlab = 32, kStaged = 16, kOwnKeys = kWidestDeltaHead / 4;
static_assert(STRATA_WINDOW_ROWS == 8, "a verification batch's rows are kept as Floats");

// A warp's share of one head of a row: lane + 32 j, or zero past the head's end.
using HeadValues = float[kWidestDeltaHead / 32];

STRATA_INLINE void load_head(const Delta& d, const float* from, HeadValues& values) {
  const int lane = threadIdx.x % 32;
  STRATA_UNROLL for (int j = 0; j < 4; ++j) values[j] = lane + 32 * j < d.width ? from[lane + 32 * j] : 0;
}

STRATA_INLINE void find_gains(const Delta& d, int row, int head, HeadValues& gains) {
  HeadValues gates;
  load_head(d, d.gate[row] + head * d.width, gates);
  load_head(d, d.norm, gains);
  STRATA_UNROLL for (int j = 0; j < 4; ++j) gains[j] *= d.silu ? silu(gates[j]) : sigmoid(gates[j]);
}

// A warp norms and gates one head of a row's result.
STRATA_INLINE void gate_head(const Delta& d, int row, int head, const HeadValues& values,
                             const HeadValues& gains) {
  const int lane = threadIdx.x % 32;
  float squares = 0;
  STRATA_UNROLL for (const float value : values) squares = fmaf(value, value, squares);
  const float factor = rsqrtf(warp_sum(squares) / float(d.width) + d.epsilon);
  STRATA_UNROLL for (int j = 0; j < 4; ++j) {
    if (lane + 32 * j < d.width) d.out[row][head * d.width + lane + 32 * j] = values[j] * factor * gains[j];
  }
}

// Block (slab, head, span) holds kSlab columns of a head's state in registers, four lanes to a column, and
// takes them through its sequence's rows. The rows are normalised into shared memory some at a time. For a
// chunked span it only replays.
//
// A block that has the whole head also convolves its channels before, and gates its result after. Heads that
// share queries and keys write the same values for them.
template <int kSlab>
__global__ void __launch_bounds__(4 * kSlab) gated_delta(Delta d, Convolution c, Batch batch) {
  constexpr bool kWhole = kSlab == kWidestDeltaHead;
  constexpr int kWarps = kSlab / 8, kTogether = kStaged / kWarps;  // rows whose loads a warp has in flight
  struct alignas(16) Input {
    float query[kWidestDeltaHead], key[kWidestDeltaHead], value[kSlab], beta, decay;
  };
  __shared__ Input inputs[kStaged];
  const int head = blockIdx.y, lane = threadIdx.x % 32, warp = threadIdx.x / 32, part = lane / 8;
  const int slab_column = warp * 8 + lane % 8, column = blockIdx.x * kSlab + slab_column, width = d.width;
  const int record_width = d.mixed.width + d.gates.width;
  const size_t records = size_t(d.heads) * width * width;
  auto key_of = [&](int i) { return i / 4 * 16 + part * 4 + i % 4; };  // four at a time, for wide reads
  float state[kOwnKeys] = {};
  auto each_of_state = [&](auto* values, auto visit) {
    const int keys = opaque(column < width ? width - 4 * part : 0),
              pitch = opaque(width);  // not kept between calls
    values += (head * width + 4 * part) * width + column;
    STRATA_UNROLL for (int i = 0; i < kOwnKeys; ++i) {
      const int key = i / 4 * 16 + i % 4;
      if (key < keys) visit(state[i], values[key * pitch]);
    }
  };

  Span span = batch.spans[blockIdx.z];
  const bool leads = span.chain == int(blockIdx.z);
  const float* before =
      reinterpret_cast<const float*>(span.state_in + d.state_offset);  // an earlier step wrote it
  if (leads) each_of_state(before, [](float& own, float stored) { own = stored; });
  const float rate = d.rates[head], bias = d.biases[head];
  // The head's queries, keys and values, as columns of `mixed`.
  auto channel_of = [&](int i) {
    const int kind = (i >= width) + (i >= 2 * width);
    return (kind * d.key_heads + (kind < 2 ? d.key_head_of(head) : head) - kind) * width + i;
  };
  const bool convolves = kWhole && leads && int(threadIdx.x) < 3 * width;
  if (convolves) {
    Channel(c, span, channel_of(threadIdx.x)).prefetch_state();
    prefetch(d.norm + threadIdx.x % width);
  }
  await_inputs();
  if (!leads) return;

  HeadValues gains;  // with a whole head, of the row that this warp has staged
  auto stage = [&](int first, int count) {
    if (warp >= count) return;
    float query[kTogether][4], key[kTogether][4], value[kTogether][kSlab / 32], beta[kTogether],
        alpha[kTogether];
    STRATA_UNROLL for (int n = 0; n < kTogether; ++n) {
      const int at = first + smaller(warp + n * kWarps, count - 1), row = span.row + at - span.replay;
      const float* mixed = at < span.replay ? before + records + size_t(at) * record_width : d.mixed[row];
      const float* gates = at < span.replay ? mixed + d.mixed.width : d.gates[row];
      const float* q = mixed + d.key_head_of(head) * width;
      STRATA_UNROLL for (int j = 0; j < 4; ++j) {
        const int i = lane + 32 * j, v = blockIdx.x * kSlab + i;
        query[n][j] = i < width ? q[i] : 0;
        key[n][j] = i < width ? q[d.key_heads * width + i] : 0;
        if (j < kSlab / 32) value[n][j] = v < width ? mixed[(2 * d.key_heads + head) * width + v] : 0;
      }
      beta[n] = gates[d.beta_of(head)];
      alpha[n] = gates[d.alpha_of(head)] + bias;
      if (kWhole) find_gains(d, at < span.replay ? span.row : row, head, gains);
    }
    STRATA_UNROLL for (int n = 0; n < kTogether; ++n) {
      if (warp + n * kWarps >= count) break;
      Input& in = inputs[warp + n * kWarps];
      const float query_factor = rsqrtf(squared_length(query[n]) * float(width));
      const float key_factor = rsqrtf(squared_length(key[n]));
      STRATA_UNROLL for (int j = 0; j < 4; ++j) {
        in.query[lane + 32 * j] = query[n][j] * query_factor;
        in.key[lane + 32 * j] = key[n][j] * key_factor;
        if (j < kSlab / 32) in.value[lane + 32 * j] = value[n][j];
      }
      if (lane == 0) {
        in.beta = sigmoid(beta[n]);
        in.decay = expf(rate * softplus(alpha[n]));
      }
    }
  };

  auto advance = [&](const Input& in) {
    auto over_parts = [](const float (&x)[4]) {
      const float own = (x[0] + x[1]) + (x[2] + x[3]), two = own + shuffle_xor(own, 8);
      return two + shuffle_xor(two, 16);
    };
    float recalled[4] = {}, out[4] = {};
    STRATA_UNROLL for (int i = 0; i < kOwnKeys; ++i) recalled[i % 4] =
        fmaf(in.key[key_of(i)], state[i], recalled[i % 4]);
    const float decay = in.decay,
                change = in.beta * fmaf(-decay, over_parts(recalled), in.value[slab_column]);
    STRATA_UNROLL for (int i = 0; i < kOwnKeys; ++i) {
      state[i] = fmaf(in.key[key_of(i)], change, state[i] * decay);
      out[i % 4] = fmaf(in.query[key_of(i)], state[i], out[i % 4]);
    }
    return over_parts(out);
  };

  for (int index = blockIdx.z;;) {
    if (convolves) {
      const Channel channel(c, batch.spans[blockIdx.z], channel_of(threadIdx.x));
      const int end = span.row + span.rows;
      STRATA_UNROLL_BY(1) for (int row = span.row; row < end; row += 2) channel.convolve<2>(row, end);
      channel.keep<4>(span, 0, 1);
    }
    float* after = reinterpret_cast<float*>(span.state_out + d.state_offset);
    const int total = span.replay + (span.chunked ? 0 : span.rows),
              applied = span.tentative ? span.replay : total;
    STRATA_UNROLL_BY(1) for (int at = 0;; ++at) {
      if (at == applied) each_of_state(after, [](float own, float& stored) { stored = own; });
      if (at == total) break;
      if (at % kStaged == 0) {
        __syncthreads();
        stage(at, smaller(kStaged, total - at));
        __syncthreads();
      }
      const float out = advance(inputs[at % kStaged]);
      if (!kWhole) {
        if (at >= span.replay && part == 0 && column < width)
          d.out[span.row + at - span.replay][head * width + column] = out;
        continue;
      }
      // The results take the values' place. They are gated before the state is stored, which takes long.
      if (part == 0) inputs[at % kStaged].value[slab_column] = out;
      if ((at + 1) % kStaged && at + 1 < total) continue;
      __syncthreads();
      if (const int own = at - at % kStaged + warp; own >= span.replay && own <= at) {
        HeadValues values;
        load_head(d, inputs[warp].value, values);
        gate_head(d, span.row + own - span.replay, head, values, gains);
      }
    }
    STRATA_UNROLL_BY(1)
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; span.tentative && i < 3 * width + 2;
         i += gridDim.x * blockDim.x) {
      const bool is_gate = i >= 3 * width;
      const int within = !is_gate ? channel_of(i) : i == 3 * width ? d.beta_of(head) : d.alpha_of(head);
      const float* const from = (is_gate ? d.gates[span.row] : d.mixed[span.row]) + within;
      const int stride = is_gate ? d.gates.stride : d.mixed.stride;
      float* const to = after + records + is_gate * d.mixed.width + within;
      const Floats kept = Floats::of([&](int row) { return row < span.rows ? from[row * stride] : 0.0f; });
      STRATA_UNROLL for (int row = 0; row < STRATA_WINDOW_ROWS; ++row) {
        if (row < span.rows) to[row * record_width] = kept.lane[row];
      }
    }
    if (span.chunked || ++index == batch.span_count || batch.spans[index].chain != span.chain) break;
    span = batch.spans[index];
  }
}

// A warp takes one head of the result.
__global__ void gate_heads(Delta d) {
  prefetch(d.norm + threadIdx.x % d.width);
  await_inputs();
  const int head = blockIdx.y * (blockDim.x / 32) + threadIdx.x / 32;
  if (head >= d.heads) return;
  HeadValues values, gains;
  load_head(d, d.out[blockIdx.x] + head * d.width, values);
  find_gains(d, blockIdx.x, head, gains);
  gate_head(d, blockIdx.x, head, values, gains);
}

}  // namespace

Delta delta_of(const strata_op& op, const Loader& loader) {
  return {op.in[0],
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
}

void run_delta(Step& step, const Delta& d) {
  step.launch(gated_delta<kNarrowSlab>, dim3(divide_up(d.width, kNarrowSlab), d.heads, step.batch.span_count),
              4 * kNarrowSlab, 0, d, Convolution{}, step.batch);
  advance_in_chunks(step, d);
  step.launch(gate_heads, dim3(step.rows, divide_up(d.heads, 8)), 256, 0, d);
}

void decode_delta(Step& step, const Convolution& c, const Delta& d) {
  step.launch(gated_delta<kWidestDeltaHead>, dim3(1, d.heads, step.batch.span_count), 4 * kWidestDeltaHead, 0,
              d, c, step.batch);
}

Runner prepare_gated_delta(const strata_op& op, const Loader& loader) {
  return [d = delta_of(op, loader)](Step& step) { run_delta(step, d); };
}

}  // namespace strata::gpu
