// The product for prompt rows, on matrix units, straight from the quantized blocks.
//
// A block copies 256 columns of its rows into shared memory as the file holds them. For each 64 of those,
// each thread widens one group to halves, and the waves then multiply those by the tokens, which are halves
// too.
#include "gpu/product.h"
#include "gpu/vendor/tile.h"

namespace strata::gpu {
namespace {

constexpr int kDepth = 64, kPitch = kDepth + 8;  // the padding spreads a tile's rows over the banks

// A block is this many rows by as many tokens.
int block_side(const Card& card) { return card.shared_bytes > 96 << 10 ? 128 : 64; }

// How a matrix's columns come into shared memory.
struct Stage {
  STRATA_EVERYWHERE Stage(const Matrix& m, int all_columns)
      : columns(quant::is_quantized(m.format) ? 256 : kDepth),
        bytes(int(int64_t(m.row_bytes) * columns / all_columns)),
        pitch((divide_up(bytes + 20, 16) | 1) * 16) {}
  int columns, bytes, pitch;
};

// Each distinct input of the prompt rows becomes a row of halves, padded with zeros to `width`.
__global__ void narrow_inputs(Product p, int first, int repeats, int width, int pieces, Quad* out) {
  await_inputs();
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < pieces) out[i] = to_halves(p.input(p.in[first + i / (width / 8) * repeats], i % (width / 8) * 8));
}

template <class F>
STRATA_INLINE void widen_group(const uint8_t* row, int group, int columns_left, Quad* to) {
  if constexpr (quant::IsQuantized<F>) {
    const Group w = unpack<F>(row, group);
    STRATA_UNROLL for (int i = 0; i < 4; ++i) {
      to[i] = widen_codes(w.codes.word[2 * i], w.codes.word[2 * i + 1], w.scale[i / 2], w.minimum[i / 2]);
    }
  } else {
    STRATA_UNROLL for (int i = 0; i < 4; ++i) {
      const Floats w = F::eight(row + (32 * group + 8 * i) * F::kBytes);
      to[i] = to_halves(columns_left >= 32 ? w : Floats::of([&](int j) {
        return 8 * i + j < columns_left ? w.lane[j] : 0.0f;
      }));
    }
  }
}

struct Halves {
  const Half* data;
  int first, count;  // of the product's tokens
  int repeats;       // tokens for each row here
  int width;
};

template <int kSide>
__global__ void __launch_bounds__(2 * kSide, 2)
    matmul(Product p, Halves x, Schedule schedule, const uint32_t* halted) {
  constexpr int kThreads = 2 * kSide, kTokenTiles = kSide / 32;
  await_inputs();
  Visit visit{0, int(blockIdx.y) * kSide, smaller(kSide, x.count - int(blockIdx.y) * kSide)};
  if (p.slots) visit = schedule.visits[blockIdx.y];
  if (visit.count == 0 || *halted) return;
  auto token_at = [&](int i) {
    return p.slots ? schedule.order[visit.first + i] : x.first + visit.first + i;
  };

  const Matrix m = p.matrix_of(blockIdx.x);
  const Stage stage(m, p.columns);
  const int top = (blockIdx.x - m.first_block) * kSide;
  Half* const weights = reinterpret_cast<Half*>(shared_memory());
  Half* const tokens = weights + kSide * kPitch;  // two buffers

  // Two threads serve each row of weights, and each token. Rows past the end repeat the last.
  const int own = threadIdx.x / 2, side = threadIdx.x % 2;
  uint8_t* const raw = reinterpret_cast<uint8_t*>(tokens + 2 * kSide * kPitch) + own * stage.pitch;
  const uint8_t* row = p.slots ? p.slots[3 * visit.expert + m.slot] : m.data;
  row += size_t(smaller(top + own, m.rows - 1)) * m.row_bytes;
  const Half* const token =
      x.data + size_t((token_at(smaller(own, visit.count - 1)) - x.first) / x.repeats) * x.width;
  int fetched = 0, skew = 0;
  auto fetch = [&](int column) {
    if ((column & (stage.columns - 1)) == 0) {
      skew = reinterpret_cast<uintptr_t>(row + fetched) % 16;
      const int end = skew + smaller(stage.bytes, m.row_bytes - fetched);
      for (int at = 16 * side; at < end; at += 32) copy_to_shared(raw + at, row + fetched - skew + at);
      fetched += stage.bytes;
    }
    if (own >= round_up(visit.count, 16)) return;
    Half* to = tokens + (column / kDepth % 2 * kSide + own) * kPitch;
    STRATA_UNROLL for (int i = 0; i < kDepth; i += 16)
        copy_to_shared(to + i + 8 * side, token + column + i + 8 * side);
  };

  // A wave takes 32 rows and every other 16 tokens, so that a visit with few tokens still uses every wave.
  const int wave = threadIdx.x / 32, wave_top = wave / 2 * 32, wave_left = wave % 2 * 16;
  Tile sums[kTokenTiles][2] = {};
  fetch(0);
  for (int column = 0; column < p.columns; column += kDepth) {
    await_copies();
    __syncthreads();
    Quad* widened = reinterpret_cast<Quad*>(weights + own * kPitch + 32 * side);
    if (const int left = p.columns - column - 32 * side; left > 0) {
      const int group = (column & (stage.columns - 1)) / 32 + side;
      quant::with_format(m.format, [&]<class F>(F) { widen_group<F>(raw + skew, group, left, widened); });
    } else {
      STRATA_UNROLL for (int i = 0; i < 4; ++i) widened[i] = Quad{};
    }
    __syncthreads();
    if (column + kDepth < p.columns) fetch(column + kDepth);
    const Half* ready = tokens + (column / kDepth % 2 * kSide + wave_left) * kPitch;
    STRATA_UNROLL for (int k = 0; k < kDepth; k += 16) {
      const Operand upper = load_rows(weights + wave_top * kPitch + k, kPitch);
      const Operand lower = load_rows(weights + (wave_top + 16) * kPitch + k, kPitch);
      STRATA_UNROLL for (int t = 0; t < kTokenTiles; ++t) {
        if (32 * t + wave_left >= visit.count) break;
        const Operand some = load_rows(ready + 32 * t * kPitch + k, kPitch);
        sums[t][0].add(some, upper), sums[t][1].add(some, lower);
      }
    }
  }

  // The results go through shared memory, so that a wave writes one token's in one piece.
  constexpr int kResultPitch = kSide + 8;
  float* const results = reinterpret_cast<float*>(shared_memory());
  STRATA_UNROLL for (int t = 0; t < kTokenTiles; ++t) {
    __syncthreads();
    STRATA_UNROLL for (int i = 0; i < 16; ++i) {
      results[(wave_left + Tile::row(i % 8)) * kResultPitch + wave_top + i / 8 * 16 + Tile::column(i % 8)] =
          sums[t][i / 8].sum[i % 8];
    }
    __syncthreads();
    for (int i = wave; i < smaller(32, visit.count - 32 * t); i += kThreads / 32) {
      const int id = token_at(32 * t + i);
      float* const out = p.out[id];
      const float gain = p.gain_of(id);
      STRATA_UNROLL for (int r = threadIdx.x % 32; r < kSide; r += 32) {
        if (top + r < m.rows) p.emit(id, out, m.first_column + top + r, gain, results[i * kResultPitch + r]);
      }
    }
  }
}

// The order within an expert varies from run to run, and changes no result.
__global__ void group_by_expert(Product p, int first, int count, int side, int* order, Visit* visits,
                                int visit_count) {
  __shared__ int next[kMostExperts];
  await_inputs();
  for (int e = threadIdx.x; e < p.experts; e += blockDim.x) next[e] = 0;
  for (int i = threadIdx.x; i < visit_count; i += blockDim.x) visits[i] = {};
  __syncthreads();
  for (int t = first + threadIdx.x; t < first + count; t += blockDim.x) {
    if (const int expert = p.expert_of(t); expert >= 0) atomicAdd(&next[expert], 1);
  }
  __syncthreads();
  for (int e = 0, placed = 0; threadIdx.x == 0 && e < p.experts; ++e) {
    const int tokens = next[e];
    for (int i = 0; i < tokens; i += side) *visits++ = {e, placed + i, smaller(side, tokens - i)};
    next[e] = placed, placed += tokens;
  }
  __syncthreads();
  for (int t = first + threadIdx.x; t < first + count; t += blockDim.x) {
    if (const int expert = p.expert_of(t); expert >= 0) order[atomicAdd(&next[expert], 1)] = t;
  }
}

}  // namespace

