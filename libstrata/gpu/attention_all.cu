// ATTEND_ALL: flash attention both ways, on matrix units. Queries, keys and values are rounded to halves
// once. A block then takes 64 queries of one head, 16 to a wave, and goes through its span's keys 64 at a
// time.
#include "gpu/step.h"
#include "gpu/vendor/tile.h"

namespace strata::gpu {
namespace {

constexpr int kWaves = 4, kThreads = kWaves * kWaveLanes, kRows = 16 * kWaves;  // of queries, and of keys
constexpr int kRoundingThreads = 256;
constexpr float kLog2E = 1.44269504f;  // in the queries' scale, so that a weight is a plain power of two

// [queries, keys or values][head][row][padded], with zeros after a head's own values.
struct Rounded {
  Half* halves;
  int heads, rows, padded;

  STRATA_INLINE Half* at(int part, int head, int row) const {
    return halves + ((size_t(part) * heads + head) * rows + row) * padded;
  }
};

// Block (row, part).
__global__ void round_heads(View q, View k, View v, float scale, Rounded to) {
  await_inputs();
  const int row = blockIdx.x, part = blockIdx.y, width = q.width / to.heads, eights = to.padded / 8;
  const float* from = part == 0 ? q[row] : part == 1 ? k[row] : v[row];
  const float factor = part == 0 ? scale * kLog2E : 1;
  for (int i = threadIdx.x; i < to.heads * eights; i += blockDim.x) {
    const int head = i / eights, first = i % eights * 8;
    const Floats x = read_eight(from + head * width + first, width - first);
    *reinterpret_cast<Quad*>(to.at(part, head, row) + first) =
        to_halves(Floats::of([&](int n) { return x.lane[n] * factor; }));
  }
}

// Copies `count` rows to shared memory, and fills the tile up with zeros.
template <int kPadded>
STRATA_INLINE void stage_rows(const Half* from, int count, Half* tile) {
  constexpr int kEights = kPadded / 8;
  STRATA_UNROLL for (int first = 0; first < kRows * kEights; first += kThreads) {
    const int i = first + threadIdx.x;
    if (i >= kRows * kEights) break;
    const bool is_there = i < count * kEights;
    Quad eight = reinterpret_cast<const Quad*>(from)[is_there ? i : 0];
    STRATA_UNROLL for (uint32_t& word : eight.word) word = is_there ? word : 0;
    *reinterpret_cast<Quad*>(tile + i / kEights * (kPadded + 8) + i % kEights * 8) = eight;
  }
}

// Of a lane's figures for its own rows, that of the row which sum i of a tile lies in.
STRATA_INLINE float of_row(const float (&figures)[kOwnGroups], int i) {
  return Tile::row(i) == own_row(0) ? figures[0] : figures[kOwnGroups - 1];
}

// Block (chunk, head). It does nothing unless its chunk begins kRows rows of its span.
template <int kPadded>
__global__ void __launch_bounds__(kThreads) attend_all(Rounded in, Batch batch, View out) {
  constexpr int kPitch = kPadded + 8, kTiles = kPadded / 16;
  __shared__ float lane_tops[kWaves][16][4];
  Half *queries = reinterpret_cast<Half*>(shared_memory()), *keys = queries + kRows * kPitch;
  Half* values = keys + kRows * kPitch;
  await_inputs();
  const Chunk chunk = batch.chunks[blockIdx.x];
  const int begin = batch.spans[chunk.span].row, end = begin + batch.spans[chunk.span].rows;
  if ((chunk.row - begin) % kRows || batch.signals->halted) return;
  const int head = blockIdx.y, wave = wave_index();
  stage_rows<kPadded>(in.at(0, head, chunk.row), end - chunk.row, queries);

  Operand ones;
  STRATA_UNROLL for (uint32_t& word : ones.word) word = pack_halves(1.0f, 1.0f);
  Tile sums[kTiles] = {}, totals = {};  // each column of `totals` sums its row's weights
  float tops[kOwnGroups], fades[kOwnGroups];
  STRATA_UNROLL for (float& top : tops) top = -INFINITY;
  for (int first = begin; first < end; first += kRows) {
    stage_rows<kPadded>(in.at(1, head, first), end - first, keys);
    stage_rows<kPadded>(in.at(2, head, first), end - first, values);
    __syncthreads();
    Tile scores[kRows / 16] = {};
    STRATA_UNROLL_BY(1) for (int column = 0; column < kPadded; column += 16) {
      const Operand query = load_rows(queries + 16 * wave * kPitch + column, kPitch);
      STRATA_UNROLL for (int t = 0; t < kRows / 16; ++t) {
        auto key_at = [&](int row, int i) { return keys + (16 * t + row) * kPitch + column + i; };
        scores[t].add(query, load_right_rows(key_at));
      }
    }
    STRATA_UNROLL for (int t = 0; t < kRows / 16; ++t) {
      STRATA_UNROLL for (int i = 0; i < kSums; ++i) {
        if (first + 16 * t + Tile::column(i) >= end) scores[t].sum[i] = -INFINITY;
      }
    }

    // The lanes that share a row meet in shared memory, since a shuffle does not span a wave of 64.
    STRATA_UNROLL for (int n = 0; n < kOwnGroups; ++n) {
      float top = tops[n];
      STRATA_UNROLL for (int i = 0; i < kSums; ++i) {
        if (Tile::row(i) != own_row(n)) continue;
        STRATA_UNROLL for (const Tile& tile : scores) top = fmaxf(top, tile.sum[i]);
      }
      lane_tops[wave][own_row(n)][own_group(n)] = top;
    }
    __syncthreads();
    STRATA_UNROLL for (int n = 0; n < kOwnGroups; ++n) {
      const float* four = lane_tops[wave][own_row(n)];
      const float top = fmaxf(fmaxf(four[0], four[1]), fmaxf(four[2], four[3]));
      fades[n] = exp2f(tops[n] - top);
      tops[n] = top;
    }
    STRATA_UNROLL for (int i = 0; i < kSums; ++i) {
      totals.sum[i] *= of_row(fades, i);
      STRATA_UNROLL for (Tile& tile : sums) tile.sum[i] *= of_row(fades, i);
      STRATA_UNROLL for (Tile& tile : scores) tile.sum[i] = exp2f(tile.sum[i] - of_row(tops, i));
    }
    STRATA_UNROLL for (int t = 0; t < kRows / 16; ++t) {
      const Operand weights = scores[t].operand();
      totals.add(weights, ones);
      STRATA_UNROLL for (int n = 0; n < kTiles; ++n) {
        sums[n].add(weights, load_columns(values + 16 * t * kPitch + 16 * n, pinned(kPitch)));
        sums[n].sum[0] = pinned(sums[n].sum[0]);
      }
    }
    __syncthreads();
  }

  const int width = out.width / in.heads;
  STRATA_UNROLL for (int n = 0; n < kTiles; ++n) {
    STRATA_UNROLL for (int i = 0; i < kSums; ++i) {
      const int row = chunk.row + 16 * wave + Tile::row(i), column = 16 * n + Tile::column(i);
      if (row < end && column < width) out[row][head * width + column] = sums[n].sum[i] / totals.sum[i];
    }
  }
}

template <int kPadded>
Runner runner(const strata_op& op) {
  static_assert(kRows % kChunkRows == 0);
  return [&op](Step& step) {
    const Rounded in{step.allocate<Half>(size_t(3) * op.heads * step.rows * kPadded), int(op.heads),
                     step.rows, kPadded};
    step.launch(round_heads, dim3(step.rows, 3), kRoundingThreads, 0, op.in[0], op.in[1], op.in[2], op.scale,
                in);
    step.launch(attend_all<kPadded>, dim3(step.batch.chunk_count, op.heads), kWaves * step.gpu.wave_lanes,
                3 * kRows * (kPadded + 8) * sizeof(Half), in, step.batch, op.out);
  };
}

}  // namespace

// The widths are those of MiniLM, of BERT and SmolVLM, and of Qwen's towers.
Runner prepare_attend_all(const strata_op& op, const Loader&) {
  const int width = op.out.width / op.heads;
  if (width <= 32) return runner<32>(op);
  if (width <= 64) return runner<64>(op);
  return runner<kWidestEncoderHead>(op);
}

}  // namespace strata::gpu
