// Chooses the kernel for a product's prompt rows, and groups a routed one's by expert.
#include "gpu/matmul.h"

namespace strata::gpu {
namespace {

// A matrix is widened beforehand if it is small, or if its halves take no more than this for each token.
constexpr size_t kSmallBytes = 16 << 20, kBytesPerToken = 64 << 10;
constexpr int kManyTokens = 1024;

bool prefers_bytes(const Gpu& gpu) { return gpu.byte_tiles && !gpu.warp_groups; }

// With whole sums, the choice must not depend on the number of tokens.
bool widens_first(const Gpu& gpu, const Product& p, int count) {
  const size_t bytes = size_t(p.rows()) * p.columns * sizeof(Half);
  if (p.routes || (p.has_quantized() && !gpu.warp_groups)) return false;
  if (!p.has_quantized() && bytes <= kSmallBytes) return gpu.choices.whole_sums || count > kFewTokens;
  return !gpu.choices.whole_sums && count >= kManyTokens && bytes <= count * kBytesPerToken;
}

bool takes_bytes(const Gpu& gpu, const Product& p) {
  return prefers_bytes(gpu) && !p.has_floats() && divide_up(p.rows(), 128) + p.matrix_count <= kMostBlocksInY;
}

bool unpacks_first(const Gpu& gpu, const Product& p, int count) {
  return !p.routes && takes_bytes(gpu, p) && count >= kManyTokens &&
         unpacked_bytes(p) <= count * kBytesPerToken;
}

// The tokens of a block. Where each expert has few, or wide panels would leave processors idle, they are few.
int side_for(const Gpu& gpu, const Product& p, int count) {
  const int wide = takes_bytes(gpu, p) ? kBytePanelTokens : panel_tokens(gpu);
  if (gpu.choices.whole_sums && takes_bytes(gpu, p)) return wide;
  if (!fits_few(gpu, p)) return wide;
  if (p.routes) return count <= 8 * p.experts ? 16 : count <= kFewTokens * p.experts ? kFewTokens : wide;
  // Measured on an H100: wide panels win once their blocks fill two thirds of the processors.
  const int wide_blocks = divide_up(p.rows(), 128) * divide_up(count, wide) * most_parts(gpu, p);
  if (count > kFewTokens && 3 * wide_blocks >= 2 * gpu.processors) return wide;
  return count <= 16 ? 16 : kFewTokens;
}

// The order within an expert varies from run to run, and changes no result.
__global__ void group_by_expert(Product p, int first, int count, int side, int* order, Visit* visits,
                                int visit_count) {
  __shared__ int next[kMostExperts];
  await_inputs();
  for (int e = threadIdx.x; e < p.experts; e += blockDim.x) next[e] = 0;
  for (int i = threadIdx.x; i < visit_count; i += blockDim.x) visits[i] = {};
  __syncthreads();
  auto each_token = [&](auto visit) {
    for (int t = first + threadIdx.x; t < first + count; t += 8 * blockDim.x) {
      const Ints experts = Ints::of([&](int n) {
        return t + n * int(blockDim.x) < first + count ? p.routes[t + n * blockDim.x].expert : -1;
      });
      STRATA_UNROLL for (int n = 0; n < 8; ++n) {
        if (experts.lane[n] >= 0) visit(t + n * blockDim.x, atomicAdd(&next[experts.lane[n]], 1));
      }
    }
  };
  each_token([](int, int) {});
  __syncthreads();
  const int each = divide_up(p.experts, blockDim.x), begin = threadIdx.x * each,
            end = smaller(p.experts, begin + each);
  int placed = 0, visited = 0;
  for (int e = begin; e < end; ++e) {
    placed += next[e];
    visited += divide_up(next[e], side);
  }
  placed = sum_before(placed);
  visited = sum_before(visited);
  for (int e = begin; e < end; ++e) {
    const int tokens = next[e];
    for (int i = 0; i < tokens; i += side) visits[visited++] = {placed + i, smaller(side, tokens - i)};
    next[e] = placed;
    placed += tokens;
  }
  __syncthreads();
  each_token([&](int token, int place) { order[place] = token; });
}

// The matrices from `first` on that are all quantized, or all floats, as a product of their own.
Product alike_from(const Product& p, int first) {
  const std::span rest = p.own().subspan(first);
  auto differs = [&](const Matrix& m) {
    return quant::is_quantized(m.format) != quant::is_quantized(rest[0].format);
  };
  Product some = p;
  some.matrix_count = std::ranges::find_if(rest, differs) - rest.begin();
  some.out.data += rest[0].first_column;
  for (int i = 0; i < some.matrix_count; ++i) {
    some.matrices[i] = rest[i];
    some.matrices[i].first_column -= rest[0].first_column;
  }
  return some;
}

void multiply_alike(Step& step, const Product& p, int first, int count, Schedule schedule) {
  const Gpu& gpu = step.gpu;
  if (widens_first(gpu, p, count))
    return multiply_halves(step, p, round_to_halves(step, p, first, count, Rounding::kPlain));
  if (unpacks_first(gpu, p, count)) return multiply_unpacked(step, p, round_to_panels(step, p, first, count));
  if (!p.routes) {
    schedule.side = side_for(gpu, p, count);
    schedule.visit_count = divide_up(count, schedule.side);
  }
  const bool few = schedule.side <= kFewTokens && fits_few(gpu, p);
  if (takes_bytes(gpu, p) && (!few || gpu.choices.whole_sums))
    return multiply_bytes(step, p, round_to_bytes(step, p, first, count), schedule);
  const Rounded x = round_to_halves(step, p, first, count, Rounding::kDealt);
  few ? multiply_few(step, p, x, schedule) : multiply_many(step, p, x, schedule);
}

}  // namespace

Schedule schedule_experts(Step& step, const Product& p, const Product* next) {
  const int count = (step.rows - step.decode_rows) * p.in.per_row;
  int side = side_for(step.gpu, p, count);
  if (next && !takes_bytes(step.gpu, *next)) side = std::min(side, panel_tokens(step.gpu));
  const int visit_count = count / side + std::min(count, p.experts);
  int* order = step.allocate<int>(count);
  Visit* visits = step.allocate<Visit>(visit_count);
  step.launch(group_by_expert, 1, 1024, 0, p, step.decode_rows * p.in.per_row, count, side, order, visits,
              visit_count);
  return {order, visits, visit_count, side};
}

void multiply_prompt(Step& step, Product p, Schedule schedule) {
  const int first = step.decode_rows * p.in.per_row, count = step.rows * p.in.per_row - first;
  if (count == 0) return;
  if (step.gpu.choices.plain_prompt) return multiply_plainly(step, p, first, count);
  if (p.routes || !prefers_bytes(step.gpu)) return multiply_alike(step, p, first, count, schedule);
  for (int done = 0; done < p.matrix_count;) {
    const Product some = alike_from(p, done);
    multiply_alike(step, some, first, count, {});
    done += some.matrix_count;
  }
}

}  // namespace strata::gpu
