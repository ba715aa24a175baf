// The product of a dense matrix with very many prompt rows on int8 tensor cores. It has the bits of
// matmul_bytes.cu.
//
// The matrix is unpacked once beforehand, to its codes and scales. The product is then left with the
// scaling, and needs half the registers.
#include "gpu/byte_rows.h"

namespace strata::gpu {

#if defined(STRATA_BYTE_TILES)

namespace {

constexpr int kBands = 4, kTokens = kBytePanelTokens, kOwnTokens = 64;
constexpr int kThreads = 32 * kBands * (kTokens / kOwnTokens);
constexpr int kNeighbours = 8;  // so many panels run side by side, and read the same weights

// A group of a band of 32 rows, as the lanes of a warp take it.
struct alignas(16) BandGroup {
  Quad codes[2][32];
  Quad factors[4][kByteRows / 4];  // the scales of the halves, and then their minimums
};

// 64 columns of a block's rows and tokens.
struct Stage {
  BandGroup weights[kBands][2];
  InputPair tokens[kTokens];
};

// Block (eight groups, kBands bands, one of those). The result is in the order of y, pairs of groups and
// bands.
__global__ void __launch_bounds__(8 * kByteRows) unpack_bands(Product p, BandGroup* unpacked) {
  const Matrix m = p.matrix_of(blockIdx.y);
  const int group = 8 * blockIdx.x + threadIdx.x % 8, band = blockIdx.z, pairs = divide_up(p.columns, kPair);
  const int row = ((blockIdx.y - m.first_block) * kBands + band) * kByteRows + threadIdx.x / 8;
  Group w = {};
  quant::with_format(m.format, [&]<class F>(F) {
    if constexpr (quant::IsQuantized<F>) {
      if (row < m.rows && 32 * group < p.columns)
        w = unpack_signed<F>(m.data + size_t(row) * m.row_bytes, group);
    }
  });
  await_inputs();
  if (group >= 2 * pairs) return;
  const int quad = row % kByteRows / 4, within = row % 4;
  BandGroup& to = unpacked[((size_t(blockIdx.y) * pairs + group / 2) * kBands + band) * 2 + group % 2];
  STRATA_UNROLL for (int n = 0; n < 8; ++n) to.codes[within / 2][4 * quad + n % 4]
      .word[n / 4 * 2 + within % 2] = w.codes.word[n];
  STRATA_UNROLL for (int h = 0; h < 2; ++h) {
    to.factors[h][quad].word[within] = bits_as<uint32_t>(w.scale[h]);
    to.factors[2 + h][quad].word[within] = bits_as<uint32_t>(w.minimum[h]);
  }
}

template <class S>
STRATA_INLINE Dealt own_share(const BandGroup& group) {
  const int lane = threadIdx.x % 32;
  Dealt dealt = {{bits_as<ByteOperand>(group.codes[0][lane]), bits_as<ByteOperand>(group.codes[1][lane])},
                 {}};
  STRATA_UNROLL for (int h = 0; h <= S::kHalves; ++h) {
    const Quad scales = group.factors[h][lane / 4],
               minimums = S::kMinimum ? group.factors[2 + h][lane / 4] : Quad{};
    STRATA_UNROLL for (int row = 0; row < 4; ++row) {
      dealt.factors[row].scale[h] = bits_as<float>(scales.word[row]);
      dealt.factors[row].minimum[h] = bits_as<float>(minimums.word[row]);
    }
  }
  return dealt;
}

// Both start on a line of the cache. Gathering the tokens from rows would take a tenth longer in all.
template <class T>
STRATA_INLINE void copy_whole(T& to, const void* from) {
  uint8_t* const own_to = reinterpret_cast<uint8_t*>(&to) + 16 * threadIdx.x;
  const uint8_t* const own_from = static_cast<const uint8_t*>(from) + 16 * threadIdx.x;
  STRATA_UNROLL for (unsigned at = 0; at < sizeof to; at += 16 * kThreads) {
    if (at + 16 * kThreads <= sizeof to || at + 16 * threadIdx.x < sizeof to)
      copy_to_shared(own_to + at, own_from + at);
  }
}

// Block (panel, rows, further panels).
__global__ void __launch_bounds__(kThreads, 2)
    matmul_unpacked(Product p, const BandGroup* unpacked, Rounded x, const Signals* signals) {
  Stage* const stages = reinterpret_cast<Stage*>(shared_memory());
  const int first = (blockIdx.z * gridDim.x + blockIdx.x) * kTokens, pairs = divide_up(p.columns, kPair);
  await_inputs();
  if (first >= x.count || signals->halted) return;

  const BandGroup* const weights = unpacked + size_t(blockIdx.y) * pairs * (2 * kBands);
  const InputPair* const tokens = reinterpret_cast<const InputPair*>(x[first]);
  auto fetch = [&](unsigned pair) {
    copy_whole(stages[pair % 2].weights, weights + pair * (2 * kBands));
    copy_whole(stages[pair % 2].tokens, tokens + pair * kTokens);
  };
  fetch(0);

  const int band = threadIdx.x / 32 % kBands, own_first = threadIdx.x / (32 * kBands) * kOwnTokens;
  // Each scaling has sums of its own, or the one that lacks registers would make all of them spill.
  with_scaling(p.matrix_of(blockIdx.y).format, [&]<class S>(S) {
    OctetSums sums[kOwnTokens / 8] = {};
    STRATA_UNROLL_BY(1) for (unsigned pair = 0; int(pair) < pairs; ++pair) {
      await_copies();
      __syncthreads();  // this stage has landed, and everyone has left the other
      if (int(pair) + 1 < pairs) fetch(pair + 1);
      const Stage& stage = stages[pair % 2];
      const Dealt dealt[2] = {own_share<S>(stage.weights[band][0]), own_share<S>(stage.weights[band][1])};
      STRATA_UNROLL for (int n = 0; n < kOwnTokens / 8; ++n) {
        const Octet octet = Octet::of([&](int token) { return stage.tokens + own_first + 8 * n + token; });
        STRATA_UNROLL for (int g = 0; g < 2; ++g) dealt[g].add_to<S>(sums[n], octet, g);
      }
    }
    const Matrix m = p.matrix_of(blockIdx.y);
    const int row = ((blockIdx.y - m.first_block) * kBands + band) * kByteRows + ByteRows::first_row();
    STRATA_UNROLL for (int n = 0; n < kOwnTokens / 4; ++n) {
      const int i = first + own_first + n / 2 * 8 + ByteRows::token(n % 2);
      if (i < x.count)
        p.emit_run(p.out[x.first + i] + m.first_column + row, m.rows - row, p.gain_of(x.first + i),
                   sums[n / 2][n % 2]);
    }
  });
}

}  // namespace

size_t unpacked_bytes(Product p) {
  return size_t(p.deal_blocks(kBands * kByteRows)) * divide_up(p.columns, kPair) * sizeof(Stage::weights);
}

void multiply_unpacked(Step& step, Product p, const Rounded& x) {
  auto* const unpacked = reinterpret_cast<BandGroup*>(step.allocate<uint8_t>(unpacked_bytes(p)));
  const int blocks = p.deal_blocks(kBands * kByteRows), panels = divide_up(x.count, kTokens);
  step.launch(unpack_bands, dim3(divide_up(p.columns, 8 * 32), blocks, kBands), 8 * kByteRows, 0, p,
              unpacked);
  const int rounds = divide_up(panels, kNeighbours);
  step.launch(matmul_unpacked, dim3(divide_up(panels, rounds), blocks, rounds), kThreads, 2 * sizeof(Stage),
              p, unpacked, x, step.batch.signals);
}

#else

size_t unpacked_bytes(Product) { return 0; }
void multiply_unpacked(Step&, Product, const Rounded&) {}

#endif

}  // namespace strata::gpu
