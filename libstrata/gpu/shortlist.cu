// SHORTLIST: the stretches of a row of logits that hold its best ones.
#include "gpu/step.h"

namespace strata::gpu {
namespace {

constexpr int kStretch = STRATA_STRETCH_LOGITS, kKept = STRATA_SHORTLIST_STRETCHES, kWarps = 8;
constexpr int kGroup = 8;  // threads for each kept stretch

// A warp takes a stretch. Its peak is kept as an integer in the same order, above all if a logit is not
// finite.
__global__ void find_peaks(View logits, int stretches, uint32_t* peaks) {
  await_inputs();
  const int stretch = blockIdx.y * kWarps + threadIdx.x / 32;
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
  peak = warp_largest(peak);
  if (threadIdx.x % 32 == 0) peaks[blockIdx.x * stretches + stretch] = peak;
}

// A block takes a row. Each of kKept groups of threads finds the best of its own stretches. None that is
// behind all of those is kept, so only the few others are ranked. `rivals` has room for all.
__global__ void __launch_bounds__(kKept* kGroup)
    keep_best(View logits, int stretches, const uint32_t* peaks, uint64_t* rivals, View out) {
  __shared__ uint64_t bests[kKept * kGroup];
  __shared__ int kept[kKept];
  __shared__ unsigned count;
  await_inputs();
  peaks += blockIdx.x * stretches;
  rivals += blockIdx.x * stretches;
  // Of equal peaks, the earlier is ahead.
  auto each_key = [&](auto visit) {
    for (int first = threadIdx.x; first < stretches; first += 8 * blockDim.x) {
      const Ints found =
          Ints::of([&](int n) { return peaks[smaller(first + n * blockDim.x, stretches - 1)]; });
      STRATA_UNROLL for (int n = 0; n < 8; ++n) {
        const uint32_t stretch = first + n * blockDim.x;
        if (int(stretch) < stretches) visit(uint64_t(found.lane[n]) << 32 | ~stretch);
      }
    }
  };
  uint64_t best = 0, bar = ~best;
  each_key([&](uint64_t key) { best = key > best ? key : best; });
  bests[threadIdx.x] = best;
  if (threadIdx.x == 0) count = 0;
  __syncthreads();
  if (threadIdx.x < kKept) {
    for (int i = threadIdx.x; i < kKept * kGroup; i += kKept) best = bests[i] > best ? bests[i] : best;
    bests[threadIdx.x] = best;
  }
  __syncthreads();
  for (int i = threadIdx.x % 32; i < kKept; i += 32) bar = bests[i] < bar ? bests[i] : bar;
  STRATA_UNROLL for (int mask = 16; mask; mask /= 2) {
    const uint64_t other =
        uint64_t(shuffle_xor(uint32_t(bar >> 32), mask)) << 32 | shuffle_xor(uint32_t(bar), mask);
    bar = other < bar ? other : bar;
  }
  each_key([&](uint64_t key) {
    if (key >= bar) rivals[atomicAdd(&count, 1u)] = key;
  });
  __syncthreads();
  // As a rule they fit in shared memory.
  const unsigned near = smaller(count, kKept * kGroup);
  bests[threadIdx.x] = threadIdx.x < near ? rivals[threadIdx.x] : 0;
  __syncthreads();
  for (unsigned own = threadIdx.x; own < count; own += blockDim.x) {
    const uint64_t key = own < near ? bests[own] : rivals[own];
    int rank = 0;
    for (unsigned first = 0; first < near; first += 16) {
      STRATA_UNROLL for (int n = 0; n < 16; ++n) rank += bests[first + n] > key;
    }
    STRATA_UNROLL_BY(4) for (unsigned other = near; other < count; ++other) rank += rivals[other] > key;
    if (rank < kKept) {
      kept[rank] = ~uint32_t(key);
      out[blockIdx.x][rank] = float(~uint32_t(key));
    }
  }
  __syncthreads();
  STRATA_UNROLL for (int n = 0; n < kStretch / kGroup; ++n) {
    const int i = n * kKept * kGroup + threadIdx.x;
    out[blockIdx.x][kKept + i] =
        logits[blockIdx.x][smaller(kept[i / kStretch] * kStretch + i % kStretch, logits.width - 1)];
  }
}

}  // namespace

Runner prepare_shortlist(const strata_op& op, const Loader&) {
  return [&op](Step& step) {
    const int stretches = divide_up(op.in[0].width, kStretch);
    const dim3 grid(step.rows, divide_up(stretches, kWarps));
    uint32_t* peaks = step.allocate<uint32_t>(size_t(step.rows) * stretches);
    step.launch(find_peaks, grid, 32 * kWarps, 0, op.in[0], stretches, peaks);
    uint64_t* rivals = step.allocate<uint64_t>(size_t(step.rows) * stretches);
    step.launch(keep_best, step.rows, kKept * kGroup, 0, op.in[0], stretches, peaks, rivals, op.out);
  };
}

}  // namespace strata::gpu
