// A whole hyper-connection: [HYPER_WRITE], NORM, PROJECT, SILU, PROJECT, HYPER_MIX.
//
// Decode rows take two launches: multiply_streams(), and a kernel that adds its parts, projects them up and
// mixes. Prompt rows are bound by memory, so their normed streams exist only as halves.
#include "gpu/pieces.h"
#include "gpu/streams.h"

namespace strata::gpu {
namespace {

struct Mix {
  Streams streams;
  Tokens parts;  // of the first product, for each token and stream
  View both;     // their sum, unless nothing else reads it
  int rank;
  Matrix up;
  float scale;
  View out;
  Ahead ahead;

  // Of four neighbouring columns.
  struct Parts {
    Packed<4> of[kStreams];

    STRATA_INLINE Packed<4> sum() const {
      Packed<4> total;
      STRATA_UNROLL for (int i = 0; i < 4; ++i) total.at[i] =
          (of[0].at[i] + of[1].at[i]) + (of[2].at[i] + of[3].at[i]);
      return total;
    }
  };

  STRATA_INLINE Parts parts_of(int token, int column) const {
    Parts found;
    STRATA_UNROLL for (int s = 0; s < kStreams; ++s) found.of[s] =
        Packed<4>::of(parts.data + token * parts.row_stride + s * parts.part_stride + column);
    return found;
  }
};

// What the first launch could not write, since it was reading there.
STRATA_INLINE void finish_token(const Mix& m, int token) {
  const Streams& s = m.streams;
  for (int first = 4 * threadIdx.x; first < m.both.width; first += 4 * blockDim.x) {
    const Packed<4> sum = m.parts_of(token, first).sum();
    STRATA_UNROLL for (int i = 0; i < 4; ++i) {
      if (first + i < m.both.width) m.both[token][first + i] = sum.at[i];
    }
  }
  if (!s.block.width || s.written.data == s.x.data) return;
  constexpr int kTogether = 8;
  const int step = 4 * blockDim.x;
  for (int first = 4 * threadIdx.x; first < s.x.width; first += kTogether * step) {
    Packed<4> values[kTogether];
    STRATA_UNROLL for (int n = 0; n < kTogether; ++n) values[n] =
        Packed<4>::of(s.written[token] + smaller(first + n * step, s.x.width - 4));
    STRATA_UNROLL for (int n = 0; n < kTogether; ++n) {
      if (first + n * step < s.x.width) values[n].store(s.x[token] + first + n * step);
    }
  }
}

// A block takes 16 columns of all results, and a wave one piece of one stream's gates. The blocks after those
// each finish a token. A wave brings in kEach tokens at a time. The bounds are more than a block has, so that
// two fit on a processor.
template <int kEach, class Known>
__global__ void __launch_bounds__(kEach == 1 || kWaveLanes > 32 ? 1024 : 768) mix_streams(Mix m, int tokens) {
  let_next_start();
  constexpr int kPitch = kMostRank + 8;
  __shared__ Quad input_quads[kPieceTokens][kPitch / 8];
  __shared__ PieceSums sums[kMostRank / kDepth][kStreams];
  Half* const inputs = reinterpret_cast<Half*>(input_quads);
  const int width = m.out.width, top = 16 * blockIdx.x, pieces = divide_up(m.rank, kDepth);
  if (top >= width) {
    await_inputs(true);
    return finish_token(m, blockIdx.x - width / 16);
  }
  const int stream = wave_index() % kStreams, piece = wave_index() / kStreams;
  const int own = threadIdx.x / 16, column = threadIdx.x % 16;
  // A wave brings in its own piece, for every kStreams-th token.
  const int quad = piece * kDepth + 4 * (threadIdx.x % 32);
  float normed[kStreams];
  Mix::Parts parts[kEach] = {};
  auto load_inputs = [&](int first) {
    STRATA_UNROLL for (int s = 0; s < kStreams; ++s) normed[s] =
        own < smaller(kPieceTokens, tokens - first) ? m.streams.normed[first + own][s * width + top + column]
                                                    : 0;
    STRATA_UNROLL for (int n = 0; n < kEach; ++n) {
      const int token = first + stream + n * kStreams;
      parts[n] = token < tokens && quad < m.rank ? m.parts_of(token, quad) : Mix::Parts{};
    }
  };
  constexpr bool kInputsLead = !kStartsEarly && kEach == 1;
  if (kInputsLead) load_inputs(0);
  OwnGroups weights;
  load_piece<Known>(m.up, stream * width + top, piece * kDepth, m.rank - piece * kDepth, weights);
  warm(m.ahead);
  await_inputs(true);

  STRATA_UNROLL_BY(1) for (int first = 0; first < (kEach == 1 ? 1 : tokens); first += kPieceTokens) {
    const int count = smaller(kPieceTokens, tokens - first);
    if (!kInputsLead) load_inputs(opaque(first));
    STRATA_UNROLL for (int n = 0; n < kEach; ++n) {
      const int t = stream + n * kStreams;
      if (t >= count) break;
      Packed<4> low = parts[n].sum();
      STRATA_UNROLL for (float& value : low.at) value = silu(value);
      low.store(inputs + t * kPitch + quad);
    }
    __syncthreads();
    store_piece(multiply_piece<Known>(m.up, weights, inputs + piece * kDepth, kPitch), sums[piece][stream]);
    __syncthreads();
    if (own >= count) continue;
    float gates[kStreams] = {}, mixed = 0;
    STRATA_UNROLL_BY(1) for (int i = 0; i < pieces; ++i) {
      STRATA_UNROLL for (int s = 0; s < kStreams; ++s) gates[s] += sums[i][s][own][column];
    }
    STRATA_UNROLL for (int s = 0; s < kStreams; ++s) mixed =
        fmaf(normed[s], sigmoid(m.scale * gates[s]), mixed);
    m.out[first + own][top + column] = mixed * (1.0f / kStreams);
  }
}

template <class Known>
auto* mixer_for(int tokens) {
  return tokens <= kStreams ? mix_streams<1, Known> : mix_streams<kPieceTokens / kStreams, Known>;
}

// Block (prompt row, stream).
__global__ void __launch_bounds__(kWidestStream / 8) norm_streams(Streams s, int first, Half* out) {
  await_inputs();
  Half* const own = out + size_t(blockIdx.x) * s.x.width;
  s.write_and_norm(first + blockIdx.x, blockIdx.y,
                   [&](int column, Packed<4> values) { values.store(own + column); });
}

struct Connection {
  Streams streams;
  Product down, up;
  bool keeps_both;
  View both, out;
};

void run_decode(Step& step, const Connection& c) {
  const int tokens = step.decode_rows, rows = round_up(c.down.rows(), 4), wide = c.streams.x.width;
  Streams streams = c.streams;
  if (tokens <= kMostInOneLaunch)
    streams.written =
        strata_view{0, 0, uint32_t(wide), uint32_t(wide), step.allocate<float>(size_t(tokens) * wide)};
  Product down = c.down;
  down.out = {step.allocate<float>(size_t(tokens) * kStreams * rows), 1, kStreams * rows, rows};
  multiply_streams(step, down, streams);
  const Mix mix{streams,      down.out,         c.keeps_both ? c.both : View{},
                c.up.columns, c.up.matrices[0], c.up.scale,
                c.out,        c.up.ahead};
  step.launch(mix.up.format == UsualFloats::kId ? mixer_for<UsualFloats>(tokens) : mixer_for<void>(tokens),
              c.out.width / 16 + tokens, kStreams * divide_up(mix.rank, kDepth) * step.gpu.wave_lanes, 0, mix,
              tokens);
}

void run_prompt(Step& step, const Connection& c) {
  const int first = step.decode_rows, count = step.rows - first;
  const Rounded normed = allocate_halves(step, first, count, c.down.columns);
  step.launch(norm_streams, dim3(count, kStreams), round_up(c.streams.width / 8, 32), 0, c.streams, first,
              reinterpret_cast<Half*>(normed.data));
  multiply_halves(step, c.down, normed);
  multiply_halves(step, c.up, round_to_halves(step, c.up, first, count, Rounding::kSilu), &normed);
}

}  // namespace

Runner prepare_hyper_connection(const strata_op& first, const Loader& loader) {
  const std::span ops(&first + (first.kind == STRATA_OP_HYPER_WRITE), 5);
  const strata_op &norm = ops[0], &down = ops[1], &up = ops[3], &mix = ops[4];
  Connection c{{}, product_of(down), product_of(up), !(down.flags & STRATA_FLEETING), down.out, mix.out};
  Streams& s = c.streams;
  s.x = s.written = norm.in[0];
  if (first.kind == STRATA_OP_HYPER_WRITE) {
    s.block = first.in[0];
    s.shares = first.in[1];
  }
  s.normed = norm.out;
  s.gains = loader.widen(norm.weights[0]);
  s.width = mix.out.width;
  s.gain_stride = int(norm.weights[0].rows * norm.weights[0].columns) > s.width ? s.width : 0;
  s.epsilon = norm.epsilon;
  c.up.in = c.down.out;
  c.up.out = {mix.out.data, 1, int(mix.out.stride), 0};
  c.down.ahead = look_ahead(loader.gpu, ops.subspan(3));
  c.up.ahead = look_ahead(loader.gpu, loader.following);
  return [c](Step& step) {
    if (step.decode_rows) run_decode(step, c);
    if (step.decode_rows < step.rows) run_prompt(step, c);
  };
}

}  // namespace strata::gpu
