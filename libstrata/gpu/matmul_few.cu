// The product for few prompt rows: a short turn, or the handful of rows that each expert gets of one.
//
// Its time goes into widening weights, and not into multiplying them. So blocks are small, that many may hide
// each other's waits.
#include "gpu/matmul.h"

namespace strata::gpu {
namespace {

constexpr int kWaves = 4;
constexpr int kBlocksWanted = 4;    // for each processor
constexpr int kRound = 2 * kDepth;  // the columns between two barriers, unless they are large floats
// On AMD, unrolling a round's steps would double the kernel, and send its arguments to scratch memory.
constexpr bool kUnrollsSteps = kLoadsInFlight > 8;

STRATA_EVERYWHERE constexpr int round_columns(bool quantized) { return quantized ? kRound : kDepth; }

// One round's panels are read while the next round's arrive, and the same goes for a wave's rows.
template <int kTokens>
constexpr size_t kFixedBytes = 2 * kRound / kDepth * sizeof(Panel<kTokens>) + kTokens * sizeof(Token);

template <int kTokens>
__global__ void __launch_bounds__(kWaves* kWaveLanes, kLoadsInFlight > 8 ? 5 - kTokens / 32 : 1)
    matmul_few(Product p, Rounded x, Schedule schedule, Split split, const Signals* signals) {
  auto* const panels = reinterpret_cast<Panel<kTokens>*>(shared_memory());
  Token* const tokens = reinterpret_cast<Token*>(panels + 2 * kRound / kDepth);
  await_inputs();
  const BlockTokens<kTokens> visit(p, x, schedule, blockIdx.y);
  if (visit.count == 0 || signals->halted) return;

  const Matrix m = p.matrix_of(blockIdx.x);
  const int top = ((blockIdx.x - m.first_block) * kWaves + wave_index()) * 16;
  const uint8_t* const matrix = p.routes ? p.routes[visit[0]].matrices[m.slot] : m.data;
  const WaveRows own([&](int row) { return matrix + size_t(smaller(top + row, m.rows - 1)) * m.row_bytes; });
  visit.describe(p, x, tokens, blockIdx.z * split.out_floats);

  // Sixteen threads copy a token's kDepth columns.
  constexpr int kTogether = kWaves * kWaveLanes / 16;
  const int first_token = threadIdx.x / 16, within = threadIdx.x % 16 * 8;
  const Half* inputs[kTokens / kTogether];
  STRATA_UNROLL for (int n = 0; n < kTokens / kTogether; ++n) {
    inputs[n] =
        reinterpret_cast<const Half*>(visit.input(x, smaller(first_token + n * kTogether, visit.count - 1))) +
        within;
  }

  const int begin = blockIdx.z * split.columns, end = smaller(p.columns, begin + split.columns);
  Tile sums[kTokens / 16] = {};
  quant::with_format(m.format, [&]<class F>(F) {
    constexpr Stretch kStretch = stretch_of(F::kWeights, F::kBytes, round_columns(quant::IsQuantized<F>));
    constexpr int kSteps = kStretch.columns / kDepth;
    uint8_t* const raw = shared_memory() + kFixedBytes<kTokens> + wave_index() * 2 * 16 * kStretch.pitch;
    auto fetch = [&](int column, int side) {
      own.fetch<kStretch.bytes>(raw + side * 16 * kStretch.pitch, kStretch, column, m.row_bytes);
      STRATA_UNROLL for (int n = 0; n < kSteps * kTokens / kTogether; ++n) {
        const int step = n % kSteps, token = first_token + n / kSteps * kTogether;
        if (token < visit.count && column + step * kDepth < end)
          copy_to_shared(panels[side * kSteps + step].at(token, within),
                         inputs[n / kSteps] + column + step * kDepth);
      }
    };
    fetch(begin, 0);
    STRATA_UNROLL_BY(1)
    for (int column = begin, side = 0; column < end; column += kStretch.columns, side ^= 1) {
      await_copies();
      __syncthreads();  // this round's copies have landed, and everyone has left the other side
      if (column + kStretch.columns < end) fetch(column + kStretch.columns, side ^ 1);
      STRATA_UNROLL_BY(kUnrollsSteps ? kSteps : 1)
      for (int step = 0; step < kSteps; ++step) {
        const int at = (column & -kStretch.columns) + step * kDepth;  // the mask only informs the compiler
        if (at >= end || top >= m.rows) break;
        OwnGroups weights;
        own.widen<F>(raw + side * 16 * kStretch.pitch, kStretch, at, end - at, weights);
        panels[side * kSteps + step].multiply_alone(weights, visit.count, sums);
      }
    }
  });
  emit_sums(p, m, tokens, visit.count, top, sums);
}

size_t shared_bytes_for(const Product& p, int side) {
  int pitch = 0;
  for (const Matrix& m : p.own()) {
    const quant::Geometry block = quant::geometry(m.format);
    pitch = std::max(pitch, stretch_of(block.weights, block.bytes, round_columns(block.weights > 1)).pitch);
  }
  return (side <= 16 ? kFixedBytes<16> : kFixedBytes<kFewTokens>)+kWaves * 2 * 16 * pitch;
}

}  // namespace

bool fits_few(const Gpu& gpu, const Product& p) {
  return shared_bytes_for(p, kFewTokens) <= gpu.shared_bytes;
}

void multiply_few(Step& step, Product p, const Rounded& x, const Schedule& schedule) {
  const int blocks = p.deal_blocks(16 * kWaves);
  const int wanted = kBlocksWanted * step.gpu.processors / (blocks * schedule.visit_count);
  const SplitProduct split(step, p, x.first, x.count, wanted);
  step.launch(schedule.side <= 16 ? matmul_few<16> : matmul_few<kFewTokens>,
              dim3(blocks, schedule.visit_count, split.split.parts), kWaves * step.gpu.wave_lanes,
              shared_bytes_for(p, schedule.side), split.partial, x, schedule, split.split,
              step.batch.signals);
  split.add_parts(step);
}

}  // namespace strata::gpu
