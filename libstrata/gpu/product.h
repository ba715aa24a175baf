// Products of weight matrices, in any format, with rows of activations.
#pragma once

#include "gpu/step.h"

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

// One token as signed bytes. Each array is by group, so that neighbouring lanes share no bank.
struct Input {
  STRATA_EVERYWHERE static int bytes(int groups) {
    return round_up(groups * (2 * sizeof(Quad) + 3 * sizeof(float)), 16);
  }
  STRATA_INLINE Quad* codes(int half) const { return reinterpret_cast<Quad*>(memory) + half * groups; }
  STRATA_INLINE float* scales() const { return reinterpret_cast<float*>(codes(2)); }
  STRATA_INLINE float* sums(int half) const { return scales() + (1 + half) * groups; }  // times the scale

  STRATA_INLINE void put(int eighth, const Floats& x) const {
    const Quarter quarter = quantize(x);
    int sum = dot4(quarter.codes[0], kEachByte, dot4(quarter.codes[1], kEachByte, 0));
    sum += shuffle_xor(sum, 1);
    if (eighth >= 4 * groups) return;
    const int group = eighth / 4, half = eighth / 2 % 2;
    reinterpret_cast<uint64_t*>(codes(half) + group)[eighth % 2] = bits_as<uint64_t>(quarter);
    if (eighth % 2 == 0) sums(half)[group] = quarter.scale * float(sum);
    if (eighth % 4 == 0) scales()[group] = quarter.scale;
  }

  uint8_t* memory;
  int groups;
};

struct Matrix {
  const uint8_t* data;  // unless it is routed
  uint32_t format, row_bytes;
  int rows;
  int slot;                // which of an expert's three matrices it is
  int first_column;        // of the output
  int first_block, lanes;  // set by the kernel's launcher
};

// The expert of one token. Its matrices are null if another side computes it.
struct Route {
  const uint8_t* matrices[3];
  int expert;
  float weight;
  bool linked;  // the matrices are in the host's memory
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
  View streams;   // if present, out = the mean over these of stream * sigmoid(result)
  View silu_out;  // also gets silu() of the output's first columns

  const Route* routes;  // null, or one for each token
  int experts;

  // For decode rows alone:
  struct Stretch {
    const uint8_t* data;
    uint32_t bytes;
  } ahead[2];               // of the weights that a later product reads
  bool routes_settled;      // before the last kernel began
  uint8_t* quantized_rows;  // null, or each row's input as an Input
  bool shared_route;        // each row's last route is an expert whose formats are those of matrices 2 and 3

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

  STRATA_INLINE void emit(int token, float* row, int column, float gain, float sum) const {
    const float result = fmaf(gain, sum, accumulate ? row[column] : 0.0f);
    row[column] = result;
    if (column < silu_out.width) silu_out[token][column] = silu(result);
  }

  // When streams are mixed, kernels number the rows so that a column's rows in all of them are neighbours.
  STRATA_EVERYWHERE int stream_count(const Matrix& m) const {
    return streams.width ? m.rows / out.part_stride : 1;
  }

  // result(s) is the sum of row + s.
  STRATA_INLINE void finish(const Matrix& m, int token, int row, auto result) const {
    if (!streams.width) return emit(token, out[token], m.first_column + row, gain_of(token), result(0));
    const int count = stream_count(m), column = row / count;
    float mixed = 0;
    STRATA_UNROLL_BY(4) for (int s = 0; s < count; ++s) {
      mixed = fmaf(streams[token][s * out.part_stride + column], sigmoid(scale * result(s)), mixed);
    }
    out[token][column] = mixed / float(count);
  }
};

// Of the op's weights `first` to `last`, with their results side by side.
Product product_of(const strata_op& op, int first, int last);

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
bool multiply_in_tiles(Step& step,
                       Product product);  // multiply_decode, or false if it is not for this kernel
void multiply_prompt(Step& step, Product product, Schedule schedule = {});
void multiply_plainly(Step& step, Product product, int first_token, int count);

// Whether the kernels can take `streams` for a matrix this wide.
bool mixes_streams(const Gpu& gpu, const Matrix& matrix, int columns, int count);

// Groups the prompt rows of a routed product by expert.
Schedule schedule_experts(Step& step, const Product& product);

}  // namespace strata::gpu
