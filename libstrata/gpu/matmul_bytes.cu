// The product for prompt rows on int8 tensor cores, straight from the quantized blocks. A GeForce multiplies
// bytes four times as fast as halves that it sums in floats.
//
// Each warp has 32 rows of its own. The block shares a panel of up to kTokens tokens, 64 columns at a time.
#include "gpu/byte_rows.h"

namespace strata::gpu {

#if defined(STRATA_BYTE_TILES)

namespace {

constexpr int kTokens = kBytePanelTokens, kFewestWarps = 4, kMostWarps = 8;
constexpr int kPairQuads = sizeof(InputPair) / sizeof(Quad);
constexpr int kFixedBytes = kTokens * (2 * sizeof(InputPair) + sizeof(Token));
// These many visits run side by side, so that their weights come from memory once.
constexpr int kNeighbours = 8;

// Block (visit, rows, part of the columns and further visits).
__global__ void __launch_bounds__(32 * kMostWarps)
    matmul_bytes(Product p, Stretches stretches, Rounded x, Schedule schedule, Split split,
                 const Signals* signals) {
  auto* const panels = reinterpret_cast<InputPair(*)[kTokens]>(shared_memory());
  Token* const tokens = reinterpret_cast<Token*>(panels + 2);
  const int part = blockIdx.z % split.parts, index = blockIdx.z / split.parts * gridDim.x + blockIdx.x;
  await_inputs();
  if (index >= schedule.visit_count) return;
  const BlockTokens<kTokens> visit(p, x, schedule, index);
  if (visit.count == 0 || signals->halted) return;

  const Matrix m = p.matrix_of(blockIdx.y);
  const Stretch stretch = stretches.of(m);
  const int warp = threadIdx.x / 32,
            top = ((blockIdx.y - m.first_block) * (blockDim.x / 32) + warp) * kByteRows;
  const ByteRows rows(p.routes ? p.routes[visit[0]].matrices[m.slot] : m.data, m, top, stretch,
                      shared_memory() + kFixedBytes + warp * byte_rows_bytes(stretch.pitch));
  const int begin = part * split.columns, end = smaller(p.columns, begin + split.columns);
  if (top < m.rows) rows.fetch(begin);
  visit.describe(p, x, tokens, part * split.out_floats);
  __syncthreads();

  constexpr int kCopies = kTokens * kPairQuads / (32 * kFewestWarps);
  const Quad* const inputs = reinterpret_cast<const Quad*>(x.data);
  uint32_t sources[kCopies];
  STRATA_UNROLL for (int n = 0; n < kCopies; ++n) {
    const int i = threadIdx.x + n * blockDim.x;
    sources[n] = reinterpret_cast<const Quad*>(tokens[smaller(i / kPairQuads, visit.count - 1)].in) - inputs +
                 i % kPairQuads;
  }
  auto fetch_tokens = [&](unsigned pair) {
    STRATA_UNROLL for (int n = 0; n < kCopies; ++n) {
      const int i = threadIdx.x + n * blockDim.x;
      if (i < visit.count * kPairQuads)
        copy_to_shared(reinterpret_cast<Quad*>(panels[pair % 2]) + i,
                       inputs + (sources[n] + pair * kPairQuads));
    }
  };
  fetch_tokens(begin / kPair);

  OctetSums sums[kTokens / 8] = {};
  with_scaling(m.format, [&]<class S>(S) {
    Unit unit = {};
    STRATA_UNROLL_BY(1) for (unsigned pair = begin / kPair; int(pair * kPair) < end; ++pair) {
      await_copies();
      __syncthreads();  // this panel has landed, and everyone has left the other
      if (int((pair + 1) * kPair) < end) fetch_tokens(pair + 1);
      if (top >= m.rows) continue;
      if (pair % 2 == 0) {
        if (rows.unpack<S>(pair * kPair, end, unit)) rows.fetch(pair * kPair + kUnit);
      } else {  // so that the products below are compiled once
        unit[0] = unit[2];
        unit[1] = unit[3];
      }
      auto octet = [&](int n) {
        return Octet::of([&](int token) { return panels[pair % 2] + 8 * n + token; });
      };
      rows.multiply<S>(unit, visit.count, octet, sums);
    }
  });

  const int row = top + ByteRows::first_row();
  STRATA_UNROLL for (int n = 0; n < kTokens / 4; ++n) {
    const int i = n / 2 * 8 + ByteRows::token(n % 2);
    if (i < visit.count)
      p.emit_run(tokens[i].out + m.first_column + row, m.rows - row, tokens[i].gain, sums[n / 2][n % 2]);
  }
}

}  // namespace

void multiply_bytes(Step& step, Product p, const Rounded& x, const Schedule& schedule) {
  const Stretches stretches(p, kUnit);
  auto bytes_for = [&](int warps) {
    return size_t(kFixedBytes + warps * byte_rows_bytes(stretches.widest_pitch));
  };
  // Two short blocks hide each other's start and end. Where they do not fit, a tall one has the warps.
  const size_t room = step.gpu.shared_bytes;
  const int warps =
      2 * bytes_for(kFewestWarps) > room && bytes_for(kMostWarps) <= room ? kMostWarps : kFewestWarps;
  const int blocks = p.deal_blocks(warps * kByteRows), visits = schedule.visit_count;
  const SplitProduct split(step, p, x.first, x.count,
                           kMostWarps * step.gpu.processors / (warps * blocks * visits));
  const int rounds = divide_up(visits, kNeighbours);
  step.launch(matmul_bytes, dim3(divide_up(visits, rounds), blocks, rounds * split.split.parts), 32 * warps,
              bytes_for(warps), split.partial, stretches, x, schedule, split.split, step.batch.signals);
  split.add_parts(step);
}

#else

void multiply_bytes(Step&, Product, const Rounded&, const Schedule&) {}

#endif

}  // namespace strata::gpu
