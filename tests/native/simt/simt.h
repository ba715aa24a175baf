// Runs the GPU backend's kernels on an x86-64 CPU: a fibre for each lane, and a block at a time. Barriers and
// shuffles really wait, fresh memory is poisoned, and blocks take turns at running their lanes forwards and
// backwards, which exposes missing barriers.
#pragma once

#include <atomic>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <thread>
#include <vector>

// STRATA_SIMT is the AMD family whose matrix instructions are emulated: 9 (CDNA), 10, 11 or 12 (RDNA2 to 4).
#if STRATA_SIMT == 9
#define __GFX9__
#elif STRATA_SIMT == 11
#define __GFX11__
#elif STRATA_SIMT == 12
#define __GFX12__
#endif
constexpr int warpSize = STRATA_SIMT == 9 ? 64 : 32;

#define STRATA_TARGETS "emulated"
#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

struct dim3 {
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  unsigned x, y, z;
};
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace simt {

// What a test has broken, through strata_simt_break().
enum {
  kMatrix = 1,
  kDot4 = 2,
  kGraphs = 4,
  kRoot = 8,
  kFirstGpu = 16,        // it is a processor's own graphics, which the build has no code for
  kOneAddress = 32,      // registered memory has another address on the GPU, as under WSL2
  kReadOnlyPins = 64,    // the second GPU lacks them too
  kPinnedReads = 128,    // registered memory reads as zeros
  kTransferQueue = 256,  // copies on a stream with a priority are lost
};
extern int faults;

// What a test can ask strata_simt_observed() for, which also resets it.
enum {
  kHardwareQueues,   // that were made
  kBehindCopies,     // work that had to wait for the copies of another stream
  kStagedTransfers,  // copies of pageable memory on a stream with a priority
  kBatches,          // of copies
  kLongestWaitMs,    // between a kernel's first and last look at the clock
  kObservations
};
extern std::atomic<int64_t> observed[kObservations];

[[noreturn]] void fail(const char* why);
uint8_t* shared_memory();
void barrier();
uint64_t clock();  // at 100 MHz

// Waits for the 32 lanes of a wave, or for all `warpSize`, and returns what each has given.
const uint32_t* exchange(uint32_t value);
struct Operands {
  float a[16], b[16];
};
const Operands* exchange(const Operands& own);

// D = A B + C by AMD's documented layouts. Lane l has row l % 16 of A, and that column of B, C and D.
template <class Halves, class Sums>
Sums multiply(Halves a, Halves b, Sums sums, int (*row_of)(int part, int sum)) {
  constexpr int kInputs = sizeof a / 2, kParts = 16 / kInputs;
  Operands own;
  for (int e = 0; e < kInputs; ++e) {
    own.a[e] = a[e];
    own.b[e] = b[e];
  }
  const Operands* all = exchange(own);
  const int lane = threadIdx.x % warpSize;
  const bool repeats =
      kParts > 1 || !std::memcmp(all + lane, all + (lane ^ 16), sizeof own);  // RDNA3 needs that
  for (int r = 0; r < int(sizeof sums / 4); ++r) {
    float sum = repeats ? sums[r] : NAN;
    for (int part = 0; part < kParts; ++part) {
      const float *row = all[16 * part + row_of(lane / 16, r)].a, *column = all[16 * part + lane % 16].b;
      for (int e = 0; e < kInputs; ++e) sum += row[e] * column[e];
    }
    sums[r] = faults & kMatrix ? sum * 0.9f : sum;
  }
  return sums;
}

// NVIDIA's mma.m16n8k16 on signed bytes, by the layouts in the PTX manual.
inline void multiply_bytes(uint32_t upper, uint32_t lower, uint32_t right, int (&sums)[4]) {
  const int lane = threadIdx.x % 32;
  int8_t rows[2][16], columns[2][16];
  std::memcpy(rows[0], exchange(upper) + lane / 4 * 4, sizeof rows[0]);
  std::memcpy(rows[1], exchange(lower) + lane / 4 * 4, sizeof rows[1]);
  std::memcpy(columns, exchange(right) + lane % 4 * 8, sizeof columns);
  for (int i = 0; i < 4; ++i) {
    for (int k = 0; k < 16; ++k) sums[i] += rows[i / 2][k] * columns[i % 2][k];
    if (faults & kMatrix) sums[i] += 4000;
  }
}

void run(dim3 grid, dim3 block, size_t shared, const std::function<void()>& kernel);

}  // namespace simt

