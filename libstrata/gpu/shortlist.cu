// SHORTLIST: the stretches of a row of logits that hold its best ones.
#include "gpu/step.h"

namespace strata::gpu {
namespace {

constexpr int kStretch = STRATA_STRETCH_LOGITS, kKept = STRATA_SHORTLIST_STRETCHES, kWaves = 8;

// A wave takes a stretch. Its peak is kept as an integer in the same order, above all if a logit is not
// finite.
__global__ void find_peaks(View logits, int stretches, uint32_t* peaks) {
  await_inputs();
  const int stretch = blockIdx.y * kWaves + threadIdx.x / 32;
  if (stretch >= stretches) return;
  uint32_t peak = 0;
  STRATA_UNROLL for (int i = 0; i < kStretch; i += 32) {
    const float logit =
        logits[blockIdx.x][smaller(stretch * kStretch + i + threadIdx.x % 32, logits.width - 1)];
    const uint32_t bits = bits_as<uint32_t>(logit + 0.0f), key = logit - logit != 0 ? ~0u
                                                                 : bits >> 31       ? ~bits
                                                                                    : bits | 1u << 31;
    peak = key > peak ? key : peak;
  }
  peak = wave_largest(peak);
  if (threadIdx.x % 32 == 0) peaks[blockIdx.x * stretches + stretch] = peak;
}

// A wave counts the stretches that are ahead of its own, and most soon find too many.
__global__ void keep_best(View logits, int stretches, const uint32_t* peaks, View out) {
  await_inputs();
  const int stretch = blockIdx.y * kWaves + threadIdx.x / 32, lane = threadIdx.x % 32;
  if (stretch >= stretches) return;
  peaks += blockIdx.x * stretches;
  const uint32_t own = peaks[stretch];
  int rank = 0;
  for (int first = 0; first < stretches && rank < kKept; first += 32 * 32) {
    float ahead = 0;
    STRATA_UNROLL for (int n = 0; n < 32; ++n) {
      const int other = first + 32 * n + lane;
      const uint32_t peak = peaks[smaller(other, stretches - 1)];
      ahead += float(other < stretches && (peak > own || (peak == own && other < stretch)));
    }
    rank += int(wave_sum(ahead));
  }
  if (rank >= kKept) return;
  if (lane == 0) out[blockIdx.x][rank] = float(stretch);
  for (int i = lane; i < kStretch; i += 32) {
    out[blockIdx.x][kKept + rank * kStretch + i] =
        logits[blockIdx.x][smaller(stretch * kStretch + i, logits.width - 1)];
  }
}

}  // namespace

Runner prepare_shortlist(const strata_op& op, Loader&) {
  return [&op](Step& step) {
    const int stretches = divide_up(op.in[0].width, kStretch);
    const dim3 grid(step.rows, divide_up(stretches, kWaves));
    uint32_t* peaks = step.allocate<uint32_t>(size_t(step.rows) * stretches);
    step.launch(find_peaks, grid, 32 * kWaves, 0, op.in[0], stretches, peaks);
    step.launch(keep_best, grid, 32 * kWaves, 0, op.in[0], stretches, peaks, op.out);
  };
}

}  // namespace strata::gpu
