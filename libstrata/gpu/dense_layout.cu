#include "gpu/dense_layout.h"
#include "gpu/matmul.h"
#include "gpu/small_batch.h"

namespace strata::gpu {
namespace {

constexpr int kMostRows = 128;
constexpr int kBlocksAtOnce = 3;  // that a processor should have room for
constexpr int kMargin = 64;       // bytes around the weights, since copies and loads are aligned
// Inputs are copied at a third of the rate unless they keep their place in a line of the cache.
constexpr int kLine = 128;

int token_bytes(const Product& p) { return pairs_of(p.columns) * sizeof(InputPair); }

int room_for(int held) { return held == 1 ? 1 : round_up(held, 4); }

bool fits(const Gpu& gpu, const DenseLaunch& launch) {
  return launch.threads <= kMostDenseThreads && launch.shared_bytes <= gpu.dynamic_shared_bytes();
}

DenseLaunch launch_of(const Gpu& gpu, const Product& p, int tokens, int held, int row_bits) {
  const int units = units_of(p.columns), part = part_size(gpu, p), rows = 1 << row_bits;
  const bool is_batch =
      gpu.byte_tiles && held == tokens && tokens > 1 && tokens <= kMostInBatch && rows >= kLeastBatchRows;
  const int room = is_batch ? round_up(held, 2) : room_for(held);
  int weight_bytes = room * units * (rows + 1) * sizeof(float);  // their sums take their place
  int codebook_bytes = 0;
  for (const Matrix& m : p.own()) {
    if (quant::is_quantized(m.format)) weight_bytes = std::max(weight_bytes, rows * pitch_of(m) + kMargin);
    codebook_bytes = std::max(codebook_bytes, quant::grid_bytes(m.format));
  }
  const int codebook_at = round_up(weight_bytes, kLine);
  const int inputs_at = codebook_at + round_up(codebook_bytes, kLine);
  const int input_bytes = is_batch ? batch_bytes(tokens, p.columns) : held * token_bytes(p);
  const int part_bits = std::bit_width(unsigned(divide_up(units, part) - 1));
  const DenseLayout layout{units, part, part_bits, row_bits, codebook_at, inputs_at, tokens, held};
  return {layout, round_up(units * rows / 2, 32), inputs_at + input_bytes, room, is_batch};
}

// Smaller blocks fill more of the GPU, and leave more of them to hide each other's waits.
DenseLaunch choose_rows(const Gpu& gpu, const Product& p, int tokens, int held) {
  if (!p.has_quantized()) return {{1, 1, 0, 1, 0, 0, tokens, held}, 256, 0, room_for(held), false};
  const int most_threads = gpu.choices.decode_threads ? gpu.choices.decode_threads : kMostDenseThreads;
  for (int row_bits = std::countr_zero(unsigned(kMostRows));; --row_bits) {
    const DenseLaunch launch = launch_of(gpu, p, tokens, held, row_bits);
    const int blocks = (p.rows() >> row_bits) * divide_up(tokens, held);
    const bool are_few = blocks < gpu.processors && launch.threads >= 128;
    const bool are_large = blocks > kBlocksAtOnce * gpu.processors && launch.threads >= 256 &&
                           kBlocksAtOnce * launch.shared_bytes > gpu.dynamic_shared_bytes();
    if (row_bits == 1 || (fits(gpu, launch) && launch.threads <= most_threads && !are_few && !are_large))
      return launch;
  }
}

}  // namespace

std::optional<DenseLaunch> plan_dense(const Gpu& gpu, const Product& p, int tokens) {
  for (int held = std::min(tokens, kMostDenseTokens);; held = divide_up(held, 2)) {
    const DenseLaunch launch = choose_rows(gpu, p, tokens, held);
    if (fits(gpu, launch) && (held == 1 || held * token_bytes(p) <= int(gpu.shared_bytes / 2))) return launch;
    if (held == 1) return std::nullopt;
  }
}

}  // namespace strata::gpu
