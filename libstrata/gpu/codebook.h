// A format's codebook in shared memory. Lanes look up entries at random, and those that meet in a bank take
// turns.
#pragma once

#include "gpu/step.h"

namespace strata::gpu {

// It may have 2^copy_bits copies, whose entries alternate, so that fewer lanes share a bank.
template <class F>
class Codebook {
  static constexpr bool kIsPacked = requires { F::pack(0); };
  using Entry =
      std::conditional_t<kIsPacked, uint32_t, std::remove_cv_t<std::remove_extent_t<typename F::Grid>>>;

  STRATA_INLINE static Entry entry(int index) {
    if constexpr (kIsPacked) {
      return F::pack(F::own_grid()[index]);
    } else {
      return F::own_grid()[index];
    }
  }

 public:
  STRATA_INLINE Codebook(const uint8_t* memory, int copy_bits)
      : own_(shared_place(memory) + (threadIdx.x & ((1 << copy_bits) - 1)) * sizeof(Entry)),
        pitch_(sizeof(Entry) << copy_bits) {}

  // The whole block calls this. There is one copy, or an entry's copies take 16 to 128 bytes.
  STRATA_INLINE static void fill(uint8_t* memory, int copy_bits) {
    constexpr int kEach = sizeof(Quad) / sizeof(Entry);
    struct alignas(Quad) Run {
      Entry entries[kEach];
    };
    const int runs = (std::extent_v<typename F::Grid> << copy_bits) / kEach;
    STRATA_UNROLL_BY(4) for (int i = threadIdx.x; i < runs; i += blockDim.x) {
      Run run;
      if (copy_bits) {
        const Entry same = entry(i * kEach >> copy_bits);
        STRATA_UNROLL for (Entry& each : run.entries) each = same;
      } else {
        STRATA_UNROLL for (int n = 0; n < kEach; ++n) run.entries[n] = entry(i * kEach + n);
      }
      reinterpret_cast<Run*>(memory)[i] = run;
    }
  }

  STRATA_INLINE Entry operator[](uint32_t index) const { return read_shared<Entry>(own_ + index * pitch_); }

  // As in lanes.h.
  STRATA_INLINE friend Entry entry_at(const Codebook& table, uint32_t low, int i) {
    return read_shared<Entry>(add_scaled_byte(table.own_, table.pitch_, low, i));
  }
  STRATA_INLINE friend Entry entry_at(const Codebook& table, uint32_t low, uint32_t high, int i) {
    const uint32_t shorts = pick_bytes(low, high, i < 2 ? 0x5140 : 0x7362);
    return read_shared<Entry>(add_scaled_short(table.own_, table.pitch_, shorts, i % 2));
  }

 private:
  uint32_t own_, pitch_;
};

// It does nothing for a format that has none.
template <template <class> class As = std::type_identity_t>
STRATA_INLINE void fill_codebook(uint32_t format, uint8_t* memory, int copy_bits) {
  quant::with_format(format, [&]<class F>(F) {
    if constexpr (quant::HasGrid<F>) Codebook<As<F>>::fill(memory, copy_bits);
  });
}

// Calls visit(codebook), or visit() for a format that has none.
template <class F>
STRATA_INLINE void with_codebook(const uint8_t* memory, int copy_bits, auto visit) {
  if constexpr (quant::HasGrid<F>) {
    visit(Codebook<F>(memory, copy_bits));
  } else {
    visit();
  }
}

}  // namespace strata::gpu
