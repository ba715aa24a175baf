// SELECT: sparse attention's choice of blocks.
#include "gpu/cells.h"

namespace strata::gpu {
namespace {

constexpr int kThreads = 256, kBlockKeys = 512;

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
        total = fmaf(share, fmaxf(wave_sum(dots[h], 4), 0.0f), total);
      }
    }
    const uint32_t bits = bits_as<uint32_t>(total);
    if (index < end && threadIdx.x % 4 == 0)
      scores[blockIdx.x * stride + index] = bits >> 31 ? ~bits : bits | 1u << 31;
  }
}

// A block finds its row's lowest kept score a byte at a time, since score() writes them to sort as
// integers. It then writes the best blocks in rising order; of equal scores, the earlier block wins.
__global__ void choose(Select s, const Row* rows, int first_row, const uint32_t* scores, size_t stride) {
  __shared__ int counts[256], found[2];
  const int count = s.complete(rows[first_row + blockIdx.x]);
  float* out = s.out[first_row + blockIdx.x];
  scores += blockIdx.x * stride;
  await_inputs();
  if (count <= s.out.width) {
    for (int i = threadIdx.x; i < s.out.width; i += kThreads) out[i] = i < count ? float(i) : -1;
    return;
  }
  uint32_t lowest = 0;
  int ties = s.out.width;  // how many to keep of the scores that begin as `lowest` does
  for (int shift = 24; shift >= 0; shift -= 8) {
    counts[threadIdx.x] = 0;
    __syncthreads();
    for (int i = threadIdx.x; i < count; i += kThreads) {
      if ((scores[i] ^ lowest) >> shift < 256) atomicAdd(&counts[255 - (scores[i] >> shift & 255)], 1);
    }
    __syncthreads();
    const int own = counts[threadIdx.x], above = sum_before(own);
    if (above < ties && ties <= above + own) found[0] = 255 - threadIdx.x, found[1] = ties - above;
    __syncthreads();
    lowest |= uint32_t(found[0]) << shift, ties = found[1];
  }
  const int each = divide_up(count, kThreads), begin = threadIdx.x * each, end = smaller(count, begin + each);
  int better = 0, equal = 0;
  for (int i = begin; i < end; ++i) better += scores[i] > lowest, equal += scores[i] == lowest;
  better = sum_before(better), equal = sum_before(equal);
  out += better + smaller(equal, ties);
  for (int i = begin; i < end; ++i) {
    if (scores[i] > lowest || (scores[i] == lowest && equal++ < ties)) *out++ = float(i);
  }
}

}  // namespace

Runner prepare_select(const strata_op& op, Loader&) {
  const Select s{op.in[0],      op.in[1],     op.in[2], op.out,
                 int(op.heads), int(op.step), op.cache, op.state_offset};
  return [s](Step& step) {
    step.launch(store, step.rows, 32, 0, s, step.batch.rows);
    if (!s.out.width) return;
    // Some rows at a time: at long contexts, the scores of a whole chunk would take a gigabyte.
    const int most = step.longest / s.block + 1,
              together = std::min(step.rows, std::max(1, (1 << 25) / most));
    const int each = step.rows > 64 ? kBlockKeys : std::max(kThreads / 4, round_up(most / 256, kThreads / 4));
    uint32_t* scores = step.allocate<uint32_t>(size_t(together) * most);
    const size_t shared = round_up(s.heads, 4) * round_up(s.keys.width, 32) * sizeof(float);
    for (int first = 0; first < step.rows; first += together) {
      const int rows = std::min(together, step.rows - first);
      if (most > s.out.width + 1) {
        step.launch(score, dim3(rows, divide_up(most, each)), kThreads, shared, s, step.batch.rows, first,
                    each, scores, most);
      }
      step.launch(choose, rows, kThreads, 0, s, step.batch.rows, first, scores, most);
    }
  };
}

}  // namespace strata::gpu
