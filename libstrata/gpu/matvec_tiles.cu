// The product for decode rows and a small matrix of floats, where the inputs outweigh the weights.
//
// Each wave holds one piece of 16 rows by kDepth columns in registers before its inputs are ready, and
// multiplies it by eight tokens at a time on the matrix unit. A row that is too long for one block is split
// among several, and the last to finish adds their parts in a fixed order.
#include "gpu/product.h"
#include "gpu/vendor/intake.h"
#include "gpu/vendor/tile.h"
#include "quant/decode.h"

namespace strata::gpu {
namespace {

constexpr int kWaves = 8, kTokens = 8;
constexpr size_t kMostWeights = 4 << 20;

// Own group n of a piece that has `columns` left. Both operands come from here, so a group may be any 32
// columns: it is eight of every 32, with which neighbouring lanes read neighbouring memory.
template <class F>
STRATA_INLINE void narrow_group(const uint8_t* piece, int n, int columns, bool once, uint32_t (&words)[16]) {
  constexpr int kQuads = F::kBytes / 2;  // of eight columns
  const Quad* from = reinterpret_cast<const Quad*>(piece) + own_group(n) * kQuads;
  Quad raw[4 * kQuads] = {};
  STRATA_UNROLL for (int i = 0; i < 4 * kQuads; ++i) {
    const Quad* at = from + i / kQuads * 4 * kQuads + i % kQuads;
    if (32 * (i / kQuads) < columns) raw[i] = once ? read_once(at) : *at;
  }
  STRATA_UNROLL for (int i = 0; i < 4; ++i) {
    const Quad halves = to_halves(Floats::of([&](int n) {
      if constexpr (F::kBytes == 4) return bits_as<float>(raw[2 * i + n / 4].word[n % 4]);
      const uint32_t word = raw[i].word[n / 2];
      if (std::is_same_v<F, quant::BF16>) return bits_as<float>(n % 2 ? word & 0xffff0000 : word << 16);
      return float(bits_as<Half>(uint16_t(word >> n % 2 * 16)));
    }));
    STRATA_UNROLL for (int n = 0; n < 4; ++n) words[4 * i + n] = halves.word[n];
  }
}

// Block (tiles of rows, part of the columns). `deep` waves lie side by side along a row.
__global__ void __launch_bounds__(kWaves* kWaveLanes, kWaveLanes == 32 ? 3 : 1)
    matvec_tiles(Product p, int tokens, int deep, float* parts, Signals* signals) {
  __shared__ float sums[kWaves][kTokens][16];
  __shared__ bool is_last;
  const Matrix m = p.matrix_of(blockIdx.x);
  const int wave = wave_index(), rows = blockDim.x / kWaveLanes / deep * 16,
            top = (blockIdx.x - m.first_block) * rows;
  const int left = (blockIdx.y * deep + wave % deep) * kDepth, streams = p.stream_count(m);
  OwnGroups weights;
  quant::with_format(m.format, [&]<class F>(F) {
    if constexpr (!quant::IsQuantized<F>) {
      STRATA_UNROLL for (int n = 0; n < kOwnGroups; ++n) {
        const int row = smaller(top + wave / deep * 16 + own_row(n), m.rows - 1);
        const int index = streams > 1 ? row % streams * p.out.part_stride + row / streams : row;
        narrow_group<F>(m.data + size_t(index) * m.row_bytes + left * F::kBytes, n, p.columns - left, true,
                        weights[n]);
      }
    }
  });
  STRATA_UNROLL for (int i = 0; i < 2; ++i) warm(p.ahead[i].data, p.ahead[i].bytes);
  await_inputs(true);

  auto each_result = [&](int count, auto visit) {
    const int each = rows / streams;
    for (int i = threadIdx.x; i < count * each; i += blockDim.x) {
      if (top + i % each * streams < m.rows) visit(i / each, i % each * streams);
    }
  };
  auto part = [&](int y, int token, int row) {
    return parts + ((blockIdx.x * gridDim.y + y) * tokens + token) * 16 + row;
  };
  for (int first = 0; first < tokens; first += kTokens) {
    const int count = smaller(kTokens, tokens - first);
    OwnGroups inputs;
    STRATA_UNROLL for (int n = 0; n < kOwnGroups; ++n) {
      const float* piece = p.in.data + (first + own_row(n)) * p.in.row_stride + left;
      const bool real = own_row(n) < kTokens && own_row(n) < count;
      narrow_group<quant::F32>(reinterpret_cast<const uint8_t*>(piece), n, real ? p.columns - left : 0, false,
                               inputs[n]);
    }
    Tile tile = {};
    STRATA_UNROLL for (int k = 0; k < kDepth / 16; ++k)
        tile.add(own_operand(weights, k), own_operand(inputs, k));
    if (first) __syncthreads();
    STRATA_UNROLL for (int i = 0; i < kSums; ++i) {
      if (Tile::column(i) < kTokens) sums[wave][Tile::column(i)][Tile::row(i)] = tile.sum[i];
    }
    __syncthreads();
    each_result(count, [&](int t, int row) {
      auto result = [&](int s) {
        float total = 0;
        for (int i = 0; i < deep; ++i) total += sums[row / 16 * deep + i][t][row % 16 + s];
        return total;
      };
      gridDim.y > 1 ? void(*part(blockIdx.y, first + t, row) = result(0))
                    : p.finish(m, first + t, top + row, result);
    });
  }
  if (gridDim.y == 1) return;

  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence();
    if ((is_last = atomicAdd(&signals->parts_done[blockIdx.x], 1u) == gridDim.y - 1))
      signals->parts_done[blockIdx.x] = 0;
    __threadfence();
  }
  __syncthreads();
  if (!is_last) return;
  each_result(tokens, [&](int token, int row) {
    float total = 0;
    for (int first = 0; first < int(gridDim.y); first += 12) {
      float found[12];
      STRATA_UNROLL for (int n = 0; n < 12; ++n) found[n] =
          *static_cast<volatile float*>(part(smaller(first + n, gridDim.y - 1), token, row));
      STRATA_UNROLL for (int n = 0; n < 12; ++n) total += first + n < int(gridDim.y) ? found[n] : 0.0f;
    }
    p.finish(m, token, top + row, [&](int) { return total; });
  });
}

}  // namespace

bool multiply_in_tiles(Step& step, Product p) {
  const std::span matrices(p.matrices, p.matrix_count);
  const int pieces = divide_up(p.columns, kDepth), splits = divide_up(pieces, kWaves),
            deep = divide_up(pieces, splits);
  const int tall = splits > 1 ? 1 : kWaves / deep;
  size_t weights = 0;
  int blocks = 0;
  for (Matrix& m : matrices) {
    if (quant::is_quantized(m.format) || reinterpret_cast<uintptr_t>(m.data) % 16) return false;
    m.first_block = std::exchange(blocks, blocks + divide_up(m.rows, 16 * tall));
    weights += size_t(m.rows) * p.columns;
  }
  if (p.routes || p.swiglu || p.in.per_row > 1 || !p.in.is_aligned() || p.columns % 32 ||
      weights > kMostWeights || (splits > 1 && blocks > kMostSplitBlocks) ||
      (p.streams.width && (splits > 1 || 16 % p.stream_count(matrices[0]))))
    return false;
  float* parts = step.allocate<float>(splits > 1 ? blocks * splits * step.decode_rows * 16 : 0);
  step.launch(matvec_tiles, dim3(blocks, splits), tall * deep * step.gpu.wave_lanes, 0, p, step.decode_rows,
              deep, parts, step.batch.signals);
  return true;
}

}  // namespace strata::gpu
