// What the GPU backend's ops have in common: a step as kernels see it, and as the host launches it.
#pragma once

#include <algorithm>
#include <functional>
#include <span>
#include <type_traits>
#include <utility>

#include "base/experts.h"
#include "gpu/vendor/launch.h"
#include "quant/formats.h"
#include "strata_backend.h"

namespace strata::gpu {

STRATA_EVERYWHERE constexpr int divide_up(int value, int by) { return (value + by - 1) / by; }
STRATA_EVERYWHERE constexpr int round_up(int value, int to) { return divide_up(value, to) * to; }
STRATA_EVERYWHERE constexpr int smaller(int a, int b) { return a < b ? a : b; }

// ---- In kernels

struct View {
  View() = default;
  View(const strata_view& view) : data(view.data), stride(view.stride), width(view.width) {}
  STRATA_INLINE float* operator[](int row) const { return data + size_t(row) * stride; }

  float* data = nullptr;
  int stride = 0, width = 0;
};

// Neighbouring values that move as one, from and to addresses that are aligned for them.
template <int kCount>
struct alignas(4 * kCount) Packed {
  float at[kCount];

  STRATA_INLINE static Packed of(const float* from) { return *reinterpret_cast<const Packed*>(from); }
  STRATA_INLINE void store(float* to) const { *reinterpret_cast<Packed*>(to) = *this; }

  STRATA_INLINE static Packed of(const Half* from) {
    const Halves halves = *reinterpret_cast<const Halves*>(from);
    Packed packed;
    STRATA_UNROLL for (int i = 0; i < kCount; ++i) packed.at[i] = float(halves.at[i]);
    return packed;
  }
  STRATA_INLINE void store(Half* to) const {
    struct alignas(2 * kCount) Words {
      uint32_t at[kCount / 2];
    } words;
    STRATA_UNROLL for (int i = 0; i < kCount / 2; ++i) words.at[i] = pack_halves(at[2 * i], at[2 * i + 1]);
    *reinterpret_cast<Words*>(to) = words;
  }

 private:
  struct alignas(2 * kCount) Halves {
    Half at[kCount];
  };
};

constexpr int kChunkRows = 32;
constexpr int kMostBlocksInY = 65535;  // of a grid, and likewise in z

// A strata_span. `chain` is the first of the spans of its sequence, and `chunked` ones are prompts that are
// no verification batch.
struct Span {
  int row, rows, position, replay, tentative, chain, chunked, first_chunk;
  const uint8_t* state_in;
  uint8_t* state_out;
};

// Up to kChunkRows rows of a span. After the last one comes one of no span and no chain.
struct alignas(16) Chunk {
  int row, rows, span, chain;
};

struct Row {
  int token, position, span;
  int window_pages;  // where those of sliding layers begin among `pages`
  uint8_t* const* pages;
};

// What kernels tell each other. All zeros when a launch starts.
struct alignas(16) Signals {
  uint32_t halted;              // the step was aborted, or the host's answer did not come
  uint32_t misses;              // of the decode rows that have been routed
  unsigned long long arrivals;  // rows that have been routed, and in the upper half those with misses
};

// These change with every step, in place, so a graph serves every step of its shape. They are
// written before the step's first kernel starts.
struct Batch {
  const Row* rows;
  const Span* spans;
  const Chunk* chunks;
  const int* output_rows;
  Signals* signals;
  uint32_t* ticket;  // the mailbox's `posted`
  const volatile uint32_t* abort;
  int span_count, chunk_count;
};

STRATA_INLINE float sigmoid(float x) { return __fdividef(1.0f, 1.0f + __expf(fminf(-x, 80.0f))) + (x - x); }
STRATA_INLINE float silu(float x) { return x * sigmoid(x); }
STRATA_INLINE float gelu(float x) { return x * sigmoid(x * fmaf(x * x, kGeluCubic, kGeluLinear)); }

// Reduced in doubles, which spares the slow path that sinf takes for large angles.
STRATA_INLINE float reduced_angle(float angle) {
  const double turns = double(angle) * 0.15915494309189535;
  return float((turns - rint(turns)) * 6.283185307179586);
}

// Over each `lanes` neighbouring lanes, a power of two; all of them get the result.
STRATA_INLINE float warp_sum(float value, int lanes = 32) {
  STRATA_UNROLL for (int mask = 16; mask; mask /= 2) {
    if (mask < lanes) value += shuffle_xor(value, mask);
  }
  return value;
}

STRATA_INLINE float block_sum(float value) {
  __shared__ float by_warp[32];
  value = warp_sum(value);
  __syncthreads();  // an earlier call may still be reading
  if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32] = value;
  __syncthreads();
  return warp_sum(threadIdx.x % 32 < blockDim.x / 32 ? by_warp[threadIdx.x % 32] : 0.0f);
}

