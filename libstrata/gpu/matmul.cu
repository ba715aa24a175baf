// The product for prompt rows, on matrix units, straight from the quantized blocks. Half of a block's waves
// run a phase behind the others, so that one half widens while the other multiplies.
#include "gpu/matmul.h"

namespace strata::gpu {
namespace {

constexpr int kMostThreads = 512;

constexpr int kMostPanelTokens = kMostSharedBytes > 128 << 10 ? 128 : 64;

int panel_tokens(const Gpu& gpu) { return gpu.shared_bytes > 128 << 10 ? kMostPanelTokens : 64; }

// The tokens of a panel. Where each expert has few, or wide panels would leave processors idle, they are
// narrow.
int side_for(const Gpu& gpu, const Product& p, int count) {
  const int wide = panel_tokens(gpu);
  if (p.streams.width || !fits_few(gpu, p)) return wide;
  if (p.routes) return count <= 8 * p.experts ? 16 : count <= kFewTokens * p.experts ? kFewTokens : wide;
  int rows = 0;
  for (const Matrix& m : std::span(p.matrices, p.matrix_count)) rows += m.rows;
  // Measured on an H100: wide panels win once their blocks fill two thirds of the processors.
  const int wide_blocks = divide_up(rows, 128) * divide_up(count, wide) * most_parts(gpu, p);
  if (count > kFewTokens && 3 * wide_blocks >= 2 * gpu.processors) return wide;
  return count <= 16 ? 16 : kFewTokens;
}

struct Stretches {
  Stretch of[4];  // by Matrix::slot
};

// Each distinct input of the prompt rows becomes a row of halves, padded with zeros to `width`.
__global__ void narrow_inputs(Product p, int first, int repeats, int width, int pieces, Quad* out) {
  await_inputs();
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= pieces) return;
  const float* token = p.in[first + i / (width / 8) * repeats];
  const int place = i % (width / 8) * 4;
  auto read = [&](int offset) {
    return Floats::of([&](int n) {
      const int column =
          place / (kDepth / 2) * kDepth + 2 * source_word(place % (kDepth / 2) + n / 2) + n % 2;
      return column < p.columns ? token[offset + column] : 0.0f;
    });
  };
  const Floats x = read(0), up = p.swiglu ? read(p.columns) : x;
  out[i] = to_halves(p.swiglu ? Floats::of([&](int n) { return silu(x.lane[n]) * up.lane[n]; }) : x);
}

template <int kTokens>
constexpr size_t kFixedBytes = 2 * sizeof(Panel<kTokens>) + kTokens * sizeof(Token);

template <int kTokens>
__global__ void __launch_bounds__(kMostThreads)
    matmul(Product p, Stretches stretches, Halves x, Schedule schedule, Split split, const Signals* signals) {
  auto* const panels = reinterpret_cast<Panel<kTokens>*>(shared_memory());
  Token* const tokens = reinterpret_cast<Token*>(panels + 2);
  await_inputs();
  const BlockTokens<kTokens> visit(p, x, schedule);
  if (visit.count == 0 || signals->halted) return;

  const Matrix m = p.matrix_of(blockIdx.x);
  Stretch stretch = stretches.of[0];
  STRATA_UNROLL for (int i = 1; i < 4; ++i) {
    const auto [columns, bytes, pitch] =
        stretches.of[i];  // a choice of whole structs would go through memory
    stretch = {m.slot == i ? columns : stretch.columns, m.slot == i ? bytes : stretch.bytes,
               m.slot == i ? pitch : stretch.pitch};
  }
  const int waves = blockDim.x / kWaveLanes, wave = wave_index();
  const int top = ((blockIdx.x - m.first_block) * waves + wave) * 16;
  const bool late = wave >= waves / 2, idle = top - wave % 4 * 16 >= m.rows;
  const uint8_t* const matrix = p.routes ? p.routes[visit[0]].matrices[m.slot] : m.data;
  uint8_t* const raw = shared_memory() + kFixedBytes<kTokens> + wave * 16 * stretch.pitch;

  const int stream_bits = __popc(p.stream_count(m) - 1);
  auto start_of = [&](int row) {  // rows past the end repeat the last
    row = smaller(top + row, m.rows - 1);
    return matrix +
           size_t((row & ((1 << stream_bits) - 1)) * p.out.part_stride + (row >> stream_bits)) * m.row_bytes;
  };
  const WaveRows own(start_of);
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
      copy_to_shared(panels[column / kDepth % 2].at(i, within), tokens[i].in + column + within);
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

  if (p.streams.width) {  // a column's rows meet in the panels' place
    const int rows = 16 * waves, columns = rows >> stream_bits, first = top - 16 * wave;
    auto sum = [&](int i, int row) -> float& {
      return reinterpret_cast<float*>(panels)[i * rows + (row ^ i / 2 % 4 * 8)];
    };
    STRATA_UNROLL for (int n = 0; n < kTokens / 16 * kSums; ++n) {
      sum(n / kSums * 16 + Tile::column(n % kSums), 16 * wave + Tile::row(n % kSums)) =
          sums[n / kSums].sum[n % kSums];
    }
    __syncthreads();
    const int row = threadIdx.x % columns << stream_bits, count = first + row < m.rows ? visit.count : 0;
    const int column = (first + row) >> stream_bits, step = blockDim.x / columns;
    for (int token = threadIdx.x / columns; token < count; token += 8 * step) {
      Floats mixed = {};
      STRATA_UNROLL_BY(4) for (int s = 0; s < 1 << stream_bits; ++s) {
        mixed = Floats::of([&](int n) {
          const int i = smaller(token + n * step, count - 1);
          return fmaf(p.streams[visit[i]][s * p.out.part_stride + column], sigmoid(p.scale * sum(i, row + s)),
                      mixed.lane[n]);
        });
      }
      STRATA_UNROLL for (int n = 0; n < 8; ++n) {
        if (token + n * step < count)
          tokens[token + n * step].out[column] = mixed.lane[n] / float(1 << stream_bits);
      }
    }
    return;
  }
  emit_sums(p, m, tokens, visit.count, top, sums);
}

// The order within an expert varies from run to run, and changes no result.
__global__ void group_by_expert(Product p, int first, int count, int side, int* order, Visit* visits,
                                int visit_count) {
  __shared__ int next[kMostExperts];
  await_inputs();
  for (int e = threadIdx.x; e < p.experts; e += blockDim.x) next[e] = 0;
  for (int i = threadIdx.x; i < visit_count; i += blockDim.x) visits[i] = {};
  __syncthreads();
  auto each_token = [&](auto visit) {
    for (int t = first + threadIdx.x; t < first + count; t += 8 * blockDim.x) {
      const Ints experts = Ints::of([&](int n) {
        return t + n * int(blockDim.x) < first + count ? p.routes[t + n * blockDim.x].expert : -1;
      });
      STRATA_UNROLL for (int n = 0; n < 8; ++n) {
        if (experts.lane[n] >= 0) visit(t + n * blockDim.x, atomicAdd(&next[experts.lane[n]], 1));
      }
    }
  };
  each_token([](int, int) {});
  __syncthreads();
  const int each = divide_up(p.experts, blockDim.x), begin = threadIdx.x * each,
            end = smaller(p.experts, begin + each);
  int placed = 0, visited = 0;
  for (int e = begin; e < end; ++e) {
    placed += next[e];
    visited += divide_up(next[e], side);
  }
  placed = sum_before(placed);
  visited = sum_before(visited);
  for (int e = begin; e < end; ++e) {
    const int tokens = next[e];
    for (int i = 0; i < tokens; i += side) visits[visited++] = {placed + i, smaller(side, tokens - i)};
    next[e] = placed;
    placed += tokens;
  }
  __syncthreads();
  each_token([&](int token, int place) { order[place] = token; });
}

}  // namespace