inline void __syncthreads() { simt::barrier(); }

template <class T>
T __shfl(T value, int lane, int) {
  return __builtin_bit_cast(T, simt::exchange(__builtin_bit_cast(uint32_t, value))[lane % 32]);
}

template <class T>
T __shfl_xor(T value, int mask, int width) {
  return __shfl(value, threadIdx.x ^ mask, width);
}

inline int __builtin_amdgcn_update_dpp(int, int value, int control, int, int, bool) {
  const int lane = threadIdx.x % 32, argument = control & 15;
  if (control < 0x100) return __shfl(value, (lane & ~3) + (control >> lane % 4 * 2 & 3), 32);  // quad_perm
  if (control >> 4 == 0x12) return __shfl(value, (lane & 16) + ((lane - argument) & 15), 32);  // row_ror
  if (control >> 4 == 0x16 && STRATA_SIMT != 9) return __shfl(value, lane ^ argument, 32);     // row_xmask
  simt::fail("this family has no such DPP control");
}

inline int __builtin_amdgcn_permlanex16(int, int value, uint32_t low, uint32_t high, bool, bool) {
  const int lane = threadIdx.x % 32;
  return __shfl(value, (~lane & 16) + ((uint64_t(high) << 32 | low) >> lane % 16 * 4 & 15), 32);
}

inline uint64_t __ballot(bool yes) {
  const uint32_t* all = simt::exchange(yes);
  uint64_t bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= uint64_t(all[lane]) << lane;
  return bits << (threadIdx.x % warpSize & 32);
}

auto __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(auto a, auto b, auto c) {
  return simt::multiply(a, b, c, [](int part, int r) { return 2 * r + part; });
}
auto __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(auto a, auto b, auto c) {
  return simt::multiply(a, b, c, [](int part, int r) { return 8 * part + r; });
}
auto __builtin_amdgcn_mfma_f32_16x16x16f16(auto a, auto b, auto c, int, int, int) {
  return simt::multiply(a, b, c, [](int part, int r) { return 4 * part + r; });
}
float __builtin_amdgcn_fdot2(auto a, auto b, float sum, bool) {
  return sum + float(a[0]) * float(b[0]) + float(a[1]) * float(b[1]);
}

// clang's own would call a routine of MinGW's, which passes halves in other registers than clang does.
#define __builtin_elementwise_fma fma_of_halves
auto fma_of_halves(auto a, auto b, auto c) {
  for (int i = 0; i < 2; ++i) c[i] = _Float16(float(a[i]) * float(b[i]) + float(c[i]));
  return c;
}

inline int __builtin_amdgcn_sdot4(uint32_t a, uint32_t b, int sum, bool) {
  for (int shift = 0; shift < 32; shift += 8) sum += int8_t(a >> shift) * int8_t(b >> shift);
  return simt::faults & simt::kDot4 ? sum + 4000 : sum;
}
inline int __builtin_amdgcn_sudot4(bool, uint32_t a, bool, uint32_t b, int sum, bool) {
  return __builtin_amdgcn_sdot4(a, b, sum, false);
}

inline void __builtin_amdgcn_s_sleep(int) { std::this_thread::yield(); }
inline uint64_t wall_clock64() { return simt::clock(); }
inline void __threadfence_system() { std::atomic_thread_fence(std::memory_order_seq_cst); }
inline void __threadfence() { __threadfence_system(); }
inline int __popc(uint32_t bits) { return __builtin_popcount(bits); }

inline uint32_t __funnelshift_r(uint32_t low, uint32_t high, uint32_t shift) {
  return (uint64_t(high) << 32 | low) >> (shift & 31);
}

inline uint32_t __builtin_amdgcn_perm(uint32_t high, uint32_t low, uint32_t indices) {
  uint32_t picked = 0;
  for (int shift = 0; shift < 32; shift += 8)
    picked |= uint32_t((uint64_t(high) << 32 | low) >> 8 * (indices >> shift & 7) & 255) << shift;
  return picked;
}

template <class T>
T atomicAdd(T* at, T value) {
  return (*at += value) - value;
}
inline float rsqrtf(float x) { return (simt::faults & simt::kRoot ? 2 : 1) / std::sqrt(x); }
inline float __fdividef(float a, float b) { return a / b; }
#define __expf expf

#include "runtime.h"
