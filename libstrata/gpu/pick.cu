// Sampling: a block picks one token from one row of logits.
#include "gpu/step.h"
#include "sampling/choose.h"

namespace strata::gpu {
namespace {

constexpr int kThreads = 1024;
constexpr int kGroups = 8;  // of tokens, for each thread; their peaks take 32 KiB of shared memory

// Every thread gets the result. `merge` must not mind the order of its arguments.
template <class T, class Merge>
STRATA_INLINE T merge_in_block(T value, Merge merge) {
  constexpr int kWords = sizeof(T) / sizeof(uint32_t);
  struct Words {
    uint32_t word[kWords];
  };
  __shared__ Words by_warp[kThreads / 32];
  auto merge_in_warp = [&] {
    STRATA_UNROLL_BY(1) for (int mask = 16; mask; mask /= 2) {
      Words other = bits_as<Words>(value);
      STRATA_UNROLL for (int i = 0; i < kWords; ++i) other.word[i] =
          shuffle(other.word[i], threadIdx.x % 32 ^ mask);
      value = merge(value, bits_as<T>(other));
    }
  };
  merge_in_warp();
  __syncthreads();  // an earlier call may still be reading
  if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32] = bits_as<Words>(value);
  __syncthreads();
  value = bits_as<T>(by_warp[threadIdx.x % 32]);
  merge_in_warp();
  return value;
}

// The `Scores` of sampling/choose.h. A thread has every kThreads-th token, in groups. It knows each group's
// peak, so a pass over the few best tokens reads only their groups.
class BlockScores {
 public:
  STRATA_INLINE BlockScores(const float* scores, int count)
      : scores_(scores), count_(count), group_size_(round_up(divide_up(count, kGroups * kThreads), 8)) {
    auto larger = [](uint64_t a, uint64_t b) { return a > b ? a : b; };
    uint64_t best = 0;
    STRATA_UNROLL_BY(1) for (int group = 0; group < kGroups; ++group) {
      uint64_t peak = 0;
      each_key(group, [&](uint64_t key) { peak = larger(peak, key); });
      peak_of(group) = uint32_t(peak >> 32);
      best = larger(best, peak);
    }
    best_ = merge_in_block(best, larger);
  }

  STRATA_INLINE uint64_t best() const { return best_; }

  template <class T, class Visit, class Merge>
  STRATA_INLINE T reduce(uint64_t floor, T total, Visit visit, Merge merge) const {
    STRATA_UNROLL_BY(1) for (int group = 0; group < kGroups; ++group) {
      if (peak_of(group) < floor >> 32) continue;
      each_key(group, [&](uint64_t key) {
        if (key > floor) visit(total, key);
      });
    }
    return merge_in_block(total, merge);
  }

 private:
  STRATA_INLINE static uint32_t& peak_of(int group) {
    return reinterpret_cast<uint32_t*>(shared_memory())[group * kThreads + threadIdx.x];
  }

  template <class Visit>
  STRATA_INLINE void each_key(int group, Visit visit) const {
    const int end = smaller(count_, (group + 1) * group_size_ * kThreads);
    for (int first = group * group_size_ * kThreads + threadIdx.x; first < end; first += 8 * kThreads) {
      const Floats found =
          Floats::of([&](int n) { return scores_[smaller(first + n * kThreads, count_ - 1)]; });
      STRATA_UNROLL for (int n = 0; n < 8; ++n) {
        const int token = first + n * kThreads;
        if (token < end) visit(sampling::key_of(sampling::rank_of(found.lane[n]), token));
      }
    }
  }

  const float* scores_;
  int count_, group_size_;
  uint64_t best_;
};

STRATA_INLINE const float* adjust(const strata_pick& pick) {
  if (!pick.mask && !pick.adjustment_count) return pick.logits;
  for (int first = threadIdx.x; first < int(pick.vocabulary); first += 8 * kThreads) {
    const Floats scores = Floats::of([&](int n) {
      const int token = smaller(first + n * kThreads, pick.vocabulary - 1);
      const float logit = pick.logits[token];
      return sampling::is_allowed(pick.mask, token) ? logit : -INFINITY;
    });
    STRATA_UNROLL for (int n = 0; n < 8; ++n) {
      if (first + n * kThreads < int(pick.vocabulary)) pick.scores[first + n * kThreads] = scores.lane[n];
    }
  }
  __syncthreads();
  for (uint32_t i = threadIdx.x; i < pick.adjustment_count; i += kThreads) {
    const strata_adjustment change = pick.adjustments[i];
    if (sampling::is_allowed(pick.mask, change.token))
      pick.scores[change.token] =
          sampling::adjusted(pick.logits[change.token], change, pick.repetition_penalty);
  }
  __syncthreads();
  return pick.scores;
}

__global__ void __launch_bounds__(kThreads) pick_token(const strata_pick* picks) {
  await_inputs();
  const strata_pick pick = picks[blockIdx.x];
  const float* const row = adjust(pick);
  BlockScores scores(row, pick.vocabulary);
  const int32_t token =
      sampling::token_of(sampling::draw(scores, pick, sampling::floor_of_candidates(scores, pick)));
  if (threadIdx.x == 0) pick.result->id = token;
  if (pick.logprobs < 0) return;
  if (row != pick.logits) scores = BlockScores(pick.logits, pick.vocabulary);
  auto note = [&](int place, int32_t alternative, float logprob) {
    if (threadIdx.x > 0) return;
    pick.result->top_ids[place] = alternative;
    pick.result->top_logprobs[place] = logprob;
  };
  const float logprob = sampling::report(scores, pick.logits[token], pick.logprobs, note);
  if (threadIdx.x == 0) pick.result->logprob = logprob;
}

}  // namespace

void launch_picks(const Step& step, const strata_pick* picks, int count) {
  step.launch(pick_token, count, kThreads, kGroups * kThreads * sizeof(uint32_t), picks);
}

}  // namespace strata::gpu
