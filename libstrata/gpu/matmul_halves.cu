// The product for prompt rows of a matrix that is widened to halves beforehand. That pays where the matrix is
// small or the tokens are many. The kernel then only copies and multiplies.
#include "gpu/matmul.h"
#include "gpu/streams.h"
#include "gpu/vendor/tile_block.h"

namespace strata::gpu {
namespace {

constexpr int kShortWaves = 8, kTallWaves = 16;
constexpr int kNeighbours =
    8;  // blocks of tokens that run side by side, so that both operands stay in the cache

// Thread (row, group) of one matrix. For a mix, each 16 rows are followed by those of the other streams.
__global__ void widen_matrices(Product p, int groups, bool mixes, Quad* out) {
  const Matrix m = p.matrix_of(blockIdx.x);
  const unsigned i = (blockIdx.x - m.first_block) * blockDim.x + threadIdx.x;
  const int row = i / groups, group = i % groups;
  const int source =
      mixes ? row / 16 % kStreams * (m.rows / kStreams) + row / (16 * kStreams) * 16 + row % 16 : row;
  uint32_t words[16] = {};
  quant::with_format(m.format, [&]<class F>(F) {
    if (row < m.rows && 32 * group < p.columns)
      widen_group<F>(m.data + size_t(source) * m.row_bytes, group, p.columns - 32 * group, words);
  });
  await_inputs();
  if (row >= m.rows) return;
  Quad* const to = out + (size_t(m.first_column) * groups + i) * 4;
  STRATA_UNROLL for (int n = 0; n < 4; ++n)
      to[n] = {words[4 * n], words[4 * n + 1], words[4 * n + 2], words[4 * n + 3]};
}

struct Operands {
  Rounded tokens, streams;  // with `streams`, the result is their mean, each times the sigmoid of its gates
  const uint8_t* weights;   // rows as long as the tokens'
  int rows, stages;
};

using Sums = Tile[kTokenTiles][kRowTiles];

// visit(token, tile, i) for each of a lane's runs of sums.
STRATA_INLINE void each_run(int first_token, int count, auto visit) {
  STRATA_UNROLL for (int n = 0; n < kTokenTiles * kSums; n += kSumRun) {
    const int token = first_token + n / kSums * 16 + Tile::row(n % kSums);
    if (token < count) visit(token, n / kSums, n % kSums);
  }
}

STRATA_INLINE void emit_mix(const Product& p, const Operands& o, int first_token, int top, const Sums& sums) {
  const int width = o.rows / kStreams;
  each_run(first_token, o.tokens.count, [&](int token, int tile, int i) {
    STRATA_UNROLL for (int t = 0; t < kRowTiles; t += kStreams) {
      const int column = (top + 16 * t) / kStreams + Tile::column(i);
      Packed<kSumRun> mixed = {};
      STRATA_UNROLL for (int s = 0; s < kStreams; ++s) {
        const auto values =
            Packed<kSumRun>::of(reinterpret_cast<const Half*>(o.streams[token]) + s * width + column);
        STRATA_UNROLL for (int j = 0; j < kSumRun; ++j) mixed.at[j] = fmaf(
            values.at[j] * (1.0f / kStreams), sigmoid(p.scale * sums[tile][t + s].sum[i + j]), mixed.at[j]);
      }
      mixed.store(p.out.data + size_t(o.tokens.first + token) * p.out.row_stride + column);
    }
  });
}

// Block (tokens, rows, part of the columns and further tokens).
template <int kWaves>
__global__ void __launch_bounds__(kWaves* kWaveLanes, kWaves == kShortWaves && kWaveLanes == 32 ? 2 : 1)
    matmul_halves(Product p, Operands o, Split split, const Signals* signals) {
  constexpr int kTokens = 16 * kWaves, kThreads = kWaves * kWaveLanes;
  using Stage = BlockStage<kTokens>;
  Stage* const stages = reinterpret_cast<Stage*>(shared_memory());
  const int part = blockIdx.z % split.parts, top = blockIdx.y * kBlockRows;
  const int first_token = (blockIdx.z / split.parts * gridDim.x + blockIdx.x) * kTokens;
  await_inputs();
  if (first_token >= o.tokens.count || signals->halted) return;

  const int begin = part * split.columns;
  const int steps = divide_up(smaller(p.columns - begin, split.columns), kStageColumns);
  const int own_row = threadIdx.x / 8, own_column = threadIdx.x % 8 * 8, pitch = o.tokens.row_bytes;
  const uint8_t* const tokens = o.tokens[first_token + own_row] + (begin + own_column) * sizeof(Half);
  const uint8_t* const weights =
      o.weights + size_t(top + own_row) * pitch + (begin + own_column) * sizeof(Half);
  auto fetch = [&](int step, Stage& stage) {
    const int at = step * kStageColumns * sizeof(Half);
    STRATA_UNROLL for (int row = 0; row < kTokens && step < steps; row += kThreads / 8) {
      copy_to_shared(stage.token(own_row + row, own_column), tokens + row * pitch + at);
      if (row < kBlockRows)
        copy_to_shared(stage.weight(own_row + row, own_column), weights + row * pitch + at);
    }
    end_copies();
  };

  // Copies run two stages ahead, if there is room. With a fourth stage, a product may outlast its step.
  const bool overlaps = o.stages > 1;
  if (overlaps) {
    fetch(0, stages[0]);
    fetch(1, stages[1]);
  }
  Sums sums = {};
  STRATA_UNROLL_BY(1) for (int step = 0, current = 0, next = 2; step < steps; ++step) {
    if (!overlaps) {
      __syncthreads();
      fetch(step, stages[0]);
    }
    await_copies(overlaps);
    publish_to_matrix_units();
    __syncthreads();
    if (overlaps) fetch(step + 2, stages[next]);
    stages[current].template multiply<kWaves == kTallWaves>(sums);
    current = current + 1 == o.stages ? 0 : current + 1;
    next = next + 1 == o.stages ? 0 : next + 1;
  }
  Stage::finish(sums);

  const int wave_token = first_token + Stage::first_token(), wave_top = top + Stage::first_row();
  if (o.streams.data) return emit_mix(p, o, wave_token, wave_top, sums);
  each_run(wave_token, o.tokens.count, [&](int token, int tile, int i) {
    float* const out = p.out[o.tokens.first + token] + part * split.out_floats;
    const float gain = p.gain_of(o.tokens.first + token);
    STRATA_UNROLL for (int t = 0; t < kRowTiles; ++t) {
      const int row = wave_top + 16 * t + Tile::column(i);
      float run[kSumRun];
      STRATA_UNROLL for (int j = 0; j < kSumRun; ++j) run[j] = sums[tile][t].sum[i + j];
      p.emit_run(out + row, o.rows - row, gain, run);
    }
  });
}

}  // namespace

Rounded allocate_halves(Step& step, int first, int count, int columns) {
  const int row_bytes = round_up(columns, kStageColumns) * sizeof(Half);
  // A block reads all of its rows, and drops the results of those that do not exist.
  return {step.allocate<uint8_t>(size_t(round_up(count, 16 * kTallWaves)) * row_bytes), first, count, 1,
          row_bytes};
}

void multiply_halves(Step& step, Product p, const Rounded& x, const Rounded* streams) {
  const Gpu& gpu = step.gpu;
  const int rows = p.rows(), groups = x.row_bytes / sizeof(Half) / 32, blocks = divide_up(rows, kBlockRows);
  uint8_t* const weights = step.allocate<uint8_t>(size_t(blocks) * kBlockRows * x.row_bytes);
  const int widening = p.deal_blocks_by([&](const Matrix& m) { return divide_up(m.rows * groups, 256); });
  step.launch(widen_matrices, widening, 256, 0, p, groups, streams != nullptr,
              reinterpret_cast<Quad*>(weights));

  // A tall block reads less for each product. Two short ones hide each other's start and end.
  const bool tall = gpu.warp_groups && p.columns >= 8 * kDepth &&
                    blocks * divide_up(x.count, 16 * kTallWaves) >= 4 * gpu.processors;
  const int waves = tall ? kTallWaves : kShortWaves, visits = divide_up(x.count, 16 * waves);
  const size_t stage_bytes =
      tall ? sizeof(BlockStage<16 * kTallWaves>) : sizeof(BlockStage<16 * kShortWaves>);
  const int stages = tall ? 4 : 3 * stage_bytes <= gpu.shared_bytes ? 3 : 1;
  const SplitProduct split(step, p, x.first, x.count, streams ? 1 : 2 * gpu.processors / (blocks * visits));
  const int rounds = divide_up(visits, kNeighbours);
  step.launch(tall ? matmul_halves<kMostBlockWaves> : matmul_halves<kShortWaves>,
              dim3(divide_up(visits, rounds), blocks, rounds * split.split.parts), waves * gpu.wave_lanes,
              spread_over(gpu, visits * blocks * split.split.parts, stages * stage_bytes), split.partial,
              Operands{x, streams ? *streams : Rounded{}, weights, rows, stages}, split.split,
              step.batch.signals);
  split.add_parts(step);
}

}  // namespace strata::gpu
