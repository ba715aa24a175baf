// What the CPU backend's ops have in common.
#pragma once

#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "cpu/math.h"
#include "quant/decode.h"
#include "strata_backend.h"

namespace strata::cpu {

// Memory that lasts for one op. It settles into one block, so that steps stop allocating.
class Arena {
 public:
  uint8_t* take(size_t bytes) {
    const size_t lines = (bytes + sizeof(Line) - 1) / sizeof(Line);
    used_ += lines;
    Line* taken =
        used_ <= capacity_ ? block_.get() + used_ - lines : extra_.emplace_back(allocate(lines)).get();
    return reinterpret_cast<uint8_t*>(taken);
  }

  void reset() {
    extra_.clear();
    if (const size_t used = std::exchange(used_, 0); used > capacity_) {
      block_.reset();
      capacity_ = 0;
      block_ = allocate(used + used / 8);
      capacity_ = used + used / 8;
    }
  }

 private:
  struct alignas(64) Line {
    uint8_t bytes[64];
  };
  static std::unique_ptr<Line[]> allocate(size_t lines) {
    return std::make_unique_for_overwrite<Line[]>(lines);
  }

  std::unique_ptr<Line[]> block_;
  std::vector<std::unique_ptr<Line[]>> extra_;
  size_t used_ = 0, capacity_ = 0;
};

// An array for each thread.
template <class T>
struct PerThread {
  uint8_t* base;
  size_t stride;
  T* operator[](int thread) const { return reinterpret_cast<T*>(base + thread * stride); }
};

// One op's view of a step. Only the launching thread allocates, so tasks cannot fail.
struct Step {
  const strata_host& host;
  const strata_batch& batch;
  Arena& arena;
  int rows, decode_rows;

  template <class T>
  T* allocate(size_t count) const {
    return reinterpret_cast<T*>(arena.take(count * sizeof(T)));
  }

  template <class T>
  PerThread<T> allocate_per_thread(size_t count) const {
    const size_t stride = (count * sizeof(T) + 63) / 64 * 64;
    return {arena.take(stride * host.threads), stride};
  }

  bool aborted() const { return __atomic_load_n(batch.abort, __ATOMIC_RELAXED); }

  // Calls task(index, thread) for each index below `count`, or until the step is aborted.
  void parallel(int count, auto task) const {
    auto guarded = [&](int index, int thread) { aborted() ? void() : task(index, thread); };
    auto call = [](void* context, uint32_t index, uint32_t thread) {
      (*static_cast<decltype(guarded)*>(context))(int(index), int(thread));
    };
    host.parallel(host.pool, count, call, &guarded);
  }

  // Calls visit(row) on every row, with enough rows of `width` floats in a task to pay for handing it out.
  void for_rows(int width, auto visit) const {
    const int each = divide_up(8192, width);
    parallel(divide_up(rows, each), [&](int task, int) {
      for (int row = task * each; row < std::min(rows, (task + 1) * each); ++row) visit(row);
    });
  }

  const strata_span& span(int row) const { return batch.spans[batch.row_spans[row]]; }
  int position(int row) const { return int(span(row).position + row - span(row).row); }
};

STRATA_INLINE float* at(const strata_view& view, int row) { return view.data + size_t(row) * view.stride; }

inline const uint8_t* row_of(const strata_weight& weight, size_t row) {
  return static_cast<const uint8_t*>(weight.data) +
         row * quant::geometry(weight.format).bytes_of(weight.columns);
}

// A small weight, such as a norm's, as floats. Empty if it is absent.
inline std::vector<float> widen(const strata_weight& weight) {
  std::vector<float> values(weight.count ? size_t(weight.rows) * weight.columns : 0);
  if (weight.count) quant::decode(weight.format, row_of(weight, 0), values.size(), values.data());
  return values;
}

// The engine has checked an op's shapes before any of these sees it.
using Runner = std::function<void(const Step&)>;

Runner prepare_embed(const strata_op& op);
Runner prepare_ngram_embed(const strata_op& op);
Runner prepare_angles(const strata_op& op);
Runner prepare_norm(const strata_op& op);
Runner prepare_project(const strata_op& op);
Runner prepare_add(const strata_op& op);
Runner prepare_silu(const strata_op& op);
Runner prepare_multiply(const strata_op& op);
Runner prepare_softcap(const strata_op& op);
Runner prepare_rotate(const strata_op& op);
Runner prepare_convolve(const strata_op& op);
Runner prepare_select(const strata_op& op);
Runner prepare_attend(const strata_op& op);
Runner prepare_gated_delta(const strata_op& op);
Runner prepare_route(const strata_op& op);
Runner prepare_experts(const strata_op& op);
Runner prepare_hyper_mix(const strata_op& op);
Runner prepare_hyper_write(const strata_op& op);
Runner prepare_match_gate(const strata_op& op);
Runner prepare_gather(const strata_op& op);
Runner prepare_join(const strata_op& op);
Runner prepare_values(const strata_op& op);
Runner prepare_layer_norm(const strata_op& op);
Runner prepare_gelu(const strata_op& op);
Runner prepare_attend_all(const strata_op& op);

}  // namespace strata::cpu
