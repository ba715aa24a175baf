// What the products on matrix units share. prompt_product.cu chooses among them.
//
// A wave copies a stretch of its rows into shared memory as the file holds them, unpacks kDepth columns into
// registers, and multiplies them by a panel of tokens. matmul.cu and matmul_few.cu sum in the same order,
// unless several blocks share the columns (split.h).
#pragma once

#include "gpu/split.h"
#include "gpu/vendor/tile.h"
#include "quant/decode.h"

namespace strata::gpu {

// How much of a row comes into shared memory at a time.
struct Stretch {
  int columns, bytes, pitch;

  // In a row, of the stretch that holds `column`.
  STRATA_INLINE int offset_of(unsigned column) const {
    return int(columns == kDepth ? column / kDepth : column / 256) * bytes;
  }
};

// A copy starts up to 15 bytes early, and a load may pass its end by 4. An odd pitch spreads the banks.
STRATA_EVERYWHERE constexpr Stretch stretch_of(int block_weights, int block_bytes, int least_columns) {
  const int columns = block_weights > least_columns ? block_weights : least_columns;
  const int bytes = columns / block_weights * block_bytes;
  return {columns, bytes, (divide_up(bytes + 20, 16) | 1) * 16};
}

// Those of a product's matrices.
class Stretches {
 public:
  Stretches(const Product& p, int least_columns, bool only_quantized = false) {
    for (const Matrix& m : p.own()) {
      if (only_quantized && !quant::is_quantized(m.format)) continue;
      const quant::Geometry block = quant::geometry(m.format);
      by_slot_[m.slot] = stretch_of(block.weights, block.bytes, least_columns);
      widest_pitch = std::max(widest_pitch, by_slot_[m.slot].pitch);
    }
  }

  // Indexing, or a choice of whole structs, would go through memory.
  STRATA_INLINE Stretch of(const Matrix& m) const {
    Stretch found = by_slot_[0];
    STRATA_UNROLL for (int i = 1; i < 4; ++i) {
      const auto [columns, bytes, pitch] = by_slot_[i];
      found = {m.slot == i ? columns : found.columns, m.slot == i ? bytes : found.bytes,
               m.slot == i ? pitch : found.pitch};
    }
    return found;
  }

  int widest_pitch = 0;

 private:
  Stretch by_slot_[4] = {};
};

// As aligned_eight(), but as halves.
template <class F>
STRATA_INLINE Quad narrow_eight(const void* from) {
  if constexpr (std::is_same_v<F, quant::F16>) return *static_cast<const Quad*>(from);
  return to_halves(aligned_eight<F>(from));
}

template <class F>
STRATA_INLINE void widen_group(const uint8_t* row, int group, int columns_left, uint32_t (&words)[16]) {
  Quad halves[4];
  if constexpr (quant::IsQuantized<F>) {
    const Group w = unpack<F>(row, group);
    STRATA_UNROLL for (int i = 0; i < 4; ++i) {
      const bool real = F::kWeights >= kDepth || columns_left > 0;
      halves[i] = widen_codes(w.codes.word[2 * i], w.codes.word[2 * i + 1], real ? w.scale[i / 2] : 0,
                              real ? w.minimum[i / 2] : 0);
    }
  } else if (columns_left >= 32 && reinterpret_cast<uintptr_t>(row) % 16 == 0) {  // as is usual
    STRATA_UNROLL for (int i = 0; i < 4; ++i) halves[i] =
        narrow_eight<F>(row + (32 * group + 8 * i) * F::kBytes);
  } else {
    STRATA_UNROLL for (int i = 0; i < 4; ++i) {
      Floats w = 8 * i < columns_left ? F::eight(row + (32 * group + 8 * i) * F::kBytes) : Floats{};
      if (columns_left < 32)
        w = Floats::of([&](int j) { return 8 * i + j < columns_left ? w.lane[j] : 0.0f; });
      halves[i] = to_halves(w);
    }
  }
  STRATA_UNROLL for (int i = 0; i < 16; ++i) words[i] = halves[i / 4].word[i % 4];
}

// What a block knows of each of its tokens.
struct Token {
  const uint8_t* in;
  float* out;
  float gain;
};

// A block's tokens: those of one visit to an expert, or else the `index`-th kTokens of all.
template <int kTokens>
struct BlockTokens : Visit {
  STRATA_INLINE BlockTokens(const Product& p, const Rounded& x, const Schedule& schedule, int index)
      : Visit{index * kTokens, smaller(kTokens, x.count - index * kTokens)},
        order(p.routes ? schedule.order : nullptr),
        offset(x.first) {
    if (p.routes) static_cast<Visit&>(*this) = schedule.visits[index];
  }

  STRATA_INLINE int operator[](int i) const { return order ? order[first + i] : offset + first + i; }

  STRATA_INLINE const uint8_t* input(const Rounded& x, int i) const {
    return x[((*this)[i] - x.first) / x.repeats];
  }

  STRATA_INLINE void describe(const Product& p, const Rounded& x, Token* tokens,
                              size_t out_offset = 0) const {
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
      const int id = (*this)[i];
      tokens[i] = {input(x, i), p.out[id] + out_offset, p.gain_of(id)};
    }
  }

  const int* order;
  int offset;
};

