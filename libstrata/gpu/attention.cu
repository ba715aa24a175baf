// ATTEND, dense or sparse, on matrix units. A block takes one row and up to 16 heads that share a key head,
// and gathers that row's keys 64 at a time. A decode row's keys are split among blocks, by their number
// alone. A head that is too wide for shared memory, as a latent is, goes through it in slabs of kWidestHead
// columns.
#include "gpu/attention.h"
#include "gpu/vendor/tile.h"

namespace strata::gpu {
namespace {

constexpr int kWaves = 4, kThreads = kWaves * kWaveLanes, kWarps = kThreads / 32, kKeys = 16 * kWaves,
              kSplits = 40;
constexpr int kWarpKeys = kKeys / kWarps;

STRATA_INLINE int split_keys(const Attention& a, const Row& row, int splits) {
  return round_up(divide_up(a.visible(row), splits), kKeys);
}

// Block (row, key head): a warp stores each slab of the key, and then of the value.
__global__ void store(Attention a, const Row* rows) {
  const int warp = threadIdx.x / 32, slabs = divide_up(a.width, kWidestHead);
  const int is_value = warp >= slabs, first = (warp - is_value * slabs) * kWidestHead;
  uint8_t* cell = a.key(rows[blockIdx.x], blockIdx.y, rows[blockIdx.x].position) + is_value * a.to_values();
  await_inputs();
  write_cell(cell + cell_bytes(a.format, first), a.format,
             (is_value ? a.v[blockIdx.x] : a.k[blockIdx.x]) + blockIdx.y * a.width + first,
             smaller(kWidestHead, a.width - first));
}

// Starts the copy of a slab of cells into the rows of a tile, as they are stored. A warp takes its own rows.
STRATA_INLINE void fetch_cells(const uint8_t* const* cells, int offset, int bytes, Half* tile, int pitch) {
  const int lane = threadIdx.x % 32, first = threadIdx.x / 32 * kWarpKeys;
  STRATA_UNROLL_BY(1) for (int j = first + lane / 4; j < first + kWarpKeys; j += 8) {
    const int skew = reinterpret_cast<uintptr_t>(cells[j] + offset) % 16;
    const uint8_t* const from = cells[j] + offset - skew;
    uint8_t* const to = reinterpret_cast<uint8_t*>(tile + j * pitch);
    STRATA_UNROLL_BY(1) for (int at = lane % 4 * 16; at < skew + bytes; at += 5 * 64) {
      copy_some_to_shared<5, 64>(to + at, from + at, skew + bytes - at);
    }
  }
}

// Awaits those copies, and widens int8 cells where they lie. Four lanes share a row, two groups to each.
STRATA_INLINE void widen_cells(uint32_t format, const uint8_t* const* cells, int offset, int groups,
                               Half* tile, int pitch) {
  await_copies();
  if (format == STRATA_F16) return;
  const int lane = threadIdx.x % 32, first = threadIdx.x / 32 * kWarpKeys;
  warp_sync();
  STRATA_UNROLL_BY(1) for (int j = first + lane % 8; j < first + kWarpKeys; j += 8) {
    uint8_t* const row = reinterpret_cast<uint8_t*>(tile + j * pitch);
    const int skew = reinterpret_cast<uintptr_t>(cells[j] + offset) % 16;
    Group own[2];
    STRATA_UNROLL for (int n = 0; n < 2; ++n) own[n] =
        unpack<quant::Q8_0>(row + skew, smaller(lane / 8 * 2 + n, groups - 1));
    warp_sync();
    STRATA_UNROLL for (int n = 0; n < 2; ++n) {
      const int group = lane / 8 * 2 + n;
      if (group >= groups) break;
      STRATA_UNROLL for (int i = 0; i < 4; ++i) reinterpret_cast<Quad*>(row)[4 * group + i] =
          widen_codes(own[n].codes.word[2 * i], own[n].codes.word[2 * i + 1], own[n].scale[0], 0);
    }
  }
}

// With `partials`, block z writes each head's sums, its top score and its total weight there for merge().
template <bool kWide>
__global__ void __launch_bounds__(kThreads, kWide ? 2 : 4)
    attend(Attention a, Batch batch, int first_row, float* partials) {
  __shared__ const uint8_t* cells[kKeys];
  __shared__ float scores[16][kKeys + 8], fades[16];
  __shared__ Quad weights[16][kKeys / 8 + 1];
  constexpr int kSlabTiles = kWidestHead / 16 / kWaves,
                kTiles = kSlabTiles * (kWide ? kWidestLatentValue / kWidestHead : 1);
  const int padded = round_up(a.width, 32), query_pitch = padded + 8,
            pitch = smaller(padded, kWidestHead) + 8, sharing = a.heads / a.key_heads;
  Half *queries = reinterpret_cast<Half*>(shared_memory()), *tile = queries + 16 * query_pitch;
  const int index = first_row + blockIdx.x, wave = wave_index(), key_head = blockIdx.y % a.key_heads;
  const int first_head = key_head * sharing + blockIdx.y / a.key_heads * 16,
            heads = smaller(16, (key_head + 1) * sharing - first_head);
  const Row row = batch.rows[index];
  const int begin = blockIdx.z * split_keys(a, row, gridDim.z),
            end = smaller(a.visible(row), begin + split_keys(a, row, gridDim.z));
  await_inputs();
  if (begin >= end || batch.signals->halted) return;

  // For the softmax, eight lanes share a head. Where a block has more, the others do the same again.
  const int own = threadIdx.x / 8 % 16, part = threadIdx.x % 8;
  STRATA_UNROLL_BY(1) for (int first = 8 * part; first < padded; first += 4 * 64) {
    Floats q[4];
    STRATA_UNROLL for (int n = 0; n < 4; ++n) {
      const int i = first + 64 * n;
      q[n] = read_eight(a.q[index] + (first_head + own) * a.width + i, own < heads ? a.width - i : 0);
    }
    STRATA_UNROLL for (int n = 0; n < 4; ++n) {
      if (first + 64 * n >= padded) break;
      *reinterpret_cast<Quad*>(queries + own * query_pitch + first + 64 * n) =
          to_halves(Floats::of([&](int i) { return q[n].lane[i] * a.scale; }));
    }
  }
  // Keys past the last repeat it, and get no weight.
  auto fetch = [&](int offset, int slab) {
    fetch_cells(cells, offset + cell_bytes(a.format, slab),
                cell_bytes(a.format, smaller(kWidestHead, padded - slab)), tile, pitch);
  };
  auto widen = [&](int offset, int slab) {
    widen_cells(a.format, cells, offset + cell_bytes(a.format, slab),
                smaller(kWidestHead, padded - slab) / 32, tile, pitch);
  };
  auto cell_at = [&](int nth) { return a.visible_key(row, index, key_head, nth); };
  Tile sums[kTiles] = {};
  const bool has_sink = a.sinks && begin == 0 && own < heads;
  float top = has_sink ? a.sinks[first_head + own] : -INFINITY, total = has_sink && part == 0;
  const uint8_t* next_cell = cell_at(smaller(begin + threadIdx.x % kKeys, end - 1));
  for (int first = begin; first < end; first += kKeys) {
    const int count = smaller(kKeys, end - first);
    if (threadIdx.x < kKeys) cells[threadIdx.x] = next_cell;
    __syncthreads();
    next_cell = cell_at(smaller(first + kKeys + threadIdx.x % kKeys, end - 1));
    Tile products = {};
    // The first slab comes last, and so stays for a latent's values.
    for (int slab = kWide ? (padded - 1) / kWidestHead * kWidestHead : 0; slab >= 0; slab -= kWidestHead) {
      fetch(0, slab);
      widen(0, slab);
      __syncthreads();
      STRATA_UNROLL_BY(2) for (int i = 0; i < smaller(kWidestHead, padded - slab); i += 16) {
        products.add(load_rows(queries + slab + i, query_pitch),
                     load_rows(tile + 16 * wave * pitch + i, pitch));
      }
      if (slab) __syncthreads();
    }
    STRATA_UNROLL for (int i = 0; i < kSums; ++i) scores[Tile::row(i)][16 * wave + Tile::column(i)] =
        products.sum[i];
    __syncthreads();
    if (!kWide || a.v.width) fetch(a.to_values(), 0);

    const Floats s =
        Floats::of([&](int n) { return 8 * part + n < count ? scores[own][8 * part + n] : -INFINITY; });
    float highest = top;
    STRATA_UNROLL for (int n = 0; n < 8; ++n) highest = fmaxf(highest, s.lane[n]);
    STRATA_UNROLL for (int mask = 1; mask < 8; mask *= 2) highest =
        fmaxf(highest, shuffle_xor(highest, mask));
    const Floats w = Floats::of([&](int n) { return __expf(s.lane[n] - highest); });
    const float fade = __expf(top - highest);
    total *= fade;
    top = highest;
    STRATA_UNROLL for (int n = 0; n < 8; ++n) total += w.lane[n];
    weights[own][part] = to_halves(w);
    if (part == 0) fades[own] = fade;
    if (!kWide || a.v.width) widen(a.to_values(), 0);
    __syncthreads();
    STRATA_UNROLL for (int slab = 0; slab < kTiles / kSlabTiles * kWidestHead; slab += kWidestHead) {
      if (slab && slab < a.value_width) {
        __syncthreads();
        fetch(a.to_values(), slab);
        widen(a.to_values(), slab);
        __syncthreads();
      }
      STRATA_UNROLL for (int n = 0; n < kSlabTiles; ++n) {
        const int t = slab / kWidestHead * kSlabTiles + n, column = 16 * (n * kWaves + wave);
        if (slab + column >= a.value_width) continue;
        STRATA_UNROLL for (int i = 0; i < kSums; ++i) sums[t].sum[i] *= fades[Tile::row(i)];
        STRATA_UNROLL for (int j = 0; j < kKeys; j += 16) {
          sums[t].add(load_rows(reinterpret_cast<const Half*>(weights) + j, kKeys + 8),
                      load_columns(tile + j * pitch + column, pinned(pitch)));
          sums[t].sum[0] = pinned(sums[t].sum[0]);
        }
      }
    }
  }

  auto partial = [&](int head) {
    return partials +
           ((size_t(index) * a.heads + first_head + head) * kSplits + blockIdx.z) * (a.value_width + 2);
  };
  total = warp_sum(total, 8);
  __syncthreads();
  if (part == 0) fades[own] = 1 / total;
  if (partials && part == 0 && own < heads) {
    partial(own)[a.value_width] = top;
    partial(own)[a.value_width + 1] = total;
  }
  // The sums meet in the tile's place, so that they leave in whole lines.
  float* const results = reinterpret_cast<float*>(tile);
  const int result_pitch = round_up(a.value_width, 16) + 8;
  STRATA_UNROLL for (int t = 0; t < kTiles; ++t) {
    const int column = 16 * (t * kWaves + wave);
    if (column >= a.value_width) break;
    STRATA_UNROLL for (int n = 0; n < kSums; ++n)
        results[Tile::row(n) * result_pitch + column + Tile::column(n)] = sums[t].sum[n];
  }
  __syncthreads();
  STRATA_UNROLL_BY(1) for (int head = threadIdx.x / 32; head < heads; head += kWarps) {
    const float* const from = results + head * result_pitch;
    STRATA_UNROLL_BY(1) for (int first = threadIdx.x % 32; first < a.value_width; first += 4 * 32) {
      float gains[4];
      STRATA_UNROLL for (int n = 0; n < 4; ++n) gains[n] =
          partials
              ? 1
              : fades[head] * a.gain(index, first_head + head, smaller(first + 32 * n, a.value_width - 1));
      float* const to = partials ? partial(head) : a.out[index] + (first_head + head) * a.value_width;
      STRATA_UNROLL for (int n = 0; n < 4; ++n) {
        if (first + 32 * n < a.value_width) to[first + 32 * n] = from[first + 32 * n] * gains[n];
      }
    }
  }
}

// Block (row, head), and a thread for each of the head's values.
__global__ void merge(Attention a, const Row* rows, const float* partials) {
  __shared__ float tops[kSplits], totals[kSplits];
  const int splits = divide_up(a.visible(rows[blockIdx.x]), split_keys(a, rows[blockIdx.x], kSplits)),
            stride = a.value_width + 2;
  partials += (size_t(blockIdx.x) * a.heads + blockIdx.y) * kSplits * stride;
  await_inputs();
  for (int s = threadIdx.x; s < splits; s += blockDim.x) {
    tops[s] = partials[s * stride + a.value_width];
    totals[s] = partials[s * stride + a.value_width + 1];
  }
  __syncthreads();
  if (int(threadIdx.x) >= a.value_width) return;
  float top = tops[0], total = 0, sum = 0;
  for (int s = 1; s < splits; ++s) top = fmaxf(top, tops[s]);
  STRATA_UNROLL_BY(8) for (int s = 0; s < splits; ++s) {
    const float share = __expf(tops[s] - top);
    total = fmaf(share, totals[s], total);
    sum = fmaf(share, partials[s * stride + threadIdx.x], sum);
  }
  a.finish(blockIdx.x, blockIdx.y, threadIdx.x, sum / total);
}

// In plain floats, should attend() fail its self-test. Block (row, head) is a warp, which takes a key at a
// time.
__global__ void __launch_bounds__(32) attend_plainly(Attention a, Batch batch) {
  const int index = blockIdx.x, head = blockIdx.y, lane = threadIdx.x;
  const Row row = batch.rows[index];
  await_inputs();
  if (batch.signals->halted) return;
  auto read = [&](const uint8_t* cell, int i) {
    if (a.format == STRATA_F16) return load_half(cell + 2 * i);
    return load_half(cell + i / 32 * 34) * float(int8_t(cell[i / 32 * 34 + 2 + i % 32]));
  };
  float sums[kWidestLatentValue / 32] = {}, top = a.sinks ? a.sinks[head] : -INFINITY,
                                  total = a.sinks != nullptr;
  for (int nth = 0, count = a.visible(row); nth < count; ++nth) {
    const uint8_t* key = a.visible_key(row, index, head / (a.heads / a.key_heads), nth);
    float score = 0;
    for (int i = lane; i < a.width; i += 32)
      score = fmaf(a.q[index][head * a.width + i], read(key, i), score);
    score = a.scale * warp_sum(score);
    const float highest = fmaxf(top, score), fade = expf(top - highest), weight = expf(score - highest);
    total = fmaf(total, fade, weight);
    top = highest;
    STRATA_UNROLL for (int n = 0; n < kWidestLatentValue / 32; ++n) {
      if (32 * n + lane < a.value_width)
        sums[n] = fmaf(weight, read(key + a.to_values(), 32 * n + lane), sums[n] * fade);
    }
  }
  STRATA_UNROLL for (int n = 0; n < kWidestLatentValue / 32; ++n) {
    if (32 * n + lane < a.value_width) a.finish(index, head, 32 * n + lane, sums[n] / total);
  }
}

}  // namespace

Attention attention_of(const strata_op& op, const Loader& loader) {
  return {op.in[0],
          op.in[1],
          op.in[2],
          op.in[3],
          op.in[4],
          op.out,
          int(op.heads),
          int(op.key_heads),
          int(op.in[1].width / op.key_heads),
          int(op.heads ? op.out.width / op.heads : 0),
          int(op.step),
          op.cache,
          op.scale,
          op.state_offset,
          int(op.window),
          loader.widen(op.weights[0]),
          int(op.heads ? op.in[4].width / op.heads : 0)};
}

void attend_to_stored(Step& step, const Attention& a) {
  if (!a.out.width) return;
  if (step.gpu.choices.plain_attention)
    return step.launch(attend_plainly, dim3(step.rows, a.heads), 32, 0, a, step.batch);
  const int tiles = a.key_heads * divide_up(a.heads / a.key_heads, 16), decoded = step.decode_rows;
  const int padded = round_up(a.width, 32);
  const size_t shared = (16 * (padded + 8) + kKeys * (smaller(padded, kWidestHead) + 8)) * sizeof(Half);
  const auto kernel = a.v.width && a.width <= kWidestHead ? attend<false> : attend<true>;
  float* partials = step.allocate<float>(size_t(decoded) * a.heads * kSplits * (a.value_width + 2));
  step.launch(kernel, dim3(decoded, tiles, kSplits), kWaves * step.gpu.wave_lanes, shared, a, step.batch, 0,
              partials);
  step.launch(merge, dim3(decoded, a.heads), round_up(a.value_width, 32), 0, a, step.batch.rows, partials);
  step.launch(kernel, dim3(step.rows - decoded, tiles), kWaves * step.gpu.wave_lanes, shared, a, step.batch,
              decoded, nullptr);
}

Runner prepare_attend(const strata_op& op, const Loader& loader) {
  return [a = attention_of(op, loader)](Step& step) {
    step.launch(store, dim3(step.rows, a.key_heads),
                32 * (a.v.width ? 2 : 1) * divide_up(a.width, kWidestHead), 0, a, step.batch.rows);
    attend_to_stored(step, a);
  };
}

}  // namespace strata::gpu
