// Products of weight matrices, in any format, with rows of activations.
#pragma once

#include "gpu/units.h"
#include "gpu/vendor/intake.h"

namespace strata::gpu {

// Tokens are numbered over the rows of a step, and then over `per_row` parts or routes of each.
struct Tokens {
  float* data;
  int per_row, row_stride, part_stride;

  STRATA_INLINE float* operator[](int token) const {
    return per_row == 1 ? data + size_t(token) * row_stride
                        : data + size_t(token / per_row) * row_stride + token % per_row * part_stride;
  }
  bool is_aligned() const {
    return reinterpret_cast<uintptr_t>(data) % 16 == 0 && (row_stride | part_stride) % 4 == 0;
  }
};

// A product's inputs as halves, InputPairs or InputUnits.
struct Rounded {
  uint8_t* data = nullptr;
  int first = 0, count = 0;  // of the product's tokens
  int repeats = 1;           // tokens for each row here
  int row_bytes = 0;

  STRATA_INLINE uint8_t* operator[](int row) const { return data + size_t(row) * row_bytes; }
};

struct Matrix {
  const uint8_t* data;  // unless it is routed
  uint32_t format, row_bytes;
  int rows;
  int slot;          // which of an expert's three matrices it is
  int first_column;  // of the output
  int first_block;   // set by the kernel's launcher
};

// The expert of one token. Its matrices are null if another side computes it.
struct Route {
  const uint8_t* matrices[3];
  int expert;
  float weight;
  bool linked;  // the matrices are in the host's memory
};

constexpr int kMostCompany = 4;

// The decode rows' routes that are computed with one route, which is the first of them, from one unpacking of
// their expert. If that route is in an earlier one's company, it has none.
struct alignas(16) Company {
  int routes[kMostCompany];  // -1 after the last
};

// For each token: out (+)= scale * [sigmoid(gate)] * (each matrix . in), side by side.
struct Product {
  Matrix matrices[4];
  int matrix_count, columns;
  Tokens in, out;
  bool swiglu;  // the input is silu(in[i]) * in[columns + i]
  bool accumulate;
  float scale;
  View gate;

  const Route* routes;  // null, or one for each token
  int experts;

  // For decode rows alone:
  Ahead ahead;
  const Company* companies;  // null, or one for each route
  bool routes_settled;       // before the last kernel began
  Rounded rounded_rows;      // absent, or the inputs as InputUnits
  bool shared_route;         // each row's last route is an expert whose formats are those of matrices 2 and 3

  // Indexing the array would copy all of this struct to local memory.
  STRATA_INLINE Matrix matrix_of(int block, bool shared = false) const {
    Matrix found = shared ? matrices[2] : matrices[0];
    STRATA_UNROLL for (int i = 1; i < 4; ++i) {
      if (i < matrix_count && block >= matrices[i].first_block) found = shared ? matrices[3] : matrices[i];
    }
    return found;
  }

  STRATA_INLINE Floats input(const float* token, int column) const {
    const Floats x = read_eight(token + column, columns - column);
    if (!swiglu) return x;
    const Floats up = read_eight(token + columns + column, columns - column);
    return Floats::of([&](int i) { return silu(x.lane[i]) * up.lane[i]; });
  }

  STRATA_INLINE float gain_of(int token) const { return gate.width ? scale * sigmoid(*gate[token]) : scale; }

  STRATA_INLINE void emit(float* to, float gain, float sum) const {
    *to = fmaf(gain, sum, accumulate ? *to : 0.0f);
  }
  STRATA_INLINE void emit(int token, int column, float sum) const {
    emit(out[token] + column, gain_of(token), sum);
  }

  // Of neighbouring results, of which `left` exist.
  template <int kCount>
  STRATA_INLINE void emit_run(float* to, int left, float gain, const float (&sums)[kCount]) const {
    if (left >= kCount && reinterpret_cast<uintptr_t>(to) % sizeof sums == 0) {
      Packed<kCount> run = accumulate ? Packed<kCount>::of(to) : Packed<kCount>{};
      STRATA_UNROLL for (int i = 0; i < kCount; ++i) run.at[i] = fmaf(gain, sums[i], run.at[i]);
      return run.store(to);
    }
    STRATA_UNROLL for (int i = 0; i < kCount; ++i) {
      if (i < left) emit(to + i, gain, sums[i]);
    }
  }

  std::span<const Matrix> own() const { return {matrices, size_t(matrix_count)}; }

  int rows() const {
    int total = 0;
    for (const Matrix& m : own()) total += m.rows;
    return total;
  }

  bool has_quantized() const { return std::ranges::any_of(own(), quant::is_quantized, &Matrix::format); }
  bool has_floats() const { return !std::ranges::all_of(own(), quant::is_quantized, &Matrix::format); }

  // Gives each matrix blocks_of(matrix) blocks of a launch, and returns how many there are.
  int deal_blocks_by(auto blocks_of) {
    int blocks = 0;
    for (int i = 0; i < matrix_count; ++i) {
      matrices[i].first_block = blocks;
      if (shared_route) matrices[i + 2].first_block = blocks;
      blocks += blocks_of(matrices[i]);
    }
    return blocks;
  }

  int deal_blocks(int rows_each) {
    return deal_blocks_by([=](const Matrix& m) { return divide_up(m.rows, rows_each); });
  }
};

// Of the op's weights `first` to `last`, with their results side by side.
Product product_of(const strata_op& op, int first, int last);

// Of a PROJECT, with its inputs and outputs.
Product product_of(const strata_op& op);

// A decode step leaves the memory idle between its large products, so kernels fetch the next weights
// meanwhile.
Ahead look_ahead(const Gpu& gpu, std::span<const strata_op> following);

// Some of the tokens that one expert takes: those that `order` lists from `first` on.
struct Visit {
  int first, count;
};

struct Schedule {
  const int* order;
  const Visit* visits;  // as many as could be needed; the spare ones have no tokens
  int visit_count;
  int side;  // the most tokens of a visit
};

// In each kernel a token's result does not depend on the other tokens.
void multiply_decode(Step& step, Product product);
void multiply_prompt(Step& step, Product product, Schedule schedule = {});
void multiply_plainly(Step& step, Product product, int first_token, int count);

// Kernels of multiply_decode(). Each returns false if the product is not for it.
bool multiply_in_tiles(Step& step, Product product);
bool multiply_routed(Step& step, Product product);

// Groups the prompt rows of a routed product by expert. The schedule also serves `next`.
Schedule schedule_experts(Step& step, const Product& product, const Product* next = nullptr);

}  // namespace strata::gpu