Schedule schedule_experts(Step& step, const Product& p) {
  const int count = (step.rows - step.decode_rows) * p.in.per_row, side = block_side(step.card);
  if (count == 0) return {};
  const int visit_count = count / side + std::min(count, p.experts);
  int* order = step.allocate<int>(count);
  Visit* visits = step.allocate<Visit>(visit_count);
  step.launch(group_by_expert, 1, 1024, 0, p, step.decode_rows * p.in.per_row, count, side, order, visits,
              visit_count);
  return {order, visits, visit_count};
}

void multiply_prompt(Step& step, Product p, const Schedule& schedule) {
  const int first = step.decode_rows * p.in.per_row, count = step.rows * p.in.per_row - first;
  if (count == 0) return;
  const int repeats = p.in.part_stride ? 1 : p.in.per_row, width = round_up(p.columns, kDepth);
  const int pieces = count / repeats * (width / 8);
  Quad* halves = step.allocate<Quad>(pieces);
  step.launch(narrow_inputs, divide_up(pieces, 256), 256, 0, p, first, repeats, width, pieces, halves);

  const int side = block_side(step.card);
  int blocks = 0, pitch = 0;
  for (Matrix& m : std::span(p.matrices, p.matrix_count)) {
    m.first_block = blocks;
    blocks += divide_up(m.rows, side);
    pitch = std::max(pitch, Stage(m, p.columns).pitch);
  }
  step.launch(side == 128 ? matmul<128> : matmul<64>,
              dim3(blocks, p.slots ? schedule.visit_count : divide_up(count, side)), 2 * side,
              side * (3 * kPitch * sizeof(Half) + pitch), p,
              Halves{reinterpret_cast<const Half*>(halves), first, count, repeats, width}, schedule,
              step.batch.halted);
}

}  // namespace strata::gpu
