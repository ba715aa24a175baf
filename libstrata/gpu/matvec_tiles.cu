// The product for decode rows and a matrix of floats, or a hyper-connection's first matrix. A block takes 16
// rows, and its waves lie side by side along them (pieces.h).
//
// A wave scales each token's piece to length 1 before it rounds that to halves, and scales the sums back. So
// no input is too large, and a norm can come after the product, when the whole length is known.
#include "gpu/pieces.h"
#include "gpu/streams.h"

namespace strata::gpu {
namespace {

constexpr int kMostThreads = 640, kPitch = kDepth + 8;
constexpr float kLeastSquares = 1e-30f;

struct alignas(16) WaveMemory {
  Half inputs[kPieceTokens][kPitch];
  PieceSums sums;
  float lengths[kPieceTokens], squares[kPieceTokens];
};

struct Norm {
  float length, squares;
};

// A warp scales a token's piece, of which each lane has four columns.
STRATA_INLINE Norm scale_piece(Packed<4> x, const Packed<4>& gains, Half* to) {
  const float own_squares =
      fmaf(x.at[0], x.at[0], x.at[1] * x.at[1]) + fmaf(x.at[2], x.at[2], x.at[3] * x.at[3]);
  const float squares = warp_sum(own_squares) + kLeastSquares, factor = rsqrtf(squares);
  STRATA_UNROLL for (int i = 0; i < 4; ++i) x.at[i] *= factor * gains.at[i];
  x.store(to);
  return {squares * factor, squares};
}

// Adds up the waves' sums, four lanes for each result.
STRATA_INLINE void emit_tile(const Product& p, const Streams& s, const Matrix& m, int top, int first,
                             int count, const Tile& totals, float all_squares) {
  WaveMemory* const memory = reinterpret_cast<WaveMemory*>(shared_memory());
  const int waves = blockDim.x / kWaveLanes, lane = threadIdx.x % 32;
  store_piece(totals, memory[wave_index()].sums);
  if (lane < kPieceTokens) memory[wave_index()].squares[lane] = all_squares;
  __syncthreads();
  STRATA_UNROLL_BY(1) for (int i = threadIdx.x; i < 64 * count; i += blockDim.x) {
    const int t = i / 64, row = i / 4 % 16;
    float sum = 0, squares = 0;
    STRATA_UNROLL for (int n = 0; n < kMostThreads / kWaveLanes; n += 4) {
      if (n + i % 4 >= waves) continue;
      sum += memory[n + i % 4].sums[t][row];
      squares += memory[n + i % 4].squares[t];
    }
    sum = warp_sum(sum, 4);
    if (s.gains) sum *= rsqrtf(warp_sum(squares, 4) / float(s.width) + s.epsilon);
    if (i % 4 == 0 && top + row < m.rows)
      p.emit(first + t, blockIdx.z * p.out.part_stride + m.first_column + top + row, sum);
  }
}

// Block (kPieceTokens tokens, 16 rows, stream). Those from `tiles` on each write and norm a token's stream.
// The loads of kTogether tokens are in flight at once. For one, it keeps to the registers of a block of 1024
// threads, so that the next kernel has room to start meanwhile.
template <int kTogether>
__global__ void __launch_bounds__(kTogether == 1 && kStartsEarly ? 1024 : kMostThreads)
    matvec_tiles(Product p, Streams s, int tokens, int tiles) {
  if (s.gains) let_next_start();
  const int stream = blockIdx.z, first = blockIdx.x * kPieceTokens,
            count = smaller(kPieceTokens, tokens - first);
  if (int(blockIdx.y) >= tiles) {
    const int row = first + blockIdx.y - tiles;
    await_inputs(true);
    if (row >= tokens) return;
    return s.write_and_norm(row, stream,
                            [&](int column, Packed<4> values) { values.store(s.normed[row] + column); });
  }
  WaveMemory& own = reinterpret_cast<WaveMemory*>(shared_memory())[wave_index()];
  const Matrix m = p.matrix_of(blockIdx.y);
  const int top = (blockIdx.y - m.first_block) * 16, waves = blockDim.x / kWaveLanes, lane = threadIdx.x % 32;
  Tile totals = {};
  float all_squares = 0;  // lane t has token t's
  STRATA_UNROLL_BY(1) for (int left = wave_index() * kDepth; left < s.width; left += waves * kDepth) {
    const int column = left + 4 * lane;
    Streams::Terms terms[kTogether];
    float share_logits = 0;
    auto load_terms = [&](int base) {
      if (!base) share_logits = s.share_logit(first + smaller(lane, count - 1), stream);
      STRATA_UNROLL for (int n = 0; n < kTogether; ++n) {
        terms[n] = column < s.width ? s.terms(first + smaller(base + n, count - 1), stream, column)
                                    : Streams::Terms{};
      }
    };
    auto load_gains = [&] {
      return s.gains ? Packed<4>::of(s.gains + stream * s.gain_stride + column) : Packed<4>{1, 1, 1, 1};
    };
    Packed<4> gains;
    if (!kStartsEarly) {
      gains = load_gains();
      load_terms(0);
    }
    OwnGroups weights;
    load_piece(m, opaque(top), stream * s.width + left, s.width - left, weights);
    if (kStartsEarly) gains = load_gains();
    if (left < waves * kDepth) {
      warm(p.ahead);
      await_inputs(true);
    }
    STRATA_UNROLL_BY(1) for (int base = 0; base < (kTogether == 1 ? 1 : count); base += kTogether) {
      if (kStartsEarly || base) load_terms(base);
      const float shares = s.share_of(share_logits);
      STRATA_UNROLL for (int n = 0; n < kTogether; ++n) {
        const int t = base + n;
        const Norm norm = scale_piece(terms[n].sum(shuffle(shares, t)), gains, own.inputs[t] + 4 * lane);
        if (lane != t) continue;
        own.lengths[t] = norm.length;
        all_squares += norm.squares;
      }
    }
    warp_sync();
    float lengths[kSums];
    STRATA_UNROLL for (int i = 0; i < kSums; ++i) lengths[i] = own.lengths[Tile::column(i) % kPieceTokens];
    const Tile tile = multiply_piece(m, weights, own.inputs[0], kPitch);
    STRATA_UNROLL for (int i = 0; i < kSums; ++i) totals.sum[i] =
        fmaf(tile.sum[i], lengths[i], totals.sum[i]);
    warp_sync();
  }
  emit_tile(p, s, m, top, first, count, totals, all_squares);
}

// The streams' pieces, scaled. There is room for whole octets of tokens.
struct Scaled {
  Half* inputs;  // by token, as the streams lie
  Norm* norms;   // by piece and token
  int room;      // for tokens
};

// Block (token, stream). Many tokens are scaled once, and not by each block of the product.
__global__ void __launch_bounds__(kMostThreads) scale_streams(Streams s, Scaled scaled) {
  const int token = blockIdx.x, stream = blockIdx.y;
  prefetch(s.gains + stream * s.gain_stride + smaller(4 * threadIdx.x, s.width - 1));
  await_inputs();
  auto put = [&](int column, Packed<4> values) { values.store(s.normed[token] + column); };
  s.write_and_norm(token, stream, put, [&](int column, const Packed<4>& values, const Packed<4>& gains) {
    column += stream * s.width;
    const Norm norm = scale_piece(values, gains, scaled.inputs + size_t(token) * s.x.width + column);
    if (column % kDepth == 0) scaled.norms[column / kDepth * scaled.room + token] = norm;
  });
}

// As matvec_tiles(), with the same bits. Block (1, 16 rows, stream) takes all tokens.
__global__ void __launch_bounds__(kMostThreads)
    matvec_scaled(Product p, Streams s, Scaled scaled, int tokens) {
  let_next_start();
  const Matrix m = p.matrix_of(blockIdx.y);
  const int top = (blockIdx.y - m.first_block) * 16, stride = blockDim.x / kWaveLanes * kDepth;
  OwnGroups weights;
  STRATA_UNROLL_BY(1) for (int first = 0; first < tokens; first += kPieceTokens) {
    Tile totals = {};
    float all_squares = 0;
    STRATA_UNROLL_BY(1) for (int left = wave_index() * kDepth; left < s.width; left += stride) {
      const int column = blockIdx.z * s.width + left;
      if (first == 0 || s.width > stride) load_piece(m, opaque(top), column, s.width - left, weights);
      if (first == 0 && left < stride) {
        warm(p.ahead);
        await_inputs(true);
      }
      const Norm* const norms = scaled.norms + column / kDepth * scaled.room + first;
      float lengths[kSums];
      STRATA_UNROLL for (int i = 0; i < kSums; ++i) lengths[i] = norms[Tile::column(i) % kPieceTokens].length;
      all_squares += norms[threadIdx.x % kPieceTokens].squares;
      const Tile tile =
          multiply_piece(m, weights, scaled.inputs + size_t(first) * s.x.width + column, s.x.width);
      STRATA_UNROLL for (int i = 0; i < kSums; ++i) totals.sum[i] =
          fmaf(tile.sum[i], lengths[i], totals.sum[i]);
    }
    if (first) __syncthreads();
    emit_tile(p, s, m, top, first, smaller(kPieceTokens, tokens - first), totals, all_squares);
  }
}

void launch(Step& step, Product p, const Streams& s) {
  const int tokens = step.decode_rows, tiles = p.deal_blocks(16), pieces = divide_up(s.width, kDepth);
  // Where the blocks come in several rounds, short ones hide each other's waits.
  const int most_threads = !s.gains && tiles > 2 * step.gpu.processors ? kMostThreads / 2 : kMostThreads;
  const int waves = divide_up(pieces, divide_up(pieces, most_threads / step.gpu.wave_lanes));
  const int threads = waves * step.gpu.wave_lanes;
  if (s.gains && tokens > kMostInOneLaunch) {
    const int room = round_up(tokens, kPieceTokens);
    const Scaled scaled{step.allocate<Half>(size_t(room) * s.x.width),
                        step.allocate<Norm>(size_t(room) * kStreams * pieces), room};
    step.launch(scale_streams, dim3(tokens, kStreams), threads, 0, s, scaled);
    return step.launch(matvec_scaled, dim3(1, tiles, kStreams), threads, waves * sizeof(WaveMemory), p, s,
                       scaled, tokens);
  }
  const dim3 grid(divide_up(tokens, kPieceTokens), tiles + (s.gains ? smaller(tokens, kPieceTokens) : 0),
                  s.gains ? kStreams : 1);
  step.launch(tokens == 1 ? matvec_tiles<1> : matvec_tiles<4>, grid, threads, waves * sizeof(WaveMemory), p,
              s, tokens, tiles);
}

}  // namespace

void multiply_streams(Step& step, Product p, const Streams& streams) { launch(step, p, streams); }

bool multiply_in_tiles(Step& step, Product p) {
  if (p.has_quantized() || p.routes || p.swiglu || p.in.per_row > 1 || !p.in.is_aligned() || p.columns % 32 ||
      p.deal_blocks(16) > kMostBlocksInY)
    return false;
  Streams whole{};
  whole.x = strata_view{0, 0, uint32_t(p.columns), uint32_t(p.in.row_stride), p.in.data};
  whole.width = p.columns;
  launch(step, p, whole);
  return true;
}

}  // namespace strata::gpu
