// Rounds a product's inputs once for all of its blocks. Rows are padded with zeros.
#include "gpu/matmul.h"
#include "gpu/small_batch.h"

namespace strata::gpu {
namespace {

constexpr int kThreads = 256;

// A thread takes eight places, of `each` in a row.
__global__ void narrow_inputs(Product p, Rounded x, Rounding rounding, int each, int end) {
  await_inputs();
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= end) return;
  const float* token = p.in[x.first + i / each * x.repeats];
  Floats values;
  if (rounding == Rounding::kDealt) {
    const int place = i % each * 4;
    auto read = [&](int offset) {
      return Floats::of([&](int n) {
        const int column =
            place / (kDepth / 2) * kDepth + 2 * source_word(place % (kDepth / 2) + n / 2) + n % 2;
        return column < p.columns ? token[offset + column] : 0.0f;
      });
    };
    const Floats own = read(0), up = p.swiglu ? read(p.columns) : own;
    values = p.swiglu ? Floats::of([&](int n) { return silu(own.lane[n]) * up.lane[n]; }) : own;
  } else {
    const Floats own = p.input(token, i % each * 8);
    values = rounding == Rounding::kSilu ? Floats::of([&](int n) { return silu(own.lane[n]); }) : own;
  }
  reinterpret_cast<Quad*>(x.data)[i] = to_halves(values);
}

__global__ void quantize_inputs(Product p, Rounded x, int each, int end) {
  await_inputs();
  const int i = blockIdx.x * blockDim.x + threadIdx.x, own = smaller(i, end - 1);
  put_eighth(reinterpret_cast<InputPair*>(x.data), i, end,
             p.input(p.in[x.first + own / each * x.repeats], own % each * 8));
}

// Block (tokens of a panel, pair, panel). The last token fills its panel up.
__global__ void quantize_panels(Product p, Rounded x) {
  await_inputs();
  const int eighth = blockIdx.x * blockDim.x + threadIdx.x, first = blockIdx.z * kBytePanelTokens;
  const float* const token = p.in[x.first + smaller(first + eighth / 8, x.count - 1)];
  InputPair* const pairs = reinterpret_cast<InputPair*>(x[first]) + blockIdx.y * kBytePanelTokens;
  put_eighth(pairs, eighth, 8 * kBytePanelTokens, p.input(token, blockIdx.y * kPair + eighth % 8 * 8));
}

// Block (columns, token). The last of the `count` tokens stands in for a missing one.
template <int kTokens>
__global__ void quantize_batch(Product p, Rounded x, int count) {
  await_inputs();
  const unsigned eighth = blockIdx.x * blockDim.x + threadIdx.x, t = blockIdx.y;
  const Quarter quarter = quantize(p.input(p.in[smaller(t, count - 1)], 8 * eighth));
  const float sum = sum_of_group(quarter);
  const int unit = eighth / (kUnit / 8);
  if (unit >= units_of(p.columns)) return;
  auto& group = reinterpret_cast<BatchUnit<kTokens>*>(x.data)[unit].groups[eighth / 4 % kUnitGroups];
  STRATA_UNROLL for (int i = 0; i < 2; ++i) group.codes[t][eighth / 2 % 2].word[eighth % 2 * 2 + i] =
      quarter.codes[i];
  if (eighth % 4) return;
  group.scales.at[t] = quarter.scale;
  group.sums.at[t] = sum;
}

// The routes of a row share its input.
Rounded allocate_rows(Step& step, const Product& p, int first, int count, int row_bytes) {
  const int repeats = p.in.part_stride ? 1 : p.in.per_row;
  return {step.allocate<uint8_t>(size_t(count / repeats) * row_bytes), first, count, repeats, row_bytes};
}

}  // namespace

Rounded round_to_halves(Step& step, const Product& p, int first, int count, Rounding rounding) {
  const Rounded x = rounding == Rounding::kDealt
                        ? allocate_rows(step, p, first, count, round_up(p.columns, kDepth) * sizeof(Half))
                        : allocate_halves(step, first, count, p.columns);
  const int each = x.row_bytes / sizeof(Quad), end = count / x.repeats * each;
  step.launch(narrow_inputs, divide_up(end, kThreads), kThreads, 0, p, x, rounding, each, end);
  return x;
}

Rounded round_to_bytes(Step& step, const Product& p, int first, int count) {
  const Rounded x = allocate_rows(step, p, first, count, pairs_of(p.columns) * sizeof(InputPair));
  const int each = pairs_of(p.columns) * kPair / 8, end = count / x.repeats * each;
  step.launch(quantize_inputs, divide_up(end, kThreads), kThreads, 0, p, x, each, end);
  return x;
}

Rounded round_to_panels(Step& step, const Product& p, int first, int count) {
  const int panels = divide_up(count, kBytePanelTokens), pairs = pairs_of(p.columns);
  Rounded x = allocate_rows(step, p, first, panels * kBytePanelTokens, pairs * sizeof(InputPair));
  x.count = count;
  step.launch(quantize_panels, dim3(8 * kBytePanelTokens / kThreads, pairs, panels), kThreads, 0, p, x);
  return x;
}

Rounded round_to_batch(Step& step, const Product& p, int tokens) {
  const int bytes = batch_bytes(tokens, p.columns), threads = kThreads / 2;
  const Rounded x{step.allocate<uint8_t>(bytes), 0, tokens, tokens, bytes};
  const dim3 grid(divide_up(units_of(p.columns) * kUnit / 8, threads), round_up(tokens, 2));
  step.launch(tokens == 2 ? quantize_batch<2> : quantize_batch<kMostInBatch>, grid, threads, 0, p, x, tokens);
  return x;
}

}  // namespace strata::gpu
