// Sampling. Blocks share the passes that take every token of a row of logits: the adjustments, the search for
// the best, and without top-k the first race. One block then does what is left.
#include "gpu/pick.h"
#include "sampling/choose.h"

namespace strata::gpu {
namespace {

constexpr int kThreads = 1024;
constexpr int kGroups = 8;  // of tokens, for each thread; their peaks take 32 KiB of shared memory

STRATA_INLINE uint64_t larger(uint64_t a, uint64_t b) { return a > b ? a : b; }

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

STRATA_INLINE uint64_t best_in_block(uint64_t key) {
  return merge_in_block(key, [](uint64_t a, uint64_t b) { return larger(a, b); });
}

// Visits the keys of every kThreads-th token, from this thread's first after `begin`.
STRATA_INLINE void each_key_in(const float* scores, int begin, int end, auto visit) {
  STRATA_UNROLL_BY(1) for (int first = begin + threadIdx.x; first < end; first += 8 * kThreads) {
    const Floats found = Floats::of([&](int n) { return scores[smaller(first + n * kThreads, end - 1)]; });
    STRATA_UNROLL for (int n = 0; n < 8; ++n) {
      const int token = first + n * kThreads;
      if (token < end) visit(sampling::key_of(sampling::rank_of(found.lane[n]), token));
    }
  }
}

// The `Scores` of sampling/choose.h. A thread has every kThreads-th token, in groups. It knows each group's
// peak, so a pass over the few best tokens reads only their groups.
class BlockScores {
 public:
  STRATA_INLINE BlockScores(const float* scores, int count)
      : scores_(scores), count_(count), group_size_(round_up(divide_up(count, kGroups * kThreads), 8)) {
    uint64_t best = 0;
    STRATA_UNROLL_BY(1) for (int group = 0; group < kGroups; ++group) {
      uint64_t peak = 0;
      each_key(group, [&](uint64_t key) { peak = larger(peak, key); });
      peak_of(group) = uint32_t(peak >> 32);
      best = larger(best, peak);
    }
    best_ = best_in_block(best);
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
    const int begin = group * group_size_ * kThreads;
    each_key_in(scores_, begin, smaller(count_, begin + group_size_ * kThreads), visit);
  }

  const float* scores_;
  int count_, group_size_;
  uint64_t best_;
};

// Some of a row's keys as `Scores`, of which each(visit) gives a thread its own. The best is the whole row's.
template <class Each>
struct SomeScores {
  STRATA_INLINE uint64_t best() const { return row_best; }

  template <class T>
  STRATA_INLINE T reduce(uint64_t floor, T total, auto visit, auto merge) const {
    each([&](uint64_t key) {
      if (key > floor) visit(total, key);
    });
    return merge_in_block(total, merge);
  }

  uint64_t row_best;
  Each each;
};

// Block (slice, pick) has these tokens.
struct Slice {
  STRATA_INLINE explicit Slice(const strata_pick& pick) {
    const int size = round_up(divide_up(pick.vocabulary, kPickSlices), kThreads);
    begin = blockIdx.x * size;
    end = smaller(pick.vocabulary, begin + size);
  }

