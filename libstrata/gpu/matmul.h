// What the two products for prompt rows share: matmul.cu for many tokens, and matmul_few.cu for few.
//
// A wave copies a stretch of its 16 rows into shared memory as the file holds them, widens kDepth columns
// into registers, and multiplies them by a panel of tokens. Both kernels sum in the same order, unless
// several blocks share the columns (split.h).
#pragma once

#include "gpu/split.h"
#include "gpu/vendor/tile.h"
#include "quant/decode.h"

namespace strata::gpu {

// How much of a row comes into shared memory at a time.
struct Stretch {
  int columns, bytes, pitch;
};

// A copy starts up to 15 bytes early, and a load may pass its end by 4. An odd pitch spreads the banks.
STRATA_EVERYWHERE constexpr Stretch stretch_of(int block_weights, int block_bytes, int least_columns) {
  const int columns = block_weights > least_columns ? block_weights : least_columns;
  const int bytes = columns / block_weights * block_bytes;
  return {columns, bytes, (divide_up(bytes + 20, 16) | 1) * 16};
}

inline Stretch stretch_of(const Matrix& m, int least_columns) {
  const quant::Geometry block = quant::geometry(m.format);
  return stretch_of(block.weights, block.bytes, least_columns);
}

// Eight floats of any format that lie on a 16-byte boundary, as halves.
template <class F>
STRATA_INLINE Quad narrow_eight(const uint8_t* from) {
  const Quad* const quads = reinterpret_cast<const Quad*>(from);
  if constexpr (std::is_same_v<F, quant::F16>) return quads[0];
  const Quad raw[2] = {quads[0], quads[F::kBytes / 4]};
  return to_halves(Floats::of([&](int n) {
    if constexpr (F::kBytes == 4) return bits_as<float>(raw[n / 4].word[n % 4]);
    return bits_as<float>(n % 2 ? raw[0].word[n / 2] & 0xffff0000 : raw[0].word[n / 2] << 16);
  }));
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
      Floats w = F::eight(row + (32 * group + 8 * i) * F::kBytes);
      if (columns_left < 32)
        w = Floats::of([&](int j) { return 8 * i + j < columns_left ? w.lane[j] : 0.0f; });
      halves[i] = to_halves(w);
    }
  }
  STRATA_UNROLL for (int i = 0; i < 16; ++i) words[i] = halves[i / 4].word[i % 4];
}

struct Halves {
  const Half* data;
  int first, count;  // of the product's tokens
  int repeats;       // tokens for each row here
  int width;
};

// What a block knows of each of its tokens.
struct Token {
  const Half* in;
  float* out;
  float gain;
  int id;
};

// The tokens of block (_, y): those of one visit to an expert, or else the y-th kTokens of all.
template <int kTokens>
struct BlockTokens : Visit {
  STRATA_INLINE BlockTokens(const Product& p, const Halves& x, const Schedule& schedule)
      : Visit{int(blockIdx.y) * kTokens, smaller(kTokens, x.count - int(blockIdx.y) * kTokens)},
        order(p.routes ? schedule.order : nullptr),
        offset(x.first) {
    if (p.routes) static_cast<Visit&>(*this) = schedule.visits[blockIdx.y];
  }

  STRATA_INLINE int operator[](int i) const { return order ? order[first + i] : offset + first + i; }

  STRATA_INLINE const Half* input(const Halves& x, int i) const {
    return x.data + size_t(((*this)[i] - x.first) / x.repeats) * x.width;
  }

  STRATA_INLINE void describe(const Product& p, const Halves& x, Token* tokens, size_t out_offset = 0) const {
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
      const int id = (*this)[i];
      tokens[i] = {input(x, i), p.out[id] + out_offset, p.gain_of(id), id};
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
    const int offset = offset_of(stretch, column);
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
          raw + own_row(n) * stretch.pitch + (((skews_ >> 8 * n) + offset_of(stretch, column)) & 15);
      widen_group<F>(row, first_group + own_group(n), columns_left - 32 * own_group(n), weights[n]);
    }
  }

 private:
  static constexpr int kFetched = 64 / kWaveLanes;  // rows, of which a lane copies every fourth piece

  STRATA_INLINE static int lane() { return threadIdx.x % kWaveLanes; }
  STRATA_INLINE static int offset_of(Stretch stretch, unsigned column) {
    return int(stretch.columns == kDepth ? column / kDepth : column / 256) * stretch.bytes;
  }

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
      p.emit(token.id, token.out, m.first_column + row, token.gain, sums[n / kSums].sum[n % kSums]);
    }
  }
}

constexpr int kFewTokens = 32;  // the widest panel of multiply_few

bool fits_few(const Gpu& gpu, const Product& product);  // in its shared memory
void multiply_few(Step& step, Product product, const Halves& x, const Schedule& schedule);

}  // namespace strata::gpu
