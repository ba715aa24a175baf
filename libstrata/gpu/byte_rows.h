// A warp's 32 rows of quantized weights, on their way to the tensor cores as signed bytes.
//
// Each lane unpacks units of one row. A tensor core spreads a group over four lanes, so groups pass through
// shared memory once more. Lane 4g + c ends with rows 4g to 4g + 3, for tokens c and c + 4 of every eight.
#pragma once

#include "gpu/matmul.h"
#include "gpu/vendor/tile_bytes.h"

namespace strata::gpu {

constexpr int kByteRows = 32;

STRATA_EVERYWHERE constexpr int byte_rows_bytes(int pitch) { return kByteRows * (pitch + sizeof(Group)); }

#if defined(STRATA_BYTE_TILES)

// A lane's share of eight tokens' InputPairs.
struct Octet {
  // pair_of(token) gives each of the eight. This order of them spreads the lanes over the banks.
  STRATA_INLINE static Octet of(auto pair_of) {
    const int lane = threadIdx.x % 32;
    auto factors = [&](int token) { return *reinterpret_cast<const Quad*>(pair_of(token)->scales); };
    return {pair_of(lane / 8 + lane / 4 % 2 * 4)->codes[lane % 4],
            {factors(lane % 4), factors(lane % 4 + 4)}};
  }

  Quad codes;
  Quad factors[2];  // each token's scales, and then its sums
};

using OctetSums = float[2][4];  // by token and row

// A group of 32 rows, as a lane holds it.
struct Dealt {
  struct Factors {
    float scale[2], minimum[2];
  };

  // It is the g-th of the pair that `x` holds.
  template <class S>
  STRATA_INLINE void add_to(OctetSums& sums, const Octet& x, int g) const {
    constexpr ByteTile kStart{kBiasBits, kBiasBits, kBiasBits, kBiasBits};
    const uint32_t first = x.codes.word[2 * g], second = x.codes.word[2 * g + 1];
    const ByteTile firsts = S::kHalves && S::kMinimum ? kStart.plus(kEachByte, kEachByte, first) : kStart;
    STRATA_UNROLL for (int tile = 0; tile < 2; ++tile) {
      const ByteOperand& a = codes[tile];
      const ByteTile dots[2] = {
          S::kHalves ? kStart.plus(a.word[0], a.word[1], first) : kStart.plus(a, first, second),
          S::kHalves ? kStart.plus(a.word[2], a.word[3], second) : kStart};
      STRATA_UNROLL for (int i = 0; i < 4; ++i) {
        const int token = i % 2, row = 2 * tile + i / 2;
        const Factors& own = factors[row];
        const Quad& theirs = x.factors[token];
        sums[token][row] =
            add_group<S>(sums[token][row], {{dots[0].sum[i], dots[1].sum[i]}, firsts.sum[i]}, own.scale,
                         own.minimum, bits_as<float>(theirs.word[g]), bits_as<float>(theirs.word[2 + g]));
      }
    }
  }

  ByteOperand codes[2];
  Factors factors[4];
};

class ByteRows {
 public:
  // `memory` is byte_rows_bytes() of shared memory. Rows past the matrix's end repeat its last.
  STRATA_INLINE ByteRows(const uint8_t* matrix, const Matrix& m, int top, Stretch stretch, uint8_t* memory)
      : m_(m),
        stretch_(stretch),
        raw_(memory + kByteRows * sizeof(Group)),
        groups_(reinterpret_cast<Group*>(memory)),
        halves_{WaveRows([&](int slot) { return start_of(matrix, top, slot); }),
                WaveRows([&](int slot) { return start_of(matrix, top, 16 + slot); })},
        skew_(reinterpret_cast<uintptr_t>(start_of(matrix, top, lane())) % 16),
        first_(matrix + size_t(top) * m.row_bytes),
        last_at_((smaller(kByteRows, m.rows - top) - 1) * m.row_bytes) {}

  STRATA_INLINE static int first_row() { return lane() / 4 * 4; }
  STRATA_INLINE static int token(int nth) { return lane() % 4 + 4 * nth; }

  // Starts the copy of the stretch that begins at `column`.
  STRATA_INLINE void fetch(int column) const {
    STRATA_UNROLL for (int i = 0; i < 2; ++i) halves_[i].fetch(raw_ + 16 * i * stretch_.pitch, stretch_,
                                                               column, m_.row_bytes);
  }

