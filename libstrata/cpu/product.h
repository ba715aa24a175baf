// Products of a weight matrix, in any format, with rows of activations.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace strata::cpu {

// The form in which a kernel wants a row of activations.
struct Layout {
  size_t (*row_bytes)(int columns);
  // Packs `count` values that begin at column `first`, a multiple of 32.
  void (*pack)(const float* values, int first, int count, uint8_t* row);
};

// One row of activations, and where its results go.
struct Token {
  const uint8_t* input;
  float* output;
  float gain;
};

// For each token and each i below `rows`: output[offset + i] (+)= gain * (row i of the weights . input).
struct Product {
  const uint8_t* weights;
  const uint8_t* next_weights;  // those that this thread will probably read next, to prefetch
  int rows, columns;
  std::span<const Token> tokens;
  int offset;
  bool accumulate;
  uint8_t* scratch;  // kProductScratch bytes, aligned to 64
};

constexpr size_t kProductScratch = 320 << 10;

using Multiply = void(const Product&);

struct FewTokens {
  size_t most;
  Multiply* multiply;
};

// Two ways to the same bits. A token's result depends neither on the other tokens nor on how the rows are
// cut.
struct Kernel {
  const Layout* layout;
  FewTokens few;
  Multiply* many;

  void multiply(const Product& product) const {
    (product.tokens.size() <= few.most ? few.multiply : many)(product);
  }
};

Kernel kernel_for(uint32_t format);
FewTokens few_tokens_product(uint32_t format);

}  // namespace strata::cpu
