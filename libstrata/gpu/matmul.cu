// The product for prompt rows, on matrix units, straight from the quantized blocks. Half of a block's waves
// run a phase behind the others, so that one half widens while the other multiplies.
#include "gpu/matmul.h"

namespace strata::gpu {
namespace {

constexpr int kMostThreads = 512;

constexpr int kMostPanelTokens = kMostSharedBytes > 128 << 10 ? 128 : 64;

template <int kTokens>
constexpr size_t kFixedBytes = 2 * sizeof(Panel<kTokens>) + kTokens * sizeof(Token);

template <int kTokens>
__global__ void __launch_bounds__(kMostThreads)
    matmul(Product p, Stretches stretches, Rounded x, Schedule schedule, Split split,
           const Signals* signals) {
  auto* const panels = reinterpret_cast<Panel<kTokens>*>(shared_memory());
  Token* const tokens = reinterpret_cast<Token*>(panels + 2);
  await_inputs();
  const BlockTokens<kTokens> visit(p, x, schedule, blockIdx.y);
  if (visit.count == 0 || signals->halted) return;

  const Matrix m = p.matrix_of(blockIdx.x);
  const Stretch stretch = stretches.of(m);
  const int waves = blockDim.x / kWaveLanes, wave = wave_index();
  const int top = ((blockIdx.x - m.first_block) * waves + wave) * 16;
  const bool late = wave >= waves / 2, idle = top - wave % 4 * 16 >= m.rows;
  const uint8_t* const matrix = p.routes ? p.routes[visit[0]].matrices[m.slot] : m.data;
  uint8_t* const raw = shared_memory() + kFixedBytes<kTokens> + wave * 16 * stretch.pitch;

  const WaveRows own([&](int row) { return matrix + size_t(smaller(top + row, m.rows - 1)) * m.row_bytes; });
  const int begin = blockIdx.z * split.columns;
  const int end = smaller(p.columns, begin + split.columns);
  auto fetch_weights = [&](int column) {
    if (!idle && column < end && !(column & (stretch.columns - 1)))
      own.fetch(raw, stretch, column, m.row_bytes);
  };
  auto fetch_tokens = [&](int column) {
    if (!late || column >= end) return;
    const int thread = threadIdx.x - blockDim.x / 2, within = thread % 16 * 8;
    STRATA_UNROLL_BY(4) for (int i = thread / 16; i < visit.count; i += blockDim.x / 32) {
      copy_to_shared(panels[column / kDepth % 2].at(i, within),
                     tokens[i].in + (column + within) * sizeof(Half));
    }
  };

  fetch_weights(begin);
  visit.describe(p, x, tokens, blockIdx.z * split.out_floats);
  __syncthreads();
  fetch_tokens(begin);
  await_copies();
  publish_to_matrix_units();
  __syncthreads();
  if (late) __syncthreads();

  Tile sums[kTokens / 16] = {};
  for (int column = begin; column < end; column += kDepth) {
    fetch_tokens(column + kDepth);
    OwnGroups weights;
    if (!idle) {
      quant::with_format(m.format, [&]<class F>(F) {
        // With a constant pitch, the compiler would keep addresses for every format in registers.
        const Stretch known{stretch_of(F::kWeights, F::kBytes, kDepth).columns, stretch.bytes, stretch.pitch};
        own.widen<F>(raw, known, column, p.columns - column, weights);
      });
    }
    __syncthreads();
    fetch_weights(column + kDepth);
    if (!idle) panels[column / kDepth % 2].multiply(weights, visit.count, sums);
    await_copies();
    publish_to_matrix_units();
    __syncthreads();
  }
  if (!late) __syncthreads();
  emit_sums(p, m, tokens, visit.count, top, sums);
}

}  // namespace

int panel_tokens(const Gpu& gpu) { return gpu.shared_bytes > 128 << 10 ? kMostPanelTokens : 64; }

void multiply_many(Step& step, Product p, const Rounded& x, const Schedule& schedule) {
  // A routed product's visits may be narrower than its panels.
  const int side = panel_tokens(step.gpu), visits = schedule.visit_count, rows = p.rows();
  const Stretches stretches(p, kDepth);
  auto bytes_for = [&](int waves) {
    return (side == 128 ? kFixedBytes<128> : kFixedBytes<64>)+waves * 16 * stretches.widest_pitch;
  };

  // A tall block reads each panel for more rows. Two short ones hide each other's start and end.
  int waves = kMostThreads / step.gpu.wave_lanes;
  if (waves > 8 &&
      (p.routes || p.columns < 8 * kDepth || divide_up(rows, 256) * visits < step.gpu.processors))
    waves = 8;
  if (const int chosen = p.routes ? step.gpu.choices.expert_waves : step.gpu.choices.dense_waves)
    waves = std::min(chosen, kMostThreads / step.gpu.wave_lanes);
  while (bytes_for(waves) > step.gpu.shared_bytes) waves /= 2;
  const int blocks = p.deal_blocks(16 * waves);
  // A processor holds two short blocks. The parts must not follow the tuned waves, which may change no
  // result.
  const int short_blocks = divide_up(rows, 128) * visits;
  const SplitProduct split(step, p, x.first, x.count, 2 * step.gpu.processors / short_blocks);
  step.launch(side == 128 ? matmul<kMostPanelTokens> : matmul<64>, dim3(blocks, visits, split.split.parts),
              waves * step.gpu.wave_lanes,
              spread_over(step.gpu, blocks * visits * split.split.parts, bytes_for(waves)), split.partial,
              stretches, x, schedule, split.split, step.batch.signals);
  split.add_parts(step);
}

}  // namespace strata::gpu