  // The same, with eight lanes to each line of the cache. That halves the requests, which limit a product
  // with few tokens. It takes more instructions, which limit one with many.
  STRATA_INLINE void fetch_by_lines(int column) const {
    constexpr int kLine = 128, kMostLines = 4;  // that 256 columns reach into, at up to 12 bits each
    const int offset = stretch_.offset_of(column), bytes = smaller(stretch_.bytes, m_.row_bytes - offset);
    uint8_t* to = raw_ + lane() / 8 * 8 * stretch_.pitch;
    int row_at = lane() / 8 * m_.row_bytes;
    STRATA_UNROLL_BY(2) for (int n = 0; n < 8; ++n, to += stretch_.pitch, row_at += 4 * m_.row_bytes) {
      const uint8_t* const start = first_ + unsigned(offset + smaller(row_at, last_at_));
      const int in_line = reinterpret_cast<uintptr_t>(start) % kLine, skew = in_line % 16;
      const int at = lane() % 8 * 16 - (in_line & ~15);
      const uint8_t* const from = start + (at - skew);
      STRATA_UNROLL for (int line = 0; line < kMostLines * kLine; line += kLine) {
        if (unsigned(at + line) < unsigned(skew + bytes)) copy_to_shared(to + at + line, from + line);
      }
    }
  }

  // Unpacks the unit at `column`. Returns whether that leaves room for the next stretch, if there is one.
  template <class S>
  STRATA_INLINE bool unpack(int column, int end, Unit& unit) const {
    const uint8_t* row = raw_ + lane() * stretch_.pitch + ((skew_ + stretch_.offset_of(column)) & 15);
    const unsigned within = column & (stretch_.columns - 1);
    quant::with_format(m_.format, [&]<class F>(F) {
      if constexpr (quant::IsQuantized<F>) {
        if constexpr (std::is_same_v<ScalingOf<F>, S>)
          unpack_unit<F>(row, within / kUnit, end - column, unit);
      }
    });
    if (int(within) + kUnit < stretch_.columns || column + kUnit >= end) return false;
    warp_sync();
    return true;
  }

  // sums += two groups times the first `count` tokens, of which octet(n) gives eight at a time.
  template <class S, int kOctets>
  STRATA_INLINE void multiply(const Group* pair, int count, auto octet, OctetSums (&sums)[kOctets]) const {
    const Dealt dealt[2] = {deal<S>(pair[0]), deal<S>(pair[1])};
    STRATA_UNROLL for (int n = 0; n < kOctets; ++n) {
      if (n && n % kTogether == 0 && 8 * n >= count) break;
      const Octet x = octet(n);
      STRATA_UNROLL for (int g = 0; g < 2; ++g) dealt[g].add_to<S>(sums[n], x, g);
    }
  }

 private:
  static constexpr int kTogether = 4;  // octets, whose loads and products overlap

  STRATA_INLINE static int lane() { return threadIdx.x % 32; }

  // Lane `slot` unpacks this row.
  STRATA_INLINE const uint8_t* start_of(const uint8_t* matrix, int top, int slot) const {
    return matrix + size_t(smaller(top + slot % 8 * 4 + slot / 8, m_.rows - 1)) * m_.row_bytes;
  }

  template <class S>
  STRATA_INLINE Dealt deal(const Group& own) const {
    warp_sync();
    Group& slot = groups_[lane()];
    slot.codes = own.codes;
    STRATA_UNROLL for (int h = 0; h <= S::kHalves; ++h) {
      slot.scale[h] = own.scale[h];
      if (S::kMinimum) slot.minimum[h] = own.minimum[h];
    }
    warp_sync();
    Dealt dealt = {};
    STRATA_UNROLL for (int i = 0; i < 2; ++i) dealt.codes[i] =
        load_byte_rows(reinterpret_cast<const uint8_t*>(groups_ + 16 * i), sizeof(Group));
    STRATA_UNROLL for (int row = 0; row < 4; ++row) {
      const Group& from = groups_[lane() / 4 + 8 * row];
      STRATA_UNROLL for (int h = 0; h <= S::kHalves; ++h) {
        dealt.factors[row].scale[h] = from.scale[h];
        if (S::kMinimum) dealt.factors[row].minimum[h] = from.minimum[h];
      }
    }
    return dealt;
  }

  Matrix m_;
  Stretch stretch_;
  uint8_t* raw_;
  Group* groups_;
  WaveRows halves_[2];
  int skew_;
  const uint8_t* first_;  // of the rows
  int last_at_;           // in bytes from there
};

#endif

}  // namespace strata::gpu
