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

  STRATA_INLINE float projected(int token, int column) const {
    const float* own = parts.data + token * parts.row_stride + column;
    return (own[0] + own[parts.part_stride]) + (own[2 * parts.part_stride] + own[3 * parts.part_stride]);
  }
};

// What the first launch could not write, since it was reading there.
STRATA_INLINE void finish_token(const Mix& m, int token) {
  const Streams& s = m.streams;
  for (int i = threadIdx.x; i < m.both.width; i += blockDim.x) m.both[token][i] = m.projected(token, i);
  constexpr int kTogether = 8;
  const int step = 4 * blockDim.x;
  for (int first = 4 * threadIdx.x; s.block.width && first < s.x.width; first += kTogether * step) {
    Packed<4> values[kTogether];
    STRATA_UNROLL for (int n = 0; n < kTogether; ++n) values[n] =
        Packed<4>::of(s.written[token] + smaller(first + n * step, s.x.width - 4));
    STRATA_UNROLL for (int n = 0; n < kTogether; ++n) {
      if (first + n * step < s.x.width) values[n].store(s.x[token] + first + n * step);
    }
  }
}

// A block takes 16 columns of up to kPieceTokens results, and a wave one piece of one stream's gates. The
// blocks after those each finish a token.
__global__ void __launch_bounds__(kStreams* kMostRank / kDepth * kWaveLanes) mix_streams(Mix m, int tokens) {
  constexpr int kPitch = kMostRank + 8;
  __shared__ Quad input_quads[kPieceTokens][kPitch / 8];
  __shared__ PieceSums sums[kMostRank / kDepth][kStreams];
  Half* const inputs = reinterpret_cast<Half*>(input_quads);
  const int width = m.out.width, top = 16 * blockIdx.x, pieces = divide_up(m.rank, kDepth);
  const int first = blockIdx.y * kPieceTokens, count = smaller(kPieceTokens, tokens - first);
  if (top >= width) {
    const int nth = blockIdx.x - width / 16;
    await_inputs(true);
    if (nth < count) finish_token(m, first + nth);
    return;
  }
  const int stream = wave_index() % kStreams, piece = wave_index() / kStreams;
  OwnGroups weights;
  load_piece(m.up, stream * width + top, piece * kDepth, m.rank - piece * kDepth, weights);
  warm(m.ahead);
  await_inputs(true);

  const int own = threadIdx.x / 16, column = threadIdx.x % 16;
  float normed[kStreams];
  STRATA_UNROLL for (int s = 0; s < kStreams; ++s) normed[s] =
      own < count ? m.streams.normed[first + own][s * width + top + column] : 0;
  constexpr int kTogether = 4;
  STRATA_UNROLL_BY(1)
  for (int base = 0, i = threadIdx.x; base < count && i < pieces * kDepth; base += kTogether) {
    float low[kTogether] = {};
    STRATA_UNROLL for (int n = 0; n < kTogether; ++n) {
      if (n && base + n >= count) break;
      low[n] = i < m.rank ? m.projected(first + base + n, i) : 0;
    }
    STRATA_UNROLL for (int n = 0; n < kTogether; ++n) {
      if (n && base + n >= count) break;
      inputs[(base + n) * kPitch + i] = bits_as<Half>(uint16_t(pack_halves(silu(low[n]), 0)));
    }
  }
  __syncthreads();
  store_piece(multiply_piece(m.up, weights, inputs + piece * kDepth, kPitch), sums[piece][stream]);
  __syncthreads();
  if (own >= count) return;
  float gates[kStreams] = {}, mixed = 0;
  STRATA_UNROLL_BY(1) for (int i = 0; i < pieces; ++i) {
    STRATA_UNROLL for (int s = 0; s < kStreams; ++s) gates[s] += sums[i][s][own][column];
  }
  STRATA_UNROLL for (int s = 0; s < kStreams; ++s) mixed =
      fmaf(normed[s], sigmoid(m.scale * gates[s]), mixed);
  m.out[first + own][top + column] = mixed * (1.0f / kStreams);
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
  const int tokens = step.decode_rows, rows = c.down.rows(), wide = c.streams.x.width;
  Streams streams = c.streams;
  streams.written =
      strata_view{0, 0, uint32_t(wide), uint32_t(wide), step.allocate<float>(size_t(tokens) * wide)};
  Product down = c.down;
  down.out = {step.allocate<float>(size_t(tokens) * kStreams * rows), 1, kStreams * rows, rows};
  multiply_streams(step, down, streams);
  const Mix mix{streams,      down.out,         c.keeps_both ? c.both : View{},
                c.up.columns, c.up.matrices[0], c.up.scale,
                c.out,        c.up.ahead};
  step.launch(mix_streams,
              dim3(c.out.width / 16 + smaller(tokens, kPieceTokens), divide_up(tokens, kPieceTokens)),
              kStreams * divide_up(mix.rank, kDepth) * step.gpu.wave_lanes, 0, mix, tokens);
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
