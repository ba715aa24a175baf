// Rounds a product's inputs once for all of its blocks. Rows are padded with zeros.
#include "gpu/matmul.h"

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

}  // namespace strata::gpu
