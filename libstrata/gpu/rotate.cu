// ROTATE. Two share a launch, which also stores the keys and values of an ATTEND that follows.
#include "gpu/attention.h"

namespace strata::gpu {
namespace {

constexpr int kWarps = 4;

struct Rotation {
  View x, turns, out;
  const float* gains;  // null if the heads are not normed
  float epsilon;
  int heads, width, stride;  // of a head in `out`, and in `x`
  bool adjacent, stores;
};

// A warp calls this together. A lane takes two columns at a time: a pair that turns, or neighbours that do
// not.
STRATA_INLINE void rotate_head(const Rotation& r, int row, int head) {
  constexpr int kTogether = 4;
  const int lane = threadIdx.x % 32, pairs = r.turns.width / 2;
  const float* const in = r.x[row] + head * r.stride;
  float* const out = r.out[row] + head * r.width;
  float squares = 0;
  STRATA_UNROLL_BY(1) for (int first = lane; r.gains && first < r.width; first += 8 * 32) {
    const Floats x = Floats::of([&](int n) { return first + 32 * n < r.width ? in[first + 32 * n] : 0.0f; });
    STRATA_UNROLL for (const float value : x.lane) squares = fmaf(value, value, squares);
  }
  const float factor = r.gains ? rsqrtf(warp_sum(squares) / float(r.width) + r.epsilon) : 1;
  auto column_of = [&](int pair, int second) {
    return smaller(pair < pairs && !r.adjacent ? pair + second * pairs : 2 * pair + second, r.width - 1);
  };
  STRATA_UNROLL_BY(1) for (int first = lane; 2 * first < r.width; first += kTogether * 32) {
    float x[kTogether][2] = {}, gains[kTogether][2] = {}, turns[kTogether][2] = {};
    STRATA_UNROLL for (int i = 0; i < 2 * kTogether; ++i) {
      if (2 * (first - lane + 32 * (i / 2)) >= r.width) break;
      const int pair = first + 32 * (i / 2), column = column_of(pair, i % 2);
      x[i / 2][i % 2] = in[column];
      gains[i / 2][i % 2] = r.gains ? r.gains[column] : 1;
      turns[i / 2][i % 2] = pair < pairs ? r.turns[row][i % 2 * pairs + pair] : 0;
    }
    STRATA_UNROLL for (int n = 0; n < kTogether; ++n) {
      const int pair = first + 32 * n;
      if (2 * (pair - lane) >= r.width) break;
      const float a = x[n][0] * factor * gains[n][0], b = x[n][1] * factor * gains[n][1];
      const auto [cosine, sine] = turns[n];
      if (2 * pair < r.width) out[column_of(pair, 0)] = pair < pairs ? a * cosine - b * sine : a;
      if (2 * pair + 1 < r.width) out[column_of(pair, 1)] = pair < pairs ? b * cosine + a * sine : b;
    }
  }
}

// Block (row, heads): first those of one rotation, then of the other, and then those whose values are stored.
__global__ void __launch_bounds__(32 * kWarps, 8)
    rotate(Rotation one, Rotation other, Attention a, const Row* rows) {
  const int row = blockIdx.x, index = blockIdx.y * kWarps + threadIdx.x / 32,
            rotated = one.heads + other.heads;
  const Rotation r = index < one.heads ? one : other;
  const bool is_value = index >= rotated;
  const int head = index - (is_value ? rotated : index < one.heads ? 0 : one.heads);
  const bool stores = is_value ? head < a.key_heads : r.stores;
  uint8_t* const cell =
      stores ? a.key(rows[row], head, rows[row].position) + is_value * a.to_values() : nullptr;
  if (!is_value && r.gains) prefetch(r.gains + smaller(8 * (threadIdx.x % 32), r.width - 1));
  await_inputs();
  if (!is_value) rotate_head(r, row, head);
  if (!stores) return;
  warp_sync();
  write_cell(cell, a.format, (is_value ? a.v[row] : a.k[row]) + head * a.width, a.width);
}

}  // namespace

Runner prepare_rotate(const strata_op& op, const Loader& loader) {
  const strata_op* const last = &op + loader.fused.size();
  const bool attends = last->kind == STRATA_OP_ATTEND;
  Rotation rotations[2] = {};
  for (const strata_op& own : std::span(&op, last + !attends)) {
    rotations[&own - &op] = {own.in[0],
                             own.in[1],
                             own.out,
                             loader.widen(own.weights[0]),
                             own.epsilon,
                             int(own.heads),
                             int(own.out.width / own.heads),
                             int(own.in[0].width / own.heads),
                             (own.flags & STRATA_ADJACENT) != 0,
                             attends && own.out.buffer == last->in[1].buffer};
  }
  return [=, a = attends ? attention_of(*last, loader) : Attention{}](Step& step) {
    const int heads = rotations[0].heads + rotations[1].heads + a.key_heads;
    step.launch(rotate, dim3(step.rows, divide_up(heads, kWarps)), 32 * kWarps, 0, rotations[0], rotations[1],
                a, step.batch.rows);
    if (attends) attend_to_stored(step, a);
  };
}

}  // namespace strata::gpu
