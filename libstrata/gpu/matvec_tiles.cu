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
constexpr int kMostOctets = 4;  // of tokens, in a block
constexpr float kLeastSquares = 1e-30f;

// What a wave has found for eight tokens. These come first in shared memory, by octet and wave.
struct alignas(16) WaveSums {
  PieceSums sums;
  float squares[kPieceTokens];
};

struct alignas(16) WaveInputs {
  Half inputs[kPieceTokens][kPitch];
  float lengths[kPieceTokens];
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

STRATA_INLINE WaveSums* sums_of(int octet) {
  return reinterpret_cast<WaveSums*>(shared_memory()) + octet * (blockDim.x / kWaveLanes);
}

// Lane t has the squares of token t.
STRATA_INLINE void put_sums(int octet, const Tile& totals, float squares) {
  WaveSums& own = sums_of(octet)[wave_index()];
  store_piece(totals, own.sums);
  if (threadIdx.x % 32 < kPieceTokens) own.squares[threadIdx.x % 32] = squares;
}

// Adds up the waves' sums, four lanes for each result.
STRATA_INLINE void emit_tile(const Product& p, const Streams& s, const Matrix& m, int top, int first,
                             int count) {
  const int waves = blockDim.x / kWaveLanes;
  __syncthreads();
  STRATA_UNROLL_BY(1) for (unsigned i = threadIdx.x; int(i) < 64 * count; i += blockDim.x) {
    const unsigned t = i / 64, row = i / 4 % 16;
    const WaveSums* const own = sums_of(t / kPieceTokens) + i % 4;
    float sum = 0, squares = 0;
    STRATA_UNROLL for (int n = 0; n < kMostThreads / kWaveLanes; n += 4) {
      if (n + int(i % 4) >= waves) continue;
      sum += own[n].sums[t % kPieceTokens][row];
      squares += own[n].squares[t % kPieceTokens];
    }
    sum = warp_sum(sum, 4);
    if (s.gains) sum *= rsqrtf(fmaf(warp_sum(squares, 4), __fdividef(1, float(s.width)), s.epsilon));
    // This product has one token for each row.
    float* const out = p.out.data + size_t(first + t) * p.out.row_stride + blockIdx.z * p.out.part_stride;
    if (i % 4 == 0 && top + int(row) < m.rows)
      p.emit(out + m.first_column + top + row, p.gain_of(first + t), sum);
  }
}

// Block (kPieceTokens tokens, 16 rows, stream). Those from `tiles` on each write and norm a token's stream.
// The loads of kTogether tokens are in flight at once. For one, it keeps to the registers of a block of 1024
// threads, so that the next kernel has room to start meanwhile.
template <int kTogether, class Known>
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
  WaveInputs& own = reinterpret_cast<WaveInputs*>(sums_of(1))[wave_index()];
  const Matrix m = p.matrix_of(blockIdx.y);
  const int top = (blockIdx.y - m.first_block) * 16, waves = blockDim.x / kWaveLanes;
  Tile totals = {};
  float all_squares = 0;  // lane t has token t's
  STRATA_UNROLL_BY(1) for (int left = wave_index() * kDepth; left < s.width; left += waves * kDepth) {
    // Most widths take one turn, so nothing should be computed ahead for later ones.
    const int lane = opaque(threadIdx.x) & 31, column = left + 4 * lane;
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
    load_piece<Known>(m, opaque(top), stream * s.width + left, s.width - left, weights);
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
    const Tile tile = multiply_piece<Known>(m, weights, own.inputs[0], kPitch);
    STRATA_UNROLL for (int i = 0; i < kSums; ++i) totals.sum[i] =
        fmaf(tile.sum[i], lengths[i], totals.sum[i]);
    warp_sync();
  }
  put_sums(0, totals, all_squares);
  emit_tile(p, s, m, top, first, count);
}

// A piece of eight tokens, scaled. These lie by octet, and then as the streams' pieces do.
struct alignas(128) Scaled {
  Half inputs[kPieceTokens][kDepth];
  float lengths[kPieceTokens], squares[kPieceTokens];
};

