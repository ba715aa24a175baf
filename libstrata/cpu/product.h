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
  void (*pack)(const float* values, int first, int count, int columns, uint8_t* row);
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
  int rows, columns;
  std::span<const Token> tokens;
  int offset;
  bool accumulate;
  uint8_t* scratch;  // kProductScratch bytes, aligned to 64
};

constexpr size_t kProductScratch = 320 << 10;

struct Kernel {
  const Layout* layout;
  void (*multiply)(const Product&);
};

// In both kernels a token's result does not depend on the other tokens, or on how the rows are cut.
Kernel decode_kernel(uint32_t format);  // streams the weights past a few tokens
Kernel prompt_kernel(uint32_t format);  // unpacks them into panels, which many tokens then share

// Floats, with zeros up to a multiple of 32.
extern const Layout kFloatLayout;

}  // namespace strata::cpu