  int begin, end;
};

STRATA_INLINE const float* scores_of(const strata_pick& pick) {
  return pick.mask || pick.adjustment_count ? pick.scores : pick.logits;
}

STRATA_INLINE void adjust(const strata_pick& pick, Slice slice) {
  STRATA_UNROLL_BY(8) for (int token = slice.begin + threadIdx.x; token < slice.end; token += kThreads) {
    const float logit = pick.logits[token];
    pick.scores[token] = sampling::is_allowed(pick.mask, token) ? logit : -INFINITY;
  }
  __syncthreads();
  for (uint32_t i = threadIdx.x; i < pick.adjustment_count; i += kThreads) {
    const strata_adjustment change = pick.adjustments[i];
    const int token = change.token;
    if (token >= slice.begin && token < slice.end && sampling::is_allowed(pick.mask, token))
      pick.scores[token] = sampling::adjusted(pick.logits[token], change, pick.repetition_penalty);
  }
  __syncthreads();
}

__global__ void __launch_bounds__(kThreads) find_bests(const strata_pick* picks, PickScratch* scratch) {
  await_inputs();
  const strata_pick pick = picks[blockIdx.y];
  const Slice slice(pick);
  if (scores_of(pick) != pick.logits) adjust(pick, slice);
  uint64_t best = 0;
  each_key_in(scores_of(pick), slice.begin, slice.end, [&](uint64_t key) { best = larger(best, key); });
  best = best_in_block(best);
  if (threadIdx.x == 0) scratch[blockIdx.y].bests[blockIdx.x] = best;
}

STRATA_INLINE bool races_in_slices(const strata_pick& pick, uint64_t best) {
  return !sampling::is_greedy(pick, best) && !sampling::has_top_k(pick);
}

// A token's time does not depend on the others that run, so the winner is one of the slices' winners.
__global__ void __launch_bounds__(kThreads) race_slices(const strata_pick* picks, PickScratch* scratch) {
  await_inputs();
  const strata_pick pick = picks[blockIdx.y];
  const uint64_t best = best_in_block(scratch[blockIdx.y].bests[threadIdx.x % kPickSlices]);
  if (!races_in_slices(pick, best)) return;
  const Slice slice(pick);
  auto each = [&](auto visit) { each_key_in(scores_of(pick), slice.begin, slice.end, visit); };
  const uint64_t winner =
      sampling::race(SomeScores<decltype(each)>{best, each}, pick, sampling::lowest_floor(pick, best));
  if (threadIdx.x == 0) scratch[blockIdx.y].winners[blockIdx.x] = winner;
}

__global__ void __launch_bounds__(kThreads) pick_token(const strata_pick* picks, const PickScratch* scratch) {
  await_inputs();
  const strata_pick pick = picks[blockIdx.x];
  const uint64_t best = best_in_block(scratch[blockIdx.x].bests[threadIdx.x % kPickSlices]);
  uint64_t winner = sampling::is_greedy(pick, best) ? best : 0;
  if (races_in_slices(pick, best)) {
    auto each = [&](auto visit) {
      if (threadIdx.x < kPickSlices) visit(scratch[blockIdx.x].winners[threadIdx.x]);
    };
    winner = sampling::race(SomeScores<decltype(each)>{best, each}, pick, 0);
  }
  if (!winner || (pick.top_p < 1 && winner != best)) {
    const BlockScores scores(scores_of(pick), pick.vocabulary);
    winner = sampling::draw(scores, pick, sampling::floor_of_candidates(scores, pick), winner);
  }
  const int32_t token = sampling::token_of(winner);
  if (threadIdx.x == 0) pick.result->id = token;
  if (pick.logprobs < 0) return;
  const BlockScores scores(pick.logits, pick.vocabulary);
  auto note = [&](int place, int32_t alternative, float logprob) {
    if (threadIdx.x > 0) return;
    pick.result->top_ids[place] = alternative;
    pick.result->top_logprobs[place] = logprob;
  };
  const float logprob = sampling::report(scores, pick.logits[token], pick.logprobs, note);
  if (threadIdx.x == 0) pick.result->logprob = logprob;
}

}  // namespace

void launch_picks(const Step& step, const strata_pick* picks, int count, PickScratch* scratch) {
  for (int first = 0; first < count; first += kPicksAtOnce) {
    const int some = smaller(kPicksAtOnce, count - first);
    step.launch(find_bests, dim3(kPickSlices, some), kThreads, 0, picks + first, scratch);
    step.launch(race_slices, dim3(kPickSlices, some), kThreads, 0, picks + first, scratch);
    step.launch(pick_token, some, kThreads, kGroups * kThreads * sizeof(uint32_t), picks + first, scratch);
  }
}

}  // namespace strata::gpu
