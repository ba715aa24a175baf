// The product for several decode rows on int8 tensor cores. It has the bits of matvec.cu, so a row's result
// does not depend on how many there are.
//
// A block takes 32 rows, and 8 or 32 tokens. Each warp takes one part of the columns (matmul.h).
#include "gpu/byte_rows.h"
#include "gpu/float_rows.h"
#include "gpu/vendor/intake.h"

namespace strata::gpu {

#if defined(STRATA_BYTE_TILES)

namespace {

constexpr int kMostOctets = 4;
// For whose registers a processor has room: in wide blocks, which also bounds any block, and in narrow ones.
constexpr int kMostWarps = 12, kUsualWarps = 16, kCrowdedWarps = 20;

// Block (tokens, rows). The bounds are more than a block has, so that several fit on a processor. A wide one
// spills for that, and is still a tenth faster.
template <int kOctets, int kWarps>
__global__ void __launch_bounds__(32 * kWarps)
    matvec_bytes(Product p, Stretches stretches, Rounded x, int part_columns) {
  constexpr int kTokens = 8 * kOctets;
  const int first = blockIdx.x * kTokens, count = smaller(kTokens, x.count - first);
  const Matrix m = p.matrix_of(blockIdx.y);
  if (!quant::is_quantized(m.format))
    return multiply_float_rows<kOctets>(p, m, m.data, blockIdx.y - m.first_block, count,
                                        [&](int i) { return first + i; });

  const Stretch stretch = stretches.of(m);
  const int top = (blockIdx.y - m.first_block) * kByteRows, warp_bytes = byte_rows_bytes(stretch.pitch);
  const int part = threadIdx.x / 32;
  const int begin = part * part_columns, end = smaller(p.columns, begin + part_columns);
  const ByteRows rows(m.data, m, top, stretch, shared_memory() + part * warp_bytes);
  rows.fetch_by_lines(begin);
  if (part_columns > stretch.columns && blockIdx.x == 0 && part == 0)
    warm_stretch(m.data + size_t(top) * m.row_bytes, smaller(kByteRows, m.rows - top) * m.row_bytes);

  const int lane = threadIdx.x % 32;
  auto row_of = [&](int token) {
    return reinterpret_cast<const InputPair*>(x[first + smaller(token, count - 1)]);
  };
  OctetSums totals[kOctets] = {};
  with_scaling(m.format, [&]<class S>(S) {
    STRATA_UNROLL_BY(1) for (int column = begin; column < end; column += kUnit) {
      auto load_octet = [&](int i, int n) {
        return Octet::of([&](int token) { return row_of(8 * n + token) + unsigned(column) / kPair + i; });
      };
      Octet firsts[2];
      auto load_firsts = [&] { STRATA_UNROLL for (int i = 0; i < 2; ++i) firsts[i] = load_octet(i, 0); };
      // Inputs arrive during the unpacking, except that the first unit is unpacked before they are ready.
      const bool is_early = kStartsEarly && column == begin;
      if (!is_early) load_firsts();
      await_copies();
      warp_sync();
      Unit unit = {};
      if (rows.unpack<S>(column, end, unit)) rows.fetch_by_lines(column + kUnit);
      if (is_early) {
        await_inputs(true);
        load_firsts();
      }
      if (column == begin) warm(p.ahead);  // at the end, it would hold up the block's own last loads
      OctetSums sums[kOctets] = {};
      STRATA_UNROLL for (int i = 0; i < 2; ++i) rows.multiply<S>(
          unit + 2 * i, kTokens, [&](int n) { return n ? load_octet(i, n) : firsts[i]; }, sums);
      STRATA_UNROLL for (int i = 0; i < 8 * kOctets; ++i) totals[i / 8][i / 4 % 2][i % 4] +=
          sums[i / 8][i / 4 % 2][i % 4];
    }
  });

  auto sum_of = [&](int part, int token, int row) -> float& {
    return reinterpret_cast<float*>(shared_memory() + part * warp_bytes)[token * kByteRows + row];
  };
  warp_sync();
  STRATA_UNROLL for (int i = 0; i < 8 * kOctets; ++i)
      sum_of(part, ByteRows::token(i / 4), ByteRows::first_row() + i % 4) = totals[i / 8][i / 4 % 2][i % 4];
  __syncthreads();
  const int parts = blockDim.x / 32;
  for (int token = part; token < count && top + lane < m.rows; token += parts) {
    const Floats s = Floats::of([&](int i) {
      return (i < parts ? sum_of(i, token, lane) : 0.0f) +
             (i + 8 < parts ? sum_of(i + 8, token, lane) : 0.0f);
    });
    const float sum = ((s.lane[0] + s.lane[4]) + (s.lane[2] + s.lane[6])) +
                      ((s.lane[1] + s.lane[5]) + (s.lane[3] + s.lane[7]));
    p.emit(first + token, m.first_column + top + lane, sum);
  }
}

Stretches stretches_of(const Product& p) { return Stretches(p, 2 * kUnit, true); }

// A part is whole stretches.
int part_size_for(const Product& p, int most_parts) {
  return round_up(divide_up(units_of(p.columns), most_parts), 2);
}

int parts_of(const Gpu& gpu, const Product& p) { return divide_up(units_of(p.columns), part_size(gpu, p)); }

int warp_bytes(const Product& p) { return byte_rows_bytes(stretches_of(p).widest_pitch); }

int deal_blocks(const Gpu& gpu, Product& p, int tokens) {
  return p.deal_blocks_by([&, threads = 32 * parts_of(gpu, p)](const Matrix& m) {
    return quant::is_quantized(m.format) ? divide_up(m.rows, kByteRows)
                                         : float_blocks(m, tokens, threads, tokens / 8);
  });
}

}  // namespace

// Where a processor gets only one block, that should have many warps.
int part_size(const Gpu& gpu, const Product& p) {
  const bool are_few = p.rows() <= kByteRows * gpu.processors;
  const bool many_fit = kMostWarps * warp_bytes(p) <= gpu.dynamic_shared_bytes();
  return part_size_for(p, are_few && many_fit ? kMostWarps : kMostParts / 2);
}

bool fits_few_bytes(const Gpu& gpu, Product p) {
  return gpu.byte_tiles && p.has_quantized() && parts_of(gpu, p) * warp_bytes(p) <= int(gpu.shared_bytes) &&
         deal_blocks(gpu, p, 8 * kMostOctets) <= kMostBlocksInY;
}

void multiply_few_bytes(Step& step, Product p, const Rounded& x) {
  const Gpu& gpu = step.gpu;
  // A wide block takes as long as three narrow ones.
  const int tokens = x.count > 16 ? 8 * kMostOctets : 8, parts = parts_of(gpu, p);
  const dim3 grid(divide_up(x.count, tokens), deal_blocks(gpu, p, tokens));
  // Spilling costs less than a second round of blocks, if that would be a short one.
  const int blocks = grid.x * divide_up(p.rows(), kByteRows);
  auto fit = [&](int warps) { return blocks <= gpu.processors * (warps / parts); };
  const auto narrow =
      !fit(kUsualWarps) && fit(kCrowdedWarps) ? matvec_bytes<1, kCrowdedWarps> : matvec_bytes<1, kUsualWarps>;
  step.launch(tokens == 8 ? narrow : matvec_bytes<kMostOctets, kMostWarps>, grid, 32 * parts,
              spread_over(gpu, grid.x * grid.y, parts * warp_bytes(p)), p, stretches_of(p), x,
              part_size(gpu, p) * kUnit);
}

#else

int part_size(const Gpu&, const Product& p) { return divide_up(units_of(p.columns), kMostParts / 2); }
bool fits_few_bytes(const Gpu&, Product) { return false; }
void multiply_few_bytes(Step&, Product, const Rounded&) {}

#endif

}  // namespace strata::gpu