Schedule schedule_experts(Step& step, const Product& p) {
  const int count = (step.rows - step.decode_rows) * p.in.per_row, side = side_for(step.gpu, p, count);
  const int visit_count = count / side + std::min(count, p.experts);
  int* order = step.allocate<int>(count);
  Visit* visits = step.allocate<Visit>(visit_count);
  step.launch(group_by_expert, 1, 1024, 0, p, step.decode_rows * p.in.per_row, count, side, order, visits,
              visit_count);
  return {order, visits, visit_count, side};
}

void multiply_prompt(Step& step, Product p, Schedule schedule) {
  const int first = step.decode_rows * p.in.per_row, count = step.rows * p.in.per_row - first;
  if (count == 0) return;
  if (step.gpu.choices.plain_prompt) return multiply_plainly(step, p, first, count);
  const int repeats = p.in.part_stride ? 1 : p.in.per_row, width = round_up(p.columns, kDepth);
  const int pieces = count / repeats * (width / 8);
  Quad* halves = step.allocate<Quad>(pieces);
  step.launch(narrow_inputs, divide_up(pieces, 256), 256, 0, p, first, repeats, width, pieces, halves);

  const Halves x{reinterpret_cast<const Half*>(halves), first, count, repeats, width};
  if (!p.routes) {
    schedule.side = side_for(step.gpu, p, count);
    schedule.visit_count = divide_up(count, schedule.side);
  }
  if (schedule.side <= kFewTokens && fits_few(step.gpu, p)) return multiply_few(step, p, x, schedule);

  const std::span matrices(p.matrices, p.matrix_count);
  // A routed product's visits may be narrower than its panels.
  const int side = panel_tokens(step.gpu), visits = schedule.visit_count;
  Stretches stretches{};
  int pitch = 0, rows = 0;
  for (const Matrix& m : matrices) {
    pitch = std::max(pitch, (stretches.of[m.slot] = stretch_of(m, kDepth)).pitch);
    rows += m.rows;
  }
  auto bytes_for = [&](int waves) {
    return (side == 128 ? kFixedBytes<128> : kFixedBytes<64>)+waves * 16 * pitch;
  };

  // A tall block reads each panel for more rows. Two short ones hide each other's start and end.
  int waves = kMostThreads / step.gpu.wave_lanes, blocks = 0;
  if (waves > 8 && (p.routes || p.streams.width || p.columns < 8 * kDepth ||
                    divide_up(rows, 256) * visits < step.gpu.processors))
    waves = 8;
  if (const int chosen = p.routes ? step.gpu.choices.expert_waves : step.gpu.choices.dense_waves)
    waves = std::min(chosen, kMostThreads / step.gpu.wave_lanes);
  while (bytes_for(waves) > step.gpu.shared_bytes) waves /= 2;
  for (Matrix& m : matrices) m.first_block = std::exchange(blocks, blocks + divide_up(m.rows, 16 * waves));
  // A processor holds two short blocks. The parts must not follow the tuned waves, which may change no
  // result.
  const int short_blocks = divide_up(rows, 128) * visits;
  const SplitProduct split(step, p, first, count, 2 * step.gpu.processors / short_blocks);
  step.launch(side == 128 ? matmul<kMostPanelTokens> : matmul<64>, dim3(blocks, visits, split.parts),
              waves * step.gpu.wave_lanes, bytes_for(waves), split.partial, stretches, x, schedule,
              split.split, step.batch.signals);
  split.add_parts(step);
}

}  // namespace strata::gpu
