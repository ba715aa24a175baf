#include "gpu/expert_inputs.h"
#include "gpu/float_rows.h"
#include "gpu/routed_layout.h"
#include "quant/decode.h"

namespace strata::gpu {
namespace {

constexpr int kUsualGroups = 6;  // of a slice
// Of a warp. Long blocks leave processors idle at the end, unless all run at once or there are many rounds.
constexpr int kUsualTurns = 5, kMostTurns = 7, kManyRounds = 2;
constexpr int kFewWarps = 8;
constexpr int kMostCodebookBytes = 32 << 10;

// The fewest slices that give short loops, and steps of whole blocks and words.
int slice_bits_of(const Matrix& m, int columns) {
  const quant::Geometry block = quant::geometry(m.format);
  auto serves = [&](int slices) {
    return slices * 32 % block.weights == 0 && block.bytes_of(slices * 32) % 4 == 0 &&
           slices * 32 * kUsualGroups >= columns;
  };
  int bits = std::countr_zero(unsigned(kUnitGroups));
  while (bits < 5 && !serves(1 << bits)) ++bits;
  return bits;
}

// With 128 bytes for each entry no lanes meet in a bank, and with less than half of that hardly fewer than
// with one copy.
int copy_bits_of(uint32_t format, int most_bytes) {
  int entry_bytes = 0;
  if (format == quant::IQ3_XXS::kId || format == quant::IQ3_S::kId) entry_bytes = sizeof(uint32_t);
  if (format == quant::IQ2_XXS::kId) entry_bytes = sizeof(uint64_t);
  const int copies = entry_bytes ? std::min(128 / entry_bytes, most_bytes / quant::grid_bytes(format)) : 0;
  return copies * entry_bytes >= 64 ? std::bit_width(unsigned(copies)) - 1 : 0;
}

// All but the blocks. The slices set the order of the sums, so they depend on the matrices alone.
RoutedLayout layout_of(const Gpu& gpu, const Product& p, int held) {
  RoutedLayout layout{};
  int routed_bytes = 0, most_bytes = 0;
  for (int i = 0; i < 4; ++i) {
    const bool is_shared = i >= 2;
    if (i % 2 >= p.matrix_count || (is_shared && !p.shared_route)) continue;
    Cut& cut = layout.cuts[i];
    const Matrix& m = cut.m = p.matrices[i];
    if (!quant::is_quantized(m.format)) continue;
    cut.slice_bits = slice_bits_of(m, p.columns);
    auto bytes = [&] { return cut.warp_rows() * int(m.row_bytes); };
    // A shared expert's rows may be much longer than the routed ones'.
    if (is_shared && cut.slice_bits < 5 && bytes() > routed_bytes * 5 / 4) ++cut.slice_bits;
    if (!is_shared) routed_bytes = std::max(routed_bytes, bytes());
    most_bytes = std::max(most_bytes, bytes());
    cut.copy_bits = copy_bits_of(m.format, std::min(kMostCodebookBytes, gpu.dynamic_shared_bytes() / 3));
    layout.inputs_at = std::max(layout.inputs_at, quant::grid_bytes(m.format) << cut.copy_bits);
  }
  if (!most_bytes) return layout;
  layout.token_bytes = rounded_bytes(p.columns);
  layout.weights_at = layout.inputs_at + held * layout.token_bytes;
  layout.warp_bytes = round_up(most_bytes, 16) + 3 * kRowsMargin;
  return layout;
}

// Gives each matrix the `wanted` blocks, or if those would be too long, blocks of `usual_turns`. Returns the
// places that a shared expert takes.
int deal_blocks(RoutedLayout& layout, int held, int warps, int wanted, int usual_turns) {
  int shared_places = 0;
  for (int i = 0; i < 4; ++i) {
    Cut& cut = layout.cuts[i];
    if (!cut.m.rows) continue;
    const bool is_shared = i >= 2;
    const int turns = divide_up(cut.m.rows, cut.warp_rows());
    if (!quant::is_quantized(cut.m.format)) {
      cut.blocks = float_blocks(cut.m, held, 32 * warps);
    } else if (is_shared) {
      cut.blocks = divide_up(turns, layout.cuts[0].block_rows / layout.cuts[0].warp_rows());
    } else {
      auto blocks_of = [&](int warp_turns) { return divide_up(turns, warps * warp_turns); };
      cut.blocks = wanted >= blocks_of(kMostTurns) ? std::min(wanted, blocks_of(1)) : blocks_of(usual_turns);
    }
    cut.block_rows = divide_up(turns, cut.blocks) * cut.warp_rows();
    if (is_shared) {
      shared_places = std::max(shared_places, divide_up(cut.blocks, layout.blocks));
    } else {
      layout.blocks = std::max(layout.blocks, cut.blocks);
    }
  }
  return shared_places;
}

}  // namespace

std::optional<RoutedLaunch> plan_routed(const Step& step, const Product& p) {
  const Gpu& gpu = step.gpu;
  const bool has_room = 2 * kMostCompany * rounded_bytes(p.columns) <= gpu.dynamic_shared_bytes();
  const int held = p.companies && p.has_quantized() && has_room ? kMostCompany : 1;
  RoutedLayout layout = layout_of(gpu, p, held);
  // Large blocks share their inputs and codebook. Where there is little to share, small ones start sooner.
  int warps = layout.weights_at > layout.warp_bytes ? most_warps(held) : kFewWarps;
  auto shared_bytes = [&] { return layout.weights_at + warps * layout.warp_bytes; };
  while (warps && shared_bytes() > gpu.dynamic_shared_bytes()) --warps;
  if (!warps) return std::nullopt;

  // All blocks should run at once. Routes in another's company take none, and even unrelated rows have about
  // a ninth of those.
  const int at_once = gpu.processors * (2 * most_warps(held) / warps);
  const int matrices = step.decode_rows * p.in.per_row * p.matrix_count;
  const int wanted = held > 1 ? 9 * at_once / (8 * matrices) : at_once / matrices;
  const int usual_turns = matrices >= kManyRounds * at_once ? kMostTurns : kUsualTurns;
  const int places = p.in.per_row - p.shared_route + deal_blocks(layout, held, warps, wanted, usual_turns);
  const dim3 grid(layout.blocks * p.matrix_count, places, step.decode_rows);
  const bool is_one_round = (p.in.per_row - p.shared_route) * int(grid.x * grid.z) <= at_once;
  return RoutedLaunch{layout, grid, held, warps, shared_bytes(), is_one_round};
}

}  // namespace strata::gpu
