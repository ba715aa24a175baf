#include "gpu/split.h"

namespace strata::gpu {
namespace {

constexpr int kFewestColumns = 512;  // of a part; fewer would not repay a block's start
constexpr int kWholeBlocks = 256;    // columns that hold whole blocks of any format

// Thread (token, column) adds the parts in their order.
__global__ void add_split_sums(Product p, int first_token, const float* parts, int width, int count) {
  await_inputs();
  const int column = blockIdx.y * blockDim.x + threadIdx.x;
  const int token = first_token + blockIdx.x;
  if (column >= width) return;
  float sum = 0;
  STRATA_UNROLL_BY(4) for (int part = 0; part < count; ++part) {
    sum += parts[(size_t(part) * gridDim.x + blockIdx.x) * width + column];
  }
  p.emit(token, column, sum);
}

}  // namespace

int most_parts(const Gpu& gpu, const Product& p) {
  if (p.routes || gpu.choices.whole_sums) return 1;
  return std::max(1, p.columns / kFewestColumns);
}

SplitProduct::SplitProduct(Step& step, const Product& p, int first, int count, int wanted)
    : partial(p), whole_(p), first_(first), count_(count) {
  width_ = p.rows();
  split.columns =
      round_up(divide_up(p.columns, std::clamp(wanted, 1, most_parts(step.gpu, p))), kWholeBlocks);
  split.out_floats = size_t(count) * width_;
  const int parts = split.parts = divide_up(p.columns, split.columns);
  sums_ = step.allocate<float>(parts > 1 ? parts * split.out_floats : 0);
  if (parts == 1) return;
  partial.out = {sums_ - size_t(first) * width_, 1, width_, 0};
  partial.scale = 1;
  partial.accumulate = false;
  partial.gate = {};
}

void SplitProduct::add_parts(Step& step) const {
  if (split.parts == 1) return;
  step.launch(add_split_sums, dim3(count_, divide_up(width_, 128)), 128, 0, whole_, first_, sums_, width_,
              split.parts);
}

}  // namespace strata::gpu
