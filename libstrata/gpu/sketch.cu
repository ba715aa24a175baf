// A draft's logits from a sketch of the output matrix, which has two bits for each weight.
//
// A warp estimates 32 logits that lie far apart in the vocabulary. It then computes the best of them from the
// matrix itself, and rules out the others. So every token can be drafted, whatever its script.
#include "gpu/sketch.h"
#include "quant/decode.h"

namespace strata::gpu {
namespace {

constexpr int kComputed = 2;          // of a warp's logits
constexpr float kRuledOut = -1e6f;    // a number, since the engine takes an infinity for a fault
constexpr float kLevelStep = 0.996f;  // in deviations: the best for four levels of a normal distribution
constexpr int kThreads = 512;
constexpr int kFewestRows = 1 << 12, kMostColumns = 1 << 13;
constexpr int kMostTokens = 4;  // each reads the sketch, so more are quicker with the matrix
constexpr int kWidenedRows = 1024, kSampleEvery = 8;

// The rows of an output matrix have much in common. Taking out each column's mean changes all logits alike.
// With each column's deviation moved to the input as well, far fewer of the best tokens are missed.
STRATA_INLINE float deviation_of(const Sketch& s, int column) {
  const float mean = s.moments[column], square = s.moments[s.columns + column];
  return sqrtf(fmaxf(square - mean * mean, 1e-4f * square) + 1e-20f);  // a constant column has only rounding
}

__global__ void add_moments(Sketch s, const float* rows, int count, float share, bool first) {
  await_inputs();
  const int column = blockIdx.x * blockDim.x + threadIdx.x;
  float sum = 0, squares = 0;
  STRATA_UNROLL_BY(8) for (int row = 0; row < count; ++row) {
    const float value = rows[row * s.columns + column];
    sum += value;
    squares = fmaf(value, value, squares);
  }
  s.moments[column] = fmaf(share, sum, first ? 0 : s.moments[column]);
  s.moments[s.columns + column] = fmaf(share, squares, first ? 0 : s.moments[s.columns + column]);
}

// A warp takes a row. Field k of byte b of a word is the code of its column 4k + b.
__global__ void draw_rows(Sketch s, const float* rows, int first) {
  await_inputs();
  const int row = first + blockIdx.x, warp = row % s.warps, lane = row / s.warps;
  auto value = [&](int column) {
    return (rows[blockIdx.x * s.columns + column] - s.moments[column]) / deviation_of(s, column);
  };
  float squares = 0;
  for (int column = threadIdx.x; column < s.columns; column += 32)
    squares = fmaf(value(column), value(column), squares);
  const float step = kLevelStep * sqrtf(warp_sum(squares) / float(s.columns)) + 1e-20f;
  if (threadIdx.x == 0) s.steps[32 * warp + lane] = step;
  for (int index = threadIdx.x; index < s.columns / 16; index += 32) {
    uint32_t word = 0;
    for (int i = 0; i < 16; ++i)
      word |= uint32_t(fminf(fmaxf(value(16 * index + i) / step + 2, 0.0f), 3.0f)) << (i % 4 * 8 + i / 4 * 2);
    s.codes[(size_t(warp) * (s.columns / kPair) + index / 4) * 32 + lane].word[index % 4] = word;
  }
}

STRATA_INLINE float estimate(const Quad* codes, const InputPair* inputs, int pairs) {
  float total = 0;
  STRATA_UNROLL_BY(4) for (int i = 0; i < pairs; ++i) {
    const Quad own = read_once(codes + 32 * i);
    const InputPair pair = load_aligned<InputPair>(inputs + i);
    STRATA_UNROLL for (int g = 0; g < 2; ++g) {
      int dot = 0;
      STRATA_UNROLL for (int n = 0; n < 8; ++n) dot =
          dot4(own.word[2 * g + n / 4] >> n % 4 * 2 & 3 * kEachByte, pair.word(g, n), dot);
      total = fmaf(float(dot), pair.scales[g], fmaf(-1.5f, pair.sums[g], total));
    }
  }
  return total;
}

// Every `step`-th group of a row of the matrix, from `first` on.
STRATA_INLINE float dot_groups(const Matrix& m, int row, int first, int step, int groups,
                               const InputPair* inputs) {
  float total = 0;
  STRATA_UNROLL_BY(1) for (int group = first; group < groups; group += step) {
    Group w = {};
    quant::with_format(m.format, [&]<class F>(F) {
      if constexpr (quant::IsQuantized<F>) {
        if constexpr (is_worth_a_sketch(F::kWeights, F::kBytes))
          w = unpack<F>(m.data + size_t(row) * m.row_bytes, opaque(group));
      }
    });
    const InputPair& pair = inputs[group / 2];
    int dots[2] = {}, sums[2] = {};
    STRATA_UNROLL for (int n = 0; n < 8; ++n) {
      dots[n / 4] = dot4(w.codes.word[n], pair.word(group % 2, n), dots[n / 4]);
      sums[n / 4] = dot4(kEachByte, pair.word(group % 2, n), sums[n / 4]);
    }
    STRATA_UNROLL for (int h = 0; h < 2; ++h) total =
        fmaf(w.scale[h] * float(dots[h]) - w.minimum[h] * float(sums[h]), pair.scales[group % 2], total);
  }
  return total;
}

// Block (token, warps of the sketch).
__global__ void __launch_bounds__(kThreads) guess_logits(Product p, Sketch s) {
  const Matrix m = p.matrices[0];
  const int pairs = s.columns / kPair, eighths = s.columns / 8;
  const int warp = blockIdx.y * (kThreads / 32) + threadIdx.x / 32, lane = threadIdx.x % 32;
  InputPair* const inputs = reinterpret_cast<InputPair*>(shared_memory());
  InputPair* const weighted = inputs + pairs;
  await_inputs();
  STRATA_UNROLL_BY(1) for (int i = threadIdx.x; i < round_up(eighths, 32); i += kThreads) {
    const int column = 8 * smaller(i, eighths - 1);
    const Floats x = read_eight(p.in[blockIdx.x] + column, 8);
    put_eighth(inputs, i, eighths, x);
    put_eighth(weighted, i, eighths,
               Floats::of([&](int n) { return x.lane[n] * deviation_of(s, column + n); }));
  }
  __syncthreads();
  if (warp >= s.warps) return;

  auto row_of = [&](int lane) { return lane * s.warps + warp; };
  const float logit =
      s.steps[32 * warp + lane] * estimate(s.codes + size_t(warp) * pairs * 32 + lane, weighted, pairs);
  const uint32_t bits = bits_as<uint32_t>(logit);
  // In the logits' order, with the lane in the lowest bits.
  uint32_t key = row_of(lane) < m.rows ? ((bits >> 31 ? ~bits : bits | 1u << 31) & ~63) | 32 | lane : 0;
  constexpr int kLanesEach = 32 / kComputed;
  int chosen = 0, place = -1;
  STRATA_UNROLL for (int n = 0; n < kComputed; ++n) {
    const int best = warp_largest(key) % 32;
    if (lane / kLanesEach == n) chosen = best;
    if (lane != best) continue;
    key = 0;
    place = n;
  }
  const float part = dot_groups(m, row_of(chosen), lane % kLanesEach, kLanesEach, 2 * pairs, inputs);
  const float exact = shuffle(warp_sum(part, kLanesEach), place < 0 ? 0 : place * kLanesEach);
  if (row_of(lane) < m.rows) p.out[blockIdx.x][row_of(lane)] = place < 0 ? kRuledOut : p.scale * exact;
}

Sketch lay_out(const strata_weight& weight, uint8_t* memory) {
  Sketch s{};
  s.columns = weight.columns;
  s.warps = divide_up(weight.rows, 32);
  s.codes = reinterpret_cast<Quad*>(memory);
  s.steps = reinterpret_cast<float*>(s.codes + size_t(s.warps) * 32 * (s.columns / kPair));
  s.moments = s.steps + 32 * s.warps;
  return s;
}

// Goes through every `stride`-th stretch of rows, as floats in `widened`.
void each_stretch(const Step& step, const strata_weight& weight, int stride, float* widened, auto visit) {
  for (uint32_t first = 0; first < weight.rows; first += stride * kWidenedRows) {
    strata_weight some = weight;
    some.rows = smaller(kWidenedRows, weight.rows - first);
    some.data = static_cast<const uint8_t*>(weight.data) +
                first * quant::geometry(weight.format).bytes_of(weight.columns);
    launch_widen(step, some, widened);
    visit(int(first), int(some.rows));
  }
}

void draw(const Loader& loader, const strata_weight& weight, const Sketch& s) {
  const Step& step = loader.step;
  const auto memory = loader.allocate(size_t(kWidenedRows) * s.columns * sizeof(float));
  float* const widened = reinterpret_cast<float*>(memory.get());
  int sampled = 0;
  for (uint32_t first = 0; first < weight.rows; first += kSampleEvery * kWidenedRows)
    sampled += smaller(kWidenedRows, weight.rows - first);
  each_stretch(step, weight, kSampleEvery, widened, [&](int first, int count) {
    step.launch(add_moments, s.columns / kPair, kPair, 0, s, widened, count, 1.0f / float(sampled),
                first == 0);
  });
  each_stretch(step, weight, 1, widened,
               [&](int first, int count) { step.launch(draw_rows, count, 32, 0, s, widened, first); });
  check(GPU(StreamSynchronize)(step.stream), "loading");
}

}  // namespace

size_t sketch_bytes(const Gpu& gpu, const strata_op& op, std::span<const strata_op> following) {
  const strata_weight& weight = op.weights[0];
  const bool gives_drafts = op.kind == STRATA_OP_PROJECT && (op.flags & STRATA_IN_DRAFT_HEAD) &&
                            !following.empty() && following[0].kind == STRATA_OP_SHORTLIST;
  if (!gives_drafts || gpu.choices.plain_decode) return 0;
  const bool plain = op.heads == 1 && !op.weights[1].count && op.scale > 0 &&
                     !(op.flags & (STRATA_ACCUMULATE | STRATA_GROUPED));
  const bool shaped =
      weight.rows >= kFewestRows && weight.columns % kPair == 0 && weight.columns <= kMostColumns;
  const quant::Geometry block = quant::geometry(weight.format);
  if (!plain || !shaped || !is_worth_a_sketch(block.weights, block.bytes)) return 0;
  return size_t(round_up(weight.rows, 32)) * (weight.columns / 4 + sizeof(float)) +
         2 * weight.columns * sizeof(float);
}

Sketch prepare_sketch(const strata_op& op, const Loader& loader) {
  const size_t bytes = sketch_bytes(loader.gpu, op, loader.following);
  if (!bytes || loader.step.measuring) return {};
  const strata_weight& weight = op.weights[0];
  return lay_out(weight, loader.derive(weight, bytes, [&](uint8_t* memory) {
    draw(loader, weight, lay_out(weight, memory));
  }));
}

bool guess(Step& step, const Product& p, const Sketch& s) {
  if (!s.codes || !step.guesses || step.rows > kMostTokens) return false;
  step.launch(guess_logits, dim3(step.rows, divide_up(s.warps, kThreads / 32)), kThreads,
              2 * s.columns / kPair * sizeof(InputPair), p, s);
  return true;
}

}  // namespace strata::gpu