// The sum of `value` over the block's earlier threads.
STRATA_INLINE int sum_before(int value) {
  __shared__ int by_warp[32];
  int before = 0;
  STRATA_UNROLL for (int mask = 1; mask < 32; mask *= 2) {
    const int other = shuffle_xor(value, mask);
    before += threadIdx.x & mask ? other : 0;
    value += other;
  }
  __syncthreads();
  if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32] = value;
  __syncthreads();
  for (unsigned warp = 0; warp < threadIdx.x / 32; ++warp) before += by_warp[warp];
  return before;
}

// Eight floats of any format that lie on a 16-byte boundary.
template <class F>
STRATA_INLINE Floats aligned_eight(const void* from) {
  const Quad raw[2] = {static_cast<const Quad*>(from)[0], static_cast<const Quad*>(from)[F::kBytes / 4]};
  return Floats::of([&](int n) {
    if constexpr (F::kBytes == 4) return bits_as<float>(raw[n / 4].word[n % 4]);
    const uint32_t word = raw[0].word[n / 2];
    if (std::is_same_v<F, quant::BF16>) return bits_as<float>(n % 2 ? word & 0xffff0000 : word << 16);
    return float(bits_as<Half>(uint16_t(word >> n % 2 * 16)));
  });
}

// Eight floats, or `count` of them and then zeros.
STRATA_INLINE Floats read_eight(const float* from, int count) {
  if (count < 8 || reinterpret_cast<uintptr_t>(from) % 16)
    return Floats::of([&](int i) { return i < count ? from[i] : 0.0f; });
  return aligned_eight<quant::F32>(from);
}

STRATA_INLINE Quad to_halves(const Floats& x) {
  return {pack_halves(x.lane[0], x.lane[1]), pack_halves(x.lane[2], x.lane[3]),
          pack_halves(x.lane[4], x.lane[5]), pack_halves(x.lane[6], x.lane[7])};
}

// A quarter of a group of 32 values as signed bytes. Four neighbouring lanes call it together.
struct Quarter {
  uint32_t codes[2];
  float scale;
};

STRATA_INLINE Quarter quantize(const Floats& x) {
  uint32_t top = 0;  // compared as integers, a NaN is the largest, and so reaches the scale
  auto keep = [&](uint32_t magnitude) { top = magnitude > top ? magnitude : top; };
  STRATA_UNROLL for (int i = 0; i < 8; ++i) keep(bits_as<uint32_t>(x.lane[i]) & 0x7fffffff);
  keep(shuffle_xor(top, 1));
  keep(shuffle_xor(top, 2));
  const float largest = bits_as<float>(top), inverse = largest > 1e-30f ? 127 / largest : 0;
  Quarter quarter{{0, 0}, largest * (1.0f / 127)};
  STRATA_UNROLL for (int i = 0; i < 8; ++i) {  // adding 1.5 * 2^23 leaves the rounded value in the low bits
    quarter.codes[i / 4] |= (bits_as<uint32_t>(fmaf(x.lane[i], inverse, 0x1.8p23f)) & 255) << i % 4 * 8;
  }
  return quarter;
}

// A group of 32 weights: weight = scale * code - minimum, by halves.
struct alignas(16) Group {
  Bytes codes;
  float scale[2], minimum[2];
};

// `grid` is absent, or a copy of the format's codebook.
template <class F>
STRATA_INLINE Group unpack(Address row, unsigned group, const auto&... grid) {
  constexpr unsigned kGroups = F::kWeights / 32;
  const quant::Block block = row + group / kGroups * F::kBytes;
  const int g = group % kGroups;
  Group out;
  out.codes = F::codes(block, g, grid...);
  STRATA_UNROLL for (int h = 0; h < 2; ++h) {
    const int half = F::kSpan == 16 ? h : 0;
    out.scale[h] = F::scale(block, g, half);
    out.minimum[h] = F::kZero ? out.scale[h] * F::kZero : 0;
    if constexpr (F::kHasMinimum) out.minimum[h] = F::minimum(block, g, half);
  }
  return out;
}