// Block (token, stream). Many tokens are scaled once, and not by each block of the product.
__global__ void __launch_bounds__(kMostThreads) scale_streams(Streams s, Scaled* scaled) {
  const int token = blockIdx.x, stream = blockIdx.y;
  prefetch(s.gains + stream * s.gain_stride + smaller(4 * threadIdx.x, s.width - 1));
  await_inputs();
  auto put = [&](int column, Packed<4> values) { values.store(s.normed[token] + column); };
  s.write_and_norm(token, stream, put, [&](int column, const Packed<4>& values, const Packed<4>& gains) {
    Scaled& piece = scaled[(token / kPieceTokens * s.x.width + stream * s.width + column) / kDepth];
    const Norm norm = scale_piece(values, gains, piece.inputs[token % kPieceTokens] + column % kDepth);
    if (column % kDepth) return;
    piece.lengths[token % kPieceTokens] = norm.length;
    piece.squares[token % kPieceTokens] = norm.squares;
  });
}

// AMD's compiler declines to unroll these loops, and then keeps their arrays in memory.
template <int kCount>
STRATA_INLINE void each_of(auto visit) {
  if constexpr (kCount > 1) each_of<kCount - 1>(visit);
  visit(kCount - 1);
}

// As matvec_tiles(), with the same bits. Block (kOctets octets, 16 rows, stream).
template <int kOctets, class Known>
__global__ void __launch_bounds__(kOctets == 1 ? 1024 : kMostThreads)
    matvec_scaled(Product p, Streams s, const Scaled* scaled, int tokens) {
  let_next_start();
  const Matrix m = p.matrix_of(blockIdx.y);
  const int top = (blockIdx.y - m.first_block) * 16, stride = blockDim.x / kWaveLanes * kDepth;
  const int first = blockIdx.x * kOctets * kPieceTokens,
            count = smaller(kOctets * kPieceTokens, tokens - first);
  Tile totals[kOctets] = {};
  float squares[kOctets] = {};
  STRATA_UNROLL_BY(1) for (int left = wave_index() * kDepth; left < s.width; left += stride) {
    const int column = blockIdx.z * s.width + left;
    OwnGroups weights;
    load_piece<Known>(m, opaque(top), column, s.width - left, weights);
    if (left < stride) {
      warm(p.ahead);
      await_inputs(true);
    }
    each_of<kOctets>([&](int n) {
      const unsigned octet = smaller(first + n * kPieceTokens, tokens - 1) / kPieceTokens;
      const Scaled& piece = scaled[(octet * s.x.width + column) / kDepth];
      const Tile tile = multiply_piece<Known>(m, weights, piece.inputs[0], kDepth);
      squares[n] += piece.squares[threadIdx.x % kPieceTokens];
      STRATA_UNROLL for (int i = 0; i < kSums; ++i) totals[n].sum[i] =
          fmaf(tile.sum[i], piece.lengths[Tile::column(i) % kPieceTokens], totals[n].sum[i]);
    });
  }
  each_of<kOctets>([&](int n) { put_sums(n, totals[n], squares[n]); });
  emit_tile(p, s, m, top, first, count);
}

template <class Known>
void launch_as(Step& step, Product p, const Streams& s) {
  const int tokens = step.decode_rows, tiles = p.deal_blocks(16), pieces = divide_up(s.width, kDepth);
  const int octets = divide_up(tokens, kPieceTokens);
  // Where the blocks come in several rounds, short ones hide each other's waits.
  const int most_threads = !s.gains && tiles > 2 * step.gpu.processors ? kMostThreads / 2 : kMostThreads;
  const int waves = divide_up(pieces, divide_up(pieces, most_threads / step.gpu.wave_lanes));
  const int threads = waves * step.gpu.wave_lanes;
  if (s.gains && tokens > kMostInOneLaunch) {
    const int each = octets == 1 ? 1 : kMostOctets;
    Scaled* const scaled = step.allocate<Scaled>(size_t(octets) * kStreams * pieces);
    step.launch(scale_streams, dim3(tokens, kStreams), threads, 0, s, scaled);
    return step.launch(each == 1 ? matvec_scaled<1, Known> : matvec_scaled<kMostOctets, Known>,
                       dim3(divide_up(octets, each), tiles, kStreams), threads,
                       each * waves * sizeof(WaveSums), p, s, scaled, tokens);
  }
  const dim3 grid(octets, tiles + (s.gains ? smaller(tokens, kPieceTokens) : 0), s.gains ? kStreams : 1);
  step.launch(tokens == 1 ? matvec_tiles<1, Known> : matvec_tiles<4, Known>, grid, threads,
              waves * (sizeof(WaveSums) + sizeof(WaveInputs)), p, s, tokens, tiles);
}

void launch(Step& step, const Product& p, const Streams& s) {
  const bool are_usual =
      std::ranges::all_of(p.own(), [](const Matrix& m) { return m.format == UsualFloats::kId; });
  are_usual ? launch_as<UsualFloats>(step, p, s) : launch_as<void>(step, p, s);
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