// A wave's 16 rows of weights, on their way through shared memory.
class WaveRows {
 public:
  // start_of(row) is where the row begins in the device's memory.
  template <class StartOf>
  STRATA_INLINE explicit WaveRows(StartOf start_of) {
    STRATA_UNROLL for (int n = 0; n < kFetched; ++n) starts_[n] = start_of(lane() / 4 + 8 * n);
    STRATA_UNROLL for (int n = 0; n < kOwnGroups; ++n) {
      skews_ |= reinterpret_cast<uintptr_t>(start_of(own_row(n))) % 16 << 8 * n;
    }
  }

  // Starts the copy of the stretch that begins at `column`. kMostBytes are the stretch's, if they are known.
  template <int kMostBytes = 0>
  STRATA_INLINE void fetch(uint8_t* raw, Stretch stretch, int column, int row_bytes) const {
    const int offset = stretch.offset_of(column);
    const int bytes = smaller(stretch.bytes, row_bytes - offset);
    STRATA_UNROLL for (int n = 0; n < kFetched; ++n) {
      const int skew = reinterpret_cast<uintptr_t>(starts_[n] + offset) % 16;
      uint8_t* const to = raw + (lane() / 4 + 8 * n) * stretch.pitch + lane() % 4 * 16;
      const uint8_t* const from = starts_[n] + (offset - skew + lane() % 4 * 16);
      const int left = skew + bytes - lane() % 4 * 16;
      if constexpr (kMostBytes) {
        STRATA_UNROLL for (int at = 0; at < kMostBytes + 15; at += 64) {
          if (at < left) copy_to_shared(to + at, from + at);
        }
      } else {
        STRATA_UNROLL_BY(1) for (int at = 0; at < left; at += 64) copy_to_shared(to + at, from + at);
      }
    }
  }

  // The kDepth columns from `column` on, of which `columns_left` exist.
  template <class F>
  STRATA_INLINE void widen(const uint8_t* raw, Stretch stretch, int column, int columns_left,
                           OwnGroups& weights) const {
    const int first_group = (column & (stretch.columns - 1)) / 32;
    STRATA_UNROLL for (int n = 0; n < kOwnGroups; ++n) {
      const uint8_t* row =
          raw + own_row(n) * stretch.pitch + (((skews_ >> 8 * n) + stretch.offset_of(column)) & 15);
      widen_group<F>(row, first_group + own_group(n), columns_left - 32 * own_group(n), weights[n]);
    }
  }

 private:
  static constexpr int kFetched = 64 / kWaveLanes;  // rows, of which a lane copies every fourth piece

  STRATA_INLINE static int lane() { return threadIdx.x % kWaveLanes; }

  const uint8_t* starts_[kFetched];
  int skews_ = 0;  // of the lane's own rows, a byte each
};

// Writes the sums of a wave whose first row is `top`.
template <int kTiles>
STRATA_INLINE void emit_sums(const Product& p, const Matrix& m, const Token* tokens, int count, int top,
                             const Tile (&sums)[kTiles]) {
  STRATA_UNROLL for (int n = 0; n < kTiles * kSums; ++n) {
    const int i = n / kSums * 16 + Tile::column(n % kSums);
    const int row = top + Tile::row(n % kSums);
    if (i < count && row < m.rows) {
      const Token token = tokens[i];
      p.emit(token.out + m.first_column + row, token.gain, sums[n / kSums].sum[n % kSums]);
    }
  }
}

// ---- Inputs

enum class Rounding {
  kDealt,  // in the order of source_word(), and padded to kDepth
  kPlain,  // as allocate_halves() lays them out
  kSilu,   // the same, of silu(input)
};

// Of `count` tokens from `first` on.
Rounded round_to_halves(Step& step, const Product& product, int first, int count, Rounding rounding);
Rounded round_to_bytes(Step& step, const Product& product, int first, int count);
// As InputPairs, by panel of kBytePanelTokens, then by columns, and then by token.
Rounded round_to_panels(Step& step, const Product& product, int first, int count);
Rounded allocate_halves(Step& step, int first, int count, int columns);

// ---- Kernels, and the most tokens of their blocks

int panel_tokens(const Gpu& gpu);
void multiply_many(Step& step, Product product, const Rounded& dealt, const Schedule& schedule);

constexpr int kFewTokens = 32;
bool fits_few(const Gpu& gpu, const Product& product);  // in its shared memory
void multiply_few(Step& step, Product product, const Rounded& dealt, const Schedule& schedule);

constexpr int kBytePanelTokens = 128;
void multiply_bytes(Step& step, Product product, const Rounded& bytes, const Schedule& schedule);
size_t unpacked_bytes(Product product);
void multiply_unpacked(Step& step, Product product, const Rounded& panels);

// For decode rows and dense matrices. A result is the sum of up to kMostParts parts, in warp_sum()'s order. A
// part is a sum of part_size() neighbouring units, in rising order. That does not depend on the tokens.
constexpr int kMostParts = 16;
int part_size(const Gpu& gpu, const Product& product);
bool fits_few_bytes(const Gpu& gpu, Product product);
void multiply_few_bytes(Step& step, Product product, const Rounded& bytes);

// With `streams`, the product gives their gates, and the result is their mix.
void multiply_halves(Step& step, Product product, const Rounded& plain, const Rounded* streams = nullptr);

}  // namespace strata::gpu
