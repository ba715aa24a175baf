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

// Block (kPieceTokens tokens, 16 rows, stream). Those from `tiles` on each write and norm a token's stream.
// The loads of kTogether tokens are in flight at once. For one, it keeps to the registers of a block of 1024
// threads, so that the next kernel has room to start meanwhile.
template <int kTogether>
__global__ void __launch_bounds__(kTogether == 1 ? 1024 : kMostThreads)
    matvec_tiles(Product p, Streams s, int tokens, int tiles) {
  const int stream = blockIdx.z, first = blockIdx.x * kPieceTokens,
            count = smaller(kPieceTokens, tokens - first);
  if (int(blockIdx.y) >= tiles) {
    const int row = first + blockIdx.y - tiles;
    await_inputs(true);
    if (row >= tokens) return;
    return s.write_and_norm(row, stream,
                            [&](int column, Packed<4> values) { values.store(s.normed[row] + column); });
  }
  WaveMemory* const memory = reinterpret_cast<WaveMemory*>(shared_memory());
  WaveMemory& own = memory[wave_index()];
  const Matrix m = p.matrix_of(blockIdx.y);
  const int top = (blockIdx.y - m.first_block) * 16, waves = blockDim.x / kWaveLanes, lane = threadIdx.x % 32;
  Tile totals = {};
  float all_squares = 0;  // lane t has token t's
  STRATA_UNROLL_BY(1) for (int left = wave_index() * kDepth; left < s.width; left += waves * kDepth) {
    const int column = left + 4 * lane;
    OwnGroups weights;
    load_piece(m, opaque(top), stream * s.width + left, s.width - left, weights);
    const auto gains =
        s.gains ? Packed<4>::of(s.gains + stream * s.gain_stride + column) : Packed<4>{1, 1, 1, 1};
    if (left < waves * kDepth) {
      warm(p.ahead);
      await_inputs(true);
    }
    const float shares = s.share_of(first + smaller(lane, count - 1), stream);
    STRATA_UNROLL_BY(1) for (int base = 0; base < count; base += kTogether) {
      Streams::Terms terms[kTogether] = {};
      STRATA_UNROLL for (int n = 0; n < kTogether; ++n) {
        if (column < s.width) terms[n] = s.terms(first + smaller(base + n, count - 1), stream, column);
      }
      STRATA_UNROLL for (int n = 0; n < kTogether; ++n) {
        const int t = base + n;
        Packed<4> x = terms[n].sum(shuffle(shares, t));
        const float own_squares =
            fmaf(x.at[0], x.at[0], x.at[1] * x.at[1]) + fmaf(x.at[2], x.at[2], x.at[3] * x.at[3]);
        const float squares = warp_sum(own_squares) + kLeastSquares, factor = rsqrtf(squares);
        STRATA_UNROLL for (int i = 0; i < 4; ++i) x.at[i] *= factor * gains.at[i];
        x.store(own.inputs[t] + 4 * lane);
        if (lane != t) continue;
        own.lengths[t] = squares * factor;
        all_squares += squares;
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
  store_piece(totals, own.sums);
  if (lane < kPieceTokens) own.squares[lane] = all_squares;
  __syncthreads();
  // Four lanes add up each result.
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
      p.emit(first + t, stream * p.out.part_stride + m.first_column + top + row, sum);
  }
}

void launch(Step& step, Product p, const Streams& s) {
  const int tokens = step.decode_rows, tiles = p.deal_blocks(16), pieces = divide_up(s.width, kDepth);
  // Where the blocks come in several rounds, short ones hide each other's waits.
  const int most_threads = !s.gains && tiles > 2 * step.gpu.processors ? kMostThreads / 2 : kMostThreads;
  const int waves = divide_up(pieces, divide_up(pieces, most_threads / step.gpu.wave_lanes));
  const dim3 grid(divide_up(tokens, kPieceTokens), tiles + (s.gains ? smaller(tokens, kPieceTokens) : 0),
                  s.gains ? kStreams : 1);
  step.launch(tokens == 1 ? matvec_tiles<1> : matvec_tiles<4>, grid, waves * step.gpu.wave_lanes,
              waves * sizeof(WaveMemory), p, s, tokens, tiles);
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
