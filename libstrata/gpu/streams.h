// HYPER_WRITE and NORM over the residual streams, as the first steps of a fused hyper-connection.
#pragma once

#include "gpu/product.h"

namespace strata::gpu {

// Its views are aligned to four floats.
struct Streams {
  View x, block, shares;  // a stream gets 2 sigmoid(its share) * block, if there is a block
  View written;           // where the sum goes
  View normed;
  const float* gains;  // null if there are no streams
  int gain_stride, width;
  float epsilon;

  STRATA_INLINE float share_logit(int row, int stream) const { return block.width ? shares[row][stream] : 0; }
  STRATA_INLINE float share_of(float logit) const { return block.width ? 2 * sigmoid(logit) : 0; }

  // Their loads come apart from their use, so that several can be in flight.
  struct Terms {
    Packed<4> x, block;

    STRATA_INLINE Packed<4> sum(float share) const {
      Packed<4> total;
      STRATA_UNROLL for (int i = 0; i < 4; ++i) total.at[i] = fmaf(share, block.at[i], x.at[i]);
      return total;
    }
  };

  STRATA_INLINE Terms terms(int row, int stream, int column) const {
    return {Packed<4>::of(x[row] + stream * width + column),
            block.width ? Packed<4>::of(block[row] + column) : Packed<4>{}};
  }

  // A block of at least width / 8 threads takes one stream of a row. put(column, values) gets the normed
  // ones, and before that note(column, values, gains) gets the written ones.
  STRATA_INLINE void write_and_norm(int row, int stream, auto put, auto... note) const {
    auto column_of = [&](int n) { return 4 * int(threadIdx.x + n * blockDim.x); };
    Terms found[2] = {};
    Packed<4> own_gains[2] = {}, values[2];
    STRATA_UNROLL for (int n = 0; n < 2; ++n) {
      if (column_of(n) >= width) break;
      found[n] = terms(row, stream, column_of(n));
      own_gains[n] = Packed<4>::of(gains + stream * gain_stride + column_of(n));
    }
    const float share = share_of(share_logit(row, stream));
    float squares = 0;
    STRATA_UNROLL for (int n = 0; n < 2; ++n) {
      values[n] = found[n].sum(share);
      STRATA_UNROLL for (const float value : values[n].at) squares = fmaf(value, value, squares);
      if (block.width && column_of(n) < width) values[n].store(written[row] + stream * width + column_of(n));
      if (column_of(n) < width) (note(column_of(n), values[n], own_gains[n]), ...);
    }
    const float factor = rsqrtf(block_sum(squares) / float(width) + epsilon);
    STRATA_UNROLL for (int n = 0; n < 2; ++n) {
      STRATA_UNROLL for (int i = 0; i < 4; ++i) values[n].at[i] *= factor * own_gains[n].at[i];
      if (column_of(n) < width) put(stream * width + column_of(n), values[n]);
    }
  }
};

constexpr int kStreams = 4, kWidestStream = 5120, kMostRank = 512;

// With more decode rows than this, multiply_streams() writes in a launch of its own, so it can do so in
// place.
constexpr int kMostInOneLaunch = 4;

// For decode rows: the write, into `streams.written`; the norm; and each normed stream's product with its
// columns of the matrices. A token's results for one stream follow those for the stream before.
void multiply_streams(Step& step, Product product, const Streams& streams);

}  // namespace strata::gpu
