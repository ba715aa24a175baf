// SELECT: sparse attention's choice of blocks.
#include "gpu/cells.h"
#include "gpu/vendor/tile.h"

namespace strata::gpu {
namespace {

constexpr int kThreads = 256, kBlockKeys = 512;
constexpr int kWaves = 4, kTileHeads = 4, kTileWidth = 128, kTilePitch = kTileWidth + 8, kTileKeys = 1024;

struct Select {
  View queries, keys, shares, out;
  int heads, block;
  uint32_t format;
  size_t state_offset;

  STRATA_INLINE int complete(const Row& row) const { return (row.position + 1) / block; }
  STRATA_INLINE uint8_t* cell(const Row& row, int index) const {
    const unsigned position = index * block;
    return row.pages[position / STRATA_PAGE_TOKENS] + state_offset +
           position % STRATA_PAGE_TOKENS / block * cell_bytes(format, keys.width);
  }
};

// Scores are kept as integers in the same order.
STRATA_INLINE uint32_t ordered(float score) {
  const uint32_t bits = bits_as<uint32_t>(score);
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

__global__ void store(Select s, const Row* rows) {
  const Row row = rows[blockIdx.x];
  await_inputs();
  if ((row.position + 1) % s.block == 0)
    write_cell(s.cell(row, s.complete(row) - 1), s.format, s.keys[blockIdx.x], s.keys.width);
}

// Block (row, keys). Four lanes share a key.
__global__ void score(Select s, const Row* rows, int first_row, int each, uint32_t* scores, size_t stride) {
  const Row row = rows[first_row + blockIdx.x];
  const int begin = blockIdx.y * each, end = smaller(s.complete(row), begin + each),
            padded = round_up(s.keys.width, 32);
  float* queries = reinterpret_cast<float*>(shared_memory());
  await_inputs();
  if (s.complete(row) <= s.out.width || begin >= end) return;
  for (int i = threadIdx.x; i < round_up(s.heads, 4) * padded; i += kThreads) {
    const bool real = i / padded < s.heads && i % padded < s.keys.width;
    queries[i] = real ? s.queries[first_row + blockIdx.x][i / padded * s.keys.width + i % padded] : 0;
  }
  __syncthreads();
  for (int first = begin; first < end; first += kThreads / 4) {
    const int index = first + threadIdx.x / 4;
    const uint8_t* cell = s.cell(row, smaller(index, end - 1));
    float total = 0;
    for (int head = 0; head < s.heads; head += 4) {
      float dots[4] = {};
      STRATA_UNROLL_BY(4) for (int i = threadIdx.x % 4 * 8; i < padded; i += 32) {
        const Floats key = s.format == STRATA_F16 ? load_halves(cell + 2 * i)
                                                  : read_eight(reinterpret_cast<const float*>(cell) + i, 8);
        STRATA_UNROLL for (int h = 0; h < 4; ++h) {
          const Quad* query = reinterpret_cast<const Quad*>(queries + (head + h) * padded + i);
          const Quad halves[2] = {query[0], query[1]};
          STRATA_UNROLL for (int n = 0; n < 8; ++n) dots[h] =
              fmaf(key.lane[n], bits_as<float>(halves[n / 4].word[n % 4]), dots[h]);
        }
      }
      STRATA_UNROLL for (int h = 0; h < 4; ++h) {
        const float share = head + h < s.shares.width ? s.shares[first_row + blockIdx.x][head + h] : 1;
        total = fmaf(share, fmaxf(warp_sum(dots[h], 4), 0.0f), total);
      }
    }
    if (index < end && threadIdx.x % 4 == 0) scores[blockIdx.x * stride + index] = ordered(total);
  }
}

// The same on matrix units, for the prompt rows from `first_row` to `end_row`. Block (chunk, keys) holds the
// queries of a few heads, and each wave takes 16 keys at a time.
__global__ void __launch_bounds__(kWaves* kWaveLanes)
    score_chunks(Select s, Batch batch, int first_row, int end_row, int each, uint32_t* scores,
                 size_t stride) {
  const int index = first_row / kChunkRows + blockIdx.x;
  const Chunk chunk = batch.chunks[smaller(index, batch.chunk_count)];
  await_inputs();
  if (chunk.row >= end_row || chunk.row + chunk.rows <= first_row || !chunk.rows) return;
  const Row last = batch.rows[chunk.row + chunk.rows - 1];
  const int begin = blockIdx.y * each, end = smaller(s.complete(last), begin + each);
  if (s.complete(last) <= s.out.width || begin >= end) return;
  Half *queries = reinterpret_cast<Half*>(shared_memory()),
       *keys = queries + kTileHeads * kChunkRows * kTilePitch;
  const int wave = wave_index(), pieces = round_up(s.keys.width, 32) / 8;
  constexpr int kPieces = kTileWidth / 8;
  for (int head = 0; head < s.heads; head += kTileHeads) {
    __syncthreads();
    for (int i = threadIdx.x; i < kTileHeads * kChunkRows * kPieces; i += blockDim.x) {
      const int own = head + i / kPieces / kChunkRows, row = i / kPieces % kChunkRows,
                column = i % kPieces * 8;
      const bool real = own < s.heads && row < chunk.rows;
      *reinterpret_cast<Quad*>(queries + i / kPieces * kTilePitch + column) = to_halves(read_eight(
          s.queries[chunk.row + row * real] + own * s.keys.width + column, real ? s.keys.width - column : 0));
    }
    for (int first = begin; first < end; first += 16 * kWaves) {
      __syncthreads();
      STRATA_UNROLL_BY(4) for (int i = threadIdx.x; i < 16 * kWaves * kPieces; i += blockDim.x) {
        Half* to = keys + i / kPieces * kTilePitch + i % kPieces * 8;
        const uint8_t* from = s.cell(last, smaller(first + i / kPieces, end - 1)) + i % kPieces * 16;
        i % kPieces < pieces ? copy_to_shared(to, from) : void(*reinterpret_cast<Quad*>(to) = {});
      }
      await_copies();
      __syncthreads();
      STRATA_UNROLL_BY(1) for (int top = 0; top < chunk.rows; top += 16) {
        Tile dots[kTileHeads] = {};
        STRATA_UNROLL_BY(2) for (int column = 0; column < kTileWidth; column += 16) {
          const Operand right = load_rows(keys + 16 * wave * kTilePitch + column, kTilePitch);
          STRATA_UNROLL for (int h = 0; h < kTileHeads; ++h) {
            dots[h].add(load_rows(queries + (h * kChunkRows + top) * kTilePitch + column, kTilePitch), right);
          }
        }
        STRATA_UNROLL for (int i = 0; i < kSums; ++i) {
          const int row = chunk.row + top + Tile::row(i), key = first + 16 * wave + Tile::column(i);
          if (row < first_row || row >= smaller(end_row, chunk.row + chunk.rows) || key >= end) continue;
          uint32_t& kept = scores[(row - first_row) * stride + key];
          float total = head ? bits_as<float>(kept) : 0;
          STRATA_UNROLL for (int h = 0; h < kTileHeads; ++h) {
            total = fmaf(head + h < s.shares.width ? s.shares[row][head + h] : 1, fmaxf(dots[h].sum[i], 0.0f),
                         total);
          }
          kept = head + kTileHeads < s.heads ? bits_as<uint32_t>(total) : ordered(total);
        }
      }
    }
  }
}

// A block finds its row's lowest kept score a byte at a time. It then writes the best blocks in rising order;
// of equal scores, the earlier block wins.
__global__ void __launch_bounds__(1024)
    choose(Select s, const Row* rows, int first_row, const uint32_t* scores, size_t stride) {
  __shared__ int counts[256], found[2];
  const int count = s.complete(rows[first_row + blockIdx.x]), quads = divide_up(count, 4);
  float* out = s.out[first_row + blockIdx.x];
  await_inputs();
  if (count <= s.out.width) {
    for (int i = threadIdx.x; i < s.out.width; i += blockDim.x) out[i] = i < count ? float(i) : -1;
    return;
  }
  auto each_score = [&](int begin, int end, int step, auto visit) {
    const Quad* row = reinterpret_cast<const Quad*>(scores + blockIdx.x * stride);
    for (int at = begin; at < end; at += 2 * step) {
      const Quad two[2] = {row[at], row[smaller(at + step, end - 1)]};
      STRATA_UNROLL for (int n = 0; n < 8; ++n) {
        const int index = 4 * (at + n / 4 * step) + n % 4;
        if (index < smaller(count, 4 * end)) visit(index, two[n / 4].word[n % 4]);
      }
    }
  };
  uint32_t lowest = 0;
  int ties = s.out.width;  // how many to keep of the scores that begin as `lowest` does
  STRATA_UNROLL_BY(1) for (int shift = 24; shift >= 0; shift -= 8) {
    if (threadIdx.x < 256) counts[threadIdx.x] = 0;
    __syncthreads();
    int bin = 0, run = 0;  // most scores begin alike, and would queue for one counter
    each_score(threadIdx.x, quads, blockDim.x, [&](int, uint32_t score) {
      if ((score ^ lowest) >> shift >= 256) return;
      const int own = 255 - (score >> shift & 255);
      if (own != bin && run) {
        atomicAdd(&counts[bin], run);
        run = 0;
      }
      bin = own;
      ++run;
    });
    if (run) atomicAdd(&counts[bin], run);
    __syncthreads();
    const int own = threadIdx.x < 256 ? counts[threadIdx.x] : 0, above = sum_before(own);
    if (above < ties && ties <= above + own) {
      found[0] = 255 - threadIdx.x;
      found[1] = ties - above;
    }
    __syncthreads();
    lowest |= uint32_t(found[0]) << shift;
    ties = found[1];
  }
  const int each = divide_up(quads, blockDim.x), begin = threadIdx.x * each,
            end = smaller(quads, begin + each);
  int better = 0, equal = 0;
  each_score(begin, end, 1, [&](int, uint32_t score) {
    better += score > lowest;
    equal += score == lowest;
  });
  better = sum_before(better);
  equal = sum_before(equal);
  out += better + smaller(equal, ties);
  each_score(begin, end, 1, [&](int index, uint32_t score) {
    if (score > lowest || (score == lowest && equal++ < ties)) *out++ = float(index);
  });
}

}  // namespace

Runner prepare_select(const strata_op& op, const Loader&) {
  const Select s{op.in[0],      op.in[1],     op.in[2], op.out,
                 int(op.heads), int(op.step), op.cache, op.state_offset};
  return [s](Step& step) {
    step.launch(store, step.rows, 32, 0, s, step.batch.rows);
    if (!s.out.width) return;
    // Some rows at a time: at long contexts, the scores of a whole chunk would take a gigabyte.
    const int most = round_up(step.longest / s.block + 1, 4),
              together = std::min(step.rows, std::max(1, (1 << 25) / most));
    const int each = step.rows > 64 ? kBlockKeys : std::max(kThreads / 4, round_up(most / 256, kThreads / 4));
    uint32_t* scores = step.allocate<uint32_t>(size_t(together) * most);
    const bool tiles =
        s.format == STRATA_F16 && s.keys.width <= kTileWidth && !step.gpu.choices.plain_attention;
    const int in_floats = tiles ? step.decode_rows : step.rows;
    for (int first = 0, end; first < step.rows; first = end) {
      end = std::min(first + together, first < in_floats ? in_floats : step.rows);
      if (step.longest / s.block > s.out.width && first < in_floats) {
        step.launch(score, dim3(end - first, divide_up(most, each)), kThreads,
                    round_up(s.heads, 4) * round_up(s.keys.width, 32) * sizeof(float), s, step.batch.rows,
                    first, each, scores, most);
      } else if (step.longest / s.block > s.out.width) {
        const int chunks =
            (end - first) / kChunkRows + step.batch.span_count + 2;  // a span may end one early
        const bool fills_gpu = chunks * divide_up(most, kTileKeys) >= 2 * step.gpu.processors;
        const int keys = fills_gpu ? kTileKeys : kTileKeys / 8;
        step.launch(score_chunks, dim3(chunks, divide_up(most, keys)), kWaves * step.gpu.wave_lanes,
                    (kTileHeads * kChunkRows + 16 * kWaves) * kTilePitch * sizeof(Half), s, step.batch, first,
                    end, keys, scores, most);
      }
      step.launch(choose, end - first, most > 8192 && end - first <= 64 ? 1024 : kThreads, 0, s,
                  step.batch.rows, first, scores, most);
    }
  };
}

}  // namespace strata::gpu
