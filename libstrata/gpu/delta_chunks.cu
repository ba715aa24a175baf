// The gated delta rule on matrix units, a chunk of rows at a time.
//
// With S the state before a chunk, c[i] the decay up to row i and D[i][j] = c[i] / c[j], the rows' changes U
// solve a triangular system, whose inverse T does not depend on S:
//   U = T (V - c K S)        T = D * inverse(1 + beta * (K K' below the diagonal)) beta
//   out = c Q S + P U        P = D * (Q K' up to the diagonal)
//   S <- c[last] S + K' (D[last] U)
// One kernel makes T and P for all chunks at once, and another then goes through them in order.
#include "gpu/delta.h"
#include "gpu/vendor/tile.h"

namespace strata::gpu {
namespace {

constexpr int kWaves = 4, kRowTiles = kChunkRows / 16, kKeyTiles = kWidestDeltaHead / 16;
constexpr int kHeadPitch = kWidestDeltaHead + 8, kRowPitch = kChunkRows + 8;
static_assert(kChunkRows == 32, "a lane takes a row");

struct alignas(16) Directions {
  Half queries[kChunkRows][kHeadPitch], keys[kChunkRows][kHeadPitch];
};

struct alignas(16) Solution {
  Half t[kChunkRows][kRowPitch], p[kChunkRows][kRowPitch];
  float decay_before[kChunkRows], decay_after[kChunkRows];
};

// Block (chunk, key head). Rows past the chunk's end are zeros, and change nothing.
__global__ void __launch_bounds__(kWaves* kWaveLanes)
    solve(Delta d, Batch batch, Directions* directions, Solution* solutions) {
  __shared__ Directions own;
  __shared__ float matches[2][kChunkRows][kChunkRows];  // of the queries, and of the keys, with the keys
  const Chunk chunk = batch.chunks[blockIdx.x];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, warps = blockDim.x / 32;
  await_inputs();
  if (!batch.spans[chunk.span].chunked) return;

  for (int first = 4 * warp; first < 2 * kChunkRows; first += 4 * warps) {
    const bool is_key = first >= kChunkRows;
    float x[4][4];
    STRATA_UNROLL for (int n = 0; n < 16; ++n) {
      const int row = first % kChunkRows + n / 4, i = lane + n % 4 * 32;
      x[n / 4][n % 4] = row < chunk.rows && i < d.width
                            ? d.mixed[chunk.row + row][(is_key * d.key_heads + blockIdx.y) * d.width + i]
                            : 0;
    }
    STRATA_UNROLL for (int n = 0; n < 4; ++n) {
      const float factor = rsqrtf(squared_length(x[n]) * float(is_key ? 1 : d.width));
      Half* to = (is_key ? own.keys : own.queries)[first % kChunkRows + n];
      STRATA_UNROLL for (int j = 0; j < 4; ++j) to[lane + 32 * j] = Half(x[n][j] * factor);
    }
  }
  __syncthreads();
  Quad* saved = reinterpret_cast<Quad*>(directions + blockIdx.x * gridDim.y + blockIdx.y);
  for (unsigned i = threadIdx.x; i < sizeof own / sizeof(Quad); i += blockDim.x)
    saved[i] = reinterpret_cast<Quad*>(&own)[i];
  const int top = wave_index() / kRowTiles * 16, left = wave_index() % kRowTiles * 16;
  Tile products[2] = {};
  STRATA_UNROLL for (int k = 0; k < kWidestDeltaHead; k += 16) {
    const Operand keys = load_rows(own.keys[left] + k, kHeadPitch);
    products[0].add(load_rows(own.queries[top] + k, kHeadPitch), keys);
    products[1].add(load_rows(own.keys[top] + k, kHeadPitch), keys);
  }
  STRATA_UNROLL for (int n = 0; n < 2 * kSums; ++n) {
    matches[n / kSums][top + Tile::row(n % kSums)][left + Tile::column(n % kSums)] =
        products[n / kSums].sum[n % kSums];
  }
  __syncthreads();

  // A warp takes a head, and lane j column j of its T and P.
  for (int nth = warp; nth < d.sharing(); nth += warps) {
    const int head = d.head_of(blockIdx.y, nth);
    const float* gates = d.gates[chunk.row + smaller(lane, chunk.rows - 1)];
    const float beta = lane < chunk.rows ? sigmoid(gates[d.beta_of(head)]) : 0;
    // The floor changes no decay that a float can tell from zero, and keeps the differences of the sums exact
    // enough.
    const float step = d.rates[head] * softplus(gates[d.alpha_of(head)] + d.biases[head]);
    float total = lane >= chunk.rows ? 0 : step < -40 ? -40 : step, log_decay = total;
    STRATA_UNROLL for (int mask = 1; mask < 32; mask *= 2) {
      const float other = shuffle_xor(total, mask);
      log_decay += lane & mask ? other : 0;
      total += other;
    }
    Solution& out = solutions[blockIdx.x * d.heads + head];
    out.decay_before[lane] = expf(log_decay);
    out.decay_after[lane] = expf(shuffle(log_decay, 31) - log_decay);
    float column[kChunkRows];
    STRATA_UNROLL for (int i = 0; i < kChunkRows; ++i) {
      float sum = 0;
      STRATA_UNROLL for (int m = 0; m < i; ++m) sum = fmaf(matches[1][i][m], column[m], sum);
      column[i] = float(i == lane) - shuffle(beta, i) * sum;
      const float distance = shuffle(log_decay, i) - log_decay, decay = lane <= i ? __expf(distance) : 0;
      out.t[i][lane] = Half(column[i] * decay * beta);
      out.p[i][lane] = Half(matches[0][i][lane] * decay);
    }
  }
}

// Block (slab, head, span). A wave holds 16 columns of the state, and so everything here is transposed.
__global__ void __launch_bounds__(kWaves* kWaveLanes)
    advance(Delta d, Batch batch, const Directions* directions, const Solution* solutions) {
  struct Stage {
    Directions directions;
    Solution solution;
  };
  Stage* const stages = reinterpret_cast<Stage*>(shared_memory());
  const int head = blockIdx.y, left = (blockIdx.x * kWaves + wave_index()) * 16, width = d.width;
  const Span leader = batch.spans[blockIdx.z];
  await_inputs();
  if (!leader.chunked || leader.chain != int(blockIdx.z)) return;

  Tile state[kKeyTiles];
  auto each_of_state = [&](uint8_t* block, auto visit) {
    float* values = reinterpret_cast<float*>(block + d.state_offset) + size_t(head) * width * width;
    const int first = pinned(left), first_key = pinned(0);
    STRATA_UNROLL for (int n = 0; n < kKeyTiles * kSums; ++n) {
      const int key = first_key + n / kSums * 16 + Tile::column(n % kSums),
                column = first + Tile::row(n % kSums);
      visit(state[n / kSums].sum[n % kSums],
            key < width && column < width ? values + key * width + column : nullptr);
    }
  };
  each_of_state(leader.state_out, [](float& own, const float* stored) { own = stored ? *stored : 0; });
  auto each_of_rows = [&](Tile(&tiles)[kRowTiles], auto visit) {
    const int first_row = pinned(0);
    STRATA_UNROLL for (int n = 0; n < kRowTiles * kSums; ++n) {
      visit(tiles[n / kSums].sum[n % kSums], first_row + n / kSums * 16 + Tile::column(n % kSums),
            left + Tile::row(n % kSums));
    }
  };

  Tile next_values[kRowTiles];
  auto fetch = [&](int index, Chunk chunk) {
    auto copy = [&](auto& to, const auto& from) {
      for (unsigned i = pinned(threadIdx.x); i < sizeof to / sizeof(Quad); i += kWaves * kWaveLanes) {
        copy_to_shared(reinterpret_cast<Quad*>(&to) + i, reinterpret_cast<const Quad*>(&from) + i);
      }
    };
    copy(stages[index % 2].directions, directions[index * d.key_heads + d.key_head_of(head)]);
    copy(stages[index % 2].solution, solutions[index * d.heads + head]);
    each_of_rows(next_values, [&](float& value, int row, int column) {
      value = row < chunk.rows && column < width
                  ? d.mixed[chunk.row + row][(2 * d.key_heads + head) * width + column]
                  : 0;
    });
  };

  Chunk chunk = batch.chunks[leader.first_chunk], next = batch.chunks[leader.first_chunk + 1];
  fetch(leader.first_chunk, chunk);
  for (int index = leader.first_chunk;; ++index) {
    const Directions& own = stages[index % 2].directions;
    const Solution& solution = stages[index % 2].solution;
    Tile values[kRowTiles] = {next_values[0], next_values[1]};
    await_copies();
    __syncthreads();
    const bool goes_on = next.chain == leader.chain;
    const Chunk after_next = batch.chunks[index + 1 + goes_on];
    if (goes_on) fetch(index + 1, next);

    Tile recalled[kRowTiles] = {}, out[kRowTiles] = {}, changes[kRowTiles] = {};
    STRATA_UNROLL for (int k = 0; k < kKeyTiles; ++k) {
      const Operand known = state[k].operand();
      STRATA_UNROLL for (int t = 0; t < kRowTiles; ++t) {
        recalled[t].add(known, load_rows(own.keys[16 * t] + 16 * k, kHeadPitch));
        out[t].add(known, load_rows(own.queries[16 * t] + 16 * k, kHeadPitch));
        recalled[t].sum[0] = pinned(recalled[t].sum[0]);
        out[t].sum[0] = pinned(out[t].sum[0]);
      }
    }
    STRATA_UNROLL for (int n = 0; n < kRowTiles * kSums; ++n) {
      const int t = n / kSums, i = n % kSums;
      const float decay = solution.decay_before[16 * t + Tile::column(i)];
      values[t].sum[i] = fmaf(-decay, recalled[t].sum[i], values[t].sum[i]);
      out[t].sum[i] *= decay;
    }
    auto add_triangle = [](Tile(&sums)[kRowTiles], const Tile(&terms)[kRowTiles],
                           const Half(&triangle)[kChunkRows][kRowPitch]) {
      STRATA_UNROLL for (int s = 0; s < kRowTiles; ++s) {
        const Operand term = terms[s].operand();
        STRATA_UNROLL for (int t = s; t < kRowTiles; ++t) sums[t].add(
            term, load_rows(triangle[16 * t] + 16 * s, kRowPitch));
      }
    };
    add_triangle(changes, values, solution.t);
    add_triangle(out, changes, solution.p);
    each_of_rows(changes, [&](float& change, int row, int) { change *= solution.decay_after[row]; });
    const float decay = solution.decay_before[kChunkRows - 1];
    STRATA_UNROLL for (int n = 0; n < kKeyTiles * kSums; ++n) state[n / kSums].sum[n % kSums] *= decay;
    STRATA_UNROLL for (int t = 0; t < kRowTiles; ++t) {
      const Operand change = changes[t].operand();
      STRATA_UNROLL for (int k = 0; k < kKeyTiles; ++k) {
        state[k].add(change, load_columns(own.keys[16 * t] + 16 * k, kHeadPitch));
        state[k].sum[0] = pinned(state[k].sum[0]);
      }
    }
    each_of_rows(out, [&](float value, int row, int column) {
      if (row < chunk.rows && column < width) d.out[chunk.row + row][head * width + column] = value;
    });

    if (next.span != chunk.span) {
      each_of_state(batch.spans[chunk.span].state_out, [](float value, float* stored) {
        if (stored) *stored = value;
      });
    }
    if (!goes_on) break;
    chunk = next;
    next = after_next;
  }
}

}  // namespace

void advance_in_chunks(Step& step, const Delta& d) {
  if (step.rows == step.decode_rows) return;
  const int chunks = step.batch.chunk_count, threads = kWaves * step.gpu.wave_lanes;
  Directions* directions = step.allocate<Directions>(size_t(chunks) * d.key_heads);
  Solution* solutions = step.allocate<Solution>(size_t(chunks) * d.heads);
  step.launch(solve, dim3(chunks, d.key_heads), threads, 0, d, step.batch, directions, solutions);
  // Its blocks are few and long. Started early, they would crowd onto the processors that come free first.
  Gpu in_order = step.gpu;
  in_order.overlaps = false;
  Step later{in_order, step.stream};
  later.measuring = step.measuring;
  later.launch(advance, dim3(divide_up(d.width, 16 * kWaves), d.heads, step.batch.span_count), threads,
               2 * (sizeof(Directions) + sizeof(Solution)), d, step.batch, directions, solutions);
}

}  // namespace strata::gpu
