// A weight matrix as ops use it, and the rows of activations that it multiplies.
#pragma once

#include "cpu/op.h"
#include "cpu/product.h"

namespace strata::cpu {

// Of a matrix.
constexpr int kTaskRows = 64, kFewestTaskRows = 32, kMostTaskRows = 256;

// For a step that multiplies `rows` rows in all: tasks as long as leave no thread idle.
inline int task_rows_for(const Step& step, int rows) {
  if (step.rows > step.decode_rows) return kTaskRows;
  const unsigned each = rows / (4 * step.host.threads);
  return std::clamp<int>(std::bit_floor(each), kFewestTaskRows, kMostTaskRows);
}

struct Matrix {
  explicit Matrix(const strata_weight& weight)
      : weight(weight),
        row_bytes(quant::geometry(weight.format).bytes_of(weight.columns)),
        kernel(kernel_for(weight.format)) {}

  int tasks() const { return divide_up(weight.rows, task_rows); }
  int rows_of(int task) const { return std::min<int>(task_rows, weight.rows - task * task_rows); }

  Matrix with_tasks_of(int rows) const {
    Matrix cut = *this;
    cut.task_rows = rows;
    return cut;
  }

  const uint8_t* weights_of(int expert, int task) const {
    const uint8_t* const matrix = table ? static_cast<const uint8_t*>(table[3 * expert])
                                        : static_cast<const uint8_t*>(weight.data) + expert * weight.stride;
    return matrix + size_t(task) * task_rows * row_bytes;
  }

  // Multiplies one task's rows of one expert. `next` is Product::next_weights.
  void multiply(int expert, int task, const uint8_t* next, std::span<const Token> tokens, int offset,
                bool accumulate, uint8_t* scratch) const {
    if (tokens.empty()) return;
    kernel.multiply({weights_of(expert, task), next, rows_of(task), int(weight.columns), tokens, offset,
                     accumulate, scratch});
  }

  bool takes_inputs_of(const Matrix& other) const { return kernel.layout == other.kernel.layout; }

  const strata_weight& weight;
  size_t row_bytes;
  Kernel kernel;
  int task_rows = kTaskRows;
  const void* const* table =
      nullptr;  // if the experts lie apart: as strata_offload.slots, from this matrix on
};

// Rows of activations, packed for a matrix.
class PackedRows {
 public:
  PackedRows() = default;
  PackedRows(const Step& step, const Matrix& matrix, int rows)
      : layout_(matrix.kernel.layout),
        stride_(padded(layout_->row_bytes(matrix.weight.columns))),
        data_(step.allocate<uint8_t>(rows * stride_)) {}

  // Packs every row of a view, or each of a row's parts as a row of its own.
  PackedRows(const Step& step, const Matrix& matrix, const strata_view& view, int parts = 1)
      : PackedRows(step, matrix, step.rows * parts) {
    step.for_rows(view.width, [&, width = view.width / parts](int row) {
      for (int i = 0; i < parts; ++i) pack(row * parts + i, at(view, row) + i * width, 0, width);
    });
  }

  uint8_t* operator[](int row) const { return data_ + row * stride_; }

  void pack(int row, const float* values, int first, int count) const {
    layout_->pack(values, first, count, (*this)[row]);
  }

 private:
  // An odd number of cache lines, so that a tile's rows fall into different sets.
  static size_t padded(size_t bytes) { return ((bytes + 63) / 64 | 1) * 64; }

  const Layout* layout_ = nullptr;
  size_t stride_ = 0;
  uint8_t* data_ = nullptr;
};

// Cuts a step's rows into ranges when a matrix alone makes too few tasks to keep the threads level. Each
// range unpacks the weights again, so it must keep enough tokens to pay for that.
class RowRanges {
 public:
  RowRanges(const Step& step, int tasks, int tokens_per_matrix)
      : rows_(step.rows),
        count_(std::max(1, std::min(divide_up(8 * step.host.threads, tasks), tokens_per_matrix / 96))) {}
  int count() const { return count_; }
  int begin(int range) const { return rows_ * range / count_; }

 private:
  int rows_, count_;
};

}  // namespace strata::cpu