// ---- On the host

// Memory for the length of one op: first what the engine lends, and then the backend's own.
struct Scratch {
  std::span<uint8_t> lent;
  uint8_t* own = nullptr;
  size_t lent_used = 0, own_used = 0;
};

// One op's view of a step. Ops run twice: first only to add up the scratch that they take.
struct Step {
  const Gpu& gpu;
  GPU(Stream_t) stream;
  Batch batch = {};
  int rows = 0, decode_rows = 0;
  int longest = 0;  // at least any row's position + 1
  bool measuring = false;
  GraphBuilder* graph = nullptr;  // takes the kernels in place of the stream
  Scratch scratch = {};
  const float* const* row_values = nullptr;  // as in strata_batch, on the host
  const strata_place* places = nullptr;      // as in strata_batch, on the device
  bool guesses = false;                      // as in strata_batch

  template <class T>
  T* allocate(size_t count) {
    const size_t bytes = (count * sizeof(T) + 255) / 256 * 256;
    const bool fits = scratch.lent_used + bytes <= scratch.lent.size();
    size_t& used = fits ? scratch.lent_used : scratch.own_used;
    const size_t at = std::exchange(used, used + bytes);
    // Never null, since an op may choose its kernels by which of its arrays exist.
    if (measuring) return reinterpret_cast<T*>(uintptr_t(256) + at);
    return reinterpret_cast<T*>((fits ? scratch.lent.data() : scratch.own) + at);
  }

  template <class... Parameters>
  void launch(void (*kernel)(Parameters...), dim3 grid, int threads, size_t shared,
              std::type_identity_t<Parameters>... arguments) const {
    if (measuring || !grid.x || !grid.y || !grid.z) return;
    if (graph) return graph->add(gpu, kernel, {grid, threads, shared}, arguments...);
    gpu::launch(gpu, stream, kernel, {grid, threads, shared}, arguments...);
  }
};

// A kernel that starts early gets its blocks wherever there is room first, and so several to a processor
// while others stay idle. Asking for more shared memory than it needs spreads them out.
inline size_t spread_over(const Gpu& gpu, int blocks, size_t shared_bytes) {
  const int each = divide_up(blocks, gpu.processors);
  return gpu.overlaps && each <= 2 ? std::max(shared_bytes, gpu.shared_bytes / (each + 1) + 1024)
                                   : shared_bytes;
}

using Runner = std::function<void(Step&)>;

// What an op can ask for while it is prepared.
struct Loader {
  using Memory = std::shared_ptr<uint8_t>;
  using Fill = std::function<void(uint8_t*)>;

  // A small weight as floats on the device, or null if it is absent.
  const float* widen(const strata_weight& weight) const;

  const Gpu& gpu;
  const Step& step;  // for the kernels that prepare. If it only measures, the next two are absent
  std::function<Memory(size_t bytes)> allocate = {};
  // Memory that is filled once for a weight, and lasts as long as any run that has asked for it.
  std::function<uint8_t*(const strata_weight&, size_t bytes, const Fill&)> derive = {};
  std::span<const strata_op> fused = {};      // the further ops that it computes: see fusion.h
  std::span<const strata_op> following = {};  // the rest of the run
};

void launch_route(const Step& step, const strata_op& op, const float* bias);
void launch_widen(const Step& step, const strata_weight& weight, float* out);

constexpr int kWidestHead = 256, kWidestDeltaHead = 128, kMostExperts = 4096;
constexpr int kWidestEncoderHead = 80;
constexpr int kWidestLatent = 576, kWidestLatentValue = 512;

// The engine has checked an op's shapes before any of these sees it.
using Prepare = Runner(const strata_op& op, const Loader& loader);
Prepare prepare_embed, prepare_angles, prepare_norm, prepare_project, prepare_elementwise, prepare_rotate,
    prepare_convolve, prepare_select, prepare_attend, prepare_gated_delta, prepare_route, prepare_experts,
    prepare_hyper_write, prepare_match_gate, prepare_shortlist, prepare_values, prepare_joining_gather,
    prepare_gelu, prepare_layer_norm, prepare_angles_on_axes, prepare_attend_all, prepare_hyper_connection;

}  // namespace strata::gpu
