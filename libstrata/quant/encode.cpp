// A format stores a weight as `step * level - bias`, with one step and bias (a Line) for a group of
// weights and levels from a fixed grid. The encoders try kTrials lines on a group at once: with the trials
// in the innermost loop, the compiler vectorises them without reordering any sum.
#include "encode.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "half.h"

namespace strata::quant {
namespace {

constexpr int kTrials = 16;
constexpr float kLargestHalf = 65504.0f;
constexpr float kTiny = 1e-15f;  // far below the smallest half, and its square is still a normal float

struct Line {
  float step = 0, bias = 0;
};

float clamp(float x, float low, float high) {
  x = x > low ? x : low;
  return x < high ? x : high;
}

float inverse(float x) { return std::fabs(x) < kTiny ? 0.0f : 1.0f / x; }

// Writes a half-precision scale, and returns the value that a reader will see.
float store_half(float value, uint8_t* out) {
  const uint16_t half = float_to_half(clamp(value, -kLargestHalf, kLargestHalf));
  std::memcpy(out, &half, sizeof half);
  return half_to_float(half);
}

// The value of largest magnitude, with its sign.
float peak(const float* x, int count) {
  float low = 0, high = 0;
  for (int i = 0; i < count; ++i) {
    low = std::min(low, x[i]);
    high = std::max(high, x[i]);
  }
  return -low > high ? low : high;
}

// A grid rounds to its nearest `level`, and numbers the levels by `code`.
template <int Low, int High>
struct Integers {
  static float level(float x) { return clamp(x + 0x1.8p23f, Low + 0x1.8p23f, High + 0x1.8p23f) - 0x1.8p23f; }
  static int code(float x) { return int(level(x)) - Low; }
};

struct NonLinear {
  static constexpr float kLevels[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                        1,    13,   25,  38,  53,  69,  89,  113};
  // By half units from -128, since every midpoint between two levels is a multiple of one half.
  static constexpr auto kCodes = [] {
    std::array<uint8_t, 512> codes{};
    for (int cell = 0, code = 0; cell < 512; ++cell) {
      if (code < 15 && float(cell - 256) >= kLevels[code] + kLevels[code + 1]) ++code;
      codes[cell] = uint8_t(code);
    }
    return codes;
  }();
  static int code(float x) { return kCodes[int(clamp(2 * x + 256, 0, 511))]; }
  static float level(float x) { return kLevels[code(x)]; }
};

// A group of weights to be fitted to one line.
template <class Grid, int Size>
class Group {
 public:
  void assign(const float* x) {
    x_ = x;
    // Plain least squares gives away the large weights, which matter most to a model's output.
    float squares = 0;
    for (int i = 0; i < Size; ++i) squares += x[i] * x[i];
    const float unit = inverse(std::sqrt(squares / Size));
    for (int i = 0; i < Size; ++i) importance_[i] = 1 + std::fabs(x[i]) * unit;
  }

  // Rounds by each of `guess(0...kTrials - 1)`, refits the line to those levels, and returns the best.
  template <bool Biased = false>
  Line fit(auto guess) const {
    const Trials trials(guess);
    float w = 0, wx = 0, wq[kTrials] = {}, wqq[kTrials] = {}, wqx[kTrials] = {};
    for (int i = 0; i < Size; ++i) {
      w += importance_[i];
      wx += importance_[i] * x_[i];
#pragma GCC unroll 1
      for (int t = 0; t < kTrials; ++t) {
        const float level = trials.level(t, x_[i]), weighted = importance_[i] * level;
        wq[t] += weighted;
        wqq[t] += weighted * level;
        wqx[t] += weighted * x_[i];
      }
    }
    Line best = guess(0);
    float most_explained = 0;
    for (int t = 0; t < kTrials; ++t) {
      Line line = {wqx[t] * inverse(wqq[t]), 0};
      if constexpr (Biased) {
        const float step = (w * wqx[t] - wq[t] * wx) * inverse(w * wqq[t] - wq[t] * wq[t]);
        if (step * wq[t] > wx) line = {step, (step * wq[t] - wx) / w};  // a bias cannot be negative
      }
      const float explained = line.step * wqx[t] - line.bias * wx;
      if (explained > most_explained) {
        best = line;
        most_explained = explained;
      }
    }
    return best;
  }

  // The index of the best of `option(0...kTrials - 1)`, each taken as it is.
  int choose(auto option) const {
    const Trials trials(option);
    float errors[kTrials] = {};
    for (int i = 0; i < Size; ++i) {
#pragma GCC unroll 1
      for (int t = 0; t < kTrials; ++t) {
        const float error = trials.step[t] * trials.level(t, x_[i]) - trials.bias[t] - x_[i];
        errors[t] += importance_[i] * error * error;
      }
    }
    return int(std::min_element(errors, errors + kTrials) - errors);
  }

  void round(Line line, uint8_t* codes) const {
    const float per_step = inverse(line.step);
    for (int i = 0; i < Size; ++i) codes[i] = uint8_t(Grid::code((x_[i] + line.bias) * per_step));
  }

 private:
  struct Trials {
    explicit Trials(auto make) {
      for (int t = 0; t < kTrials; ++t) {
        const Line line = make(t);
        step[t] = line.step;
        bias[t] = line.bias;
        per_step[t] = inverse(line.step);
      }
    }
    float level(int t, float x) const { return Grid::level((x + bias[t]) * per_step[t]); }

    float step[kTrials], bias[kTrials], per_step[kTrials];
  };

  const float* x_;
  float importance_[Size];
};

// No search: every writer of Q8_0 rounds this way, so files agree bit for bit.
void encode_q8_0(const float* x, uint8_t* block) {
  const float step = std::min(std::fabs(peak(x, 32)) / 127, kLargestHalf);
  const float per_step = std::isnormal(step) ? 1 / step : 0;
  store_half(step, block);
  for (int i = 0; i < 32; ++i) {
    const int halves = int(clamp(x[i] * per_step * 2, -254, 254));
    block[2 + i] = uint8_t(halves - halves / 2);  // ties go away from zero
  }
}

void encode_q2_0(const float* x, uint8_t* block) {
  Group<Integers<-1, 2>, 64> group;
  group.assign(x);
  // The grid is lopsided, so both signs are tried; the best step is usually far below the peak.
  const float top = peak(x, 64);
  const Line rough = group.fit([&](int t) { return Line{(t % 2 ? -top : top) / (1 + 0.4f * float(t / 2))}; });
  const Line line = group.fit([&](int t) { return Line{rough.step * (0.84f + 0.02f * float(t))}; });
  uint8_t codes[64];
  group.round({store_half(line.step, block)}, codes);
  for (int i = 0; i < 16; ++i) {
    const uint8_t* four = codes + 4 * i;
    block[2 + i] = uint8_t(four[0] | four[1] << 2 | four[2] << 4 | four[3] << 6);
  }
}

void encode_iq4_nl(const float* x, uint8_t* block) {
  Group<NonLinear, 32> group;
  group.assign(x);
  // The peak goes near one end of the grid or the other.
  const float top = peak(x, 32);
  const Line line =
      group.fit([&](int t) { return Line{top / ((t % 2 ? 113 : -127) * (0.88f + 0.04f * float(t / 2)))}; });
  uint8_t codes[32];
  group.round({store_half(line.step, block)}, codes);
  for (int i = 0; i < 16; ++i) block[2 + i] = uint8_t(codes[i] | codes[16 + i] << 4);
}

// Eight groups of 32, whose steps and biases are 6-bit multiples of the block's two halves.
void encode_q4_k(const float* x, uint8_t* block) {
  using Multiple = Integers<0, 63>;
  Group<Integers<0, 15>, 32> groups[8];
  Line lines[8], largest;
  for (int g = 0; g < 8; ++g) {
    const auto [lowest, highest] = std::minmax_element(x + 32 * g, x + 32 * g + 32);
    const float low = std::min(*lowest, 0.0f), range = *highest - low;
    groups[g].assign(x + 32 * g);
    lines[g] = groups[g].fit<true>([&](int t) {
      // Each end of the range lands a little inside or outside the end of the grid.
      const float below = 0.25f * float(t % 4 - 1), above = 0.25f * float(t / 4 - 1);
      const float step = range / (15 + below + above);
      return Line{step, -low - below * step};
    });
    largest = {std::max(largest.step, lines[g].step), std::max(largest.bias, lines[g].bias)};
  }
  const Line unit = {store_half(largest.step / 63, block), store_half(largest.bias / 63, block + 2)};

  uint8_t steps[8], biases[8], codes[256];
  for (int g = 0; g < 8; ++g) {
    const auto step = [&](int t) {
      return Multiple::level(lines[g].step * inverse(unit.step) + float(t % 4) - 1.5f);
    };
    const auto bias = [&](int t) {
      return Multiple::level(lines[g].bias * inverse(unit.bias) + float(t / 4) - 1.5f);
    };
    const auto line = [&](int t) { return Line{unit.step * step(t), unit.bias * bias(t)}; };
    const int best = groups[g].choose(line);
    steps[g] = uint8_t(step(best));
    biases[g] = uint8_t(bias(best));
    groups[g].round(line(best), codes + 32 * g);
  }
  for (int g = 0; g < 4; ++g) {
    block[4 + g] = uint8_t(steps[g] | steps[4 + g] >> 4 << 6);
    block[8 + g] = uint8_t(biases[g] | biases[4 + g] >> 4 << 6);
    block[12 + g] = uint8_t((steps[4 + g] & 15) | biases[4 + g] << 4);
    for (int i = 0; i < 32; ++i)
      block[16 + 32 * g + i] = uint8_t(codes[64 * g + i] | codes[64 * g + 32 + i] << 4);
  }
}

// Sixteen groups of 16, whose steps are signed 8-bit multiples of the block's half.
void encode_q6_k(const float* x, uint8_t* block) {
  Group<Integers<-32, 31>, 16> groups[16];
  float steps[16];
  for (int g = 0; g < 16; ++g) steps[g] = peak(x + 16 * g, 16) / -32;
  // The slack lets even the largest group try longer steps.
  const float unit = store_half(peak(steps, 16) / -120, block + 208);

  uint8_t codes[256];
  for (int g = 0; g < 16; ++g) {
    const float exact = steps[g] * inverse(unit), away = std::copysign(1.0f, exact);
    const auto multiple = [&](int t) { return Integers<-128, 127>::level(exact + away * float(t - 3)); };
    groups[g].assign(x + 16 * g);
    const float best = multiple(groups[g].choose([&](int t) { return Line{unit * multiple(t)}; }));
    block[192 + g] = uint8_t(int(best));
    groups[g].round({unit * best}, codes + 16 * g);
  }
  for (int half = 0; half < 2; ++half) {
    const uint8_t* q = codes + 128 * half;
    for (int i = 0; i < 64; ++i) block[64 * half + i] = uint8_t((q[i] & 15) | q[64 + i] << 4);
    for (int i = 0; i < 32; ++i) {
      block[128 + 32 * half + i] =
          uint8_t(q[i] >> 4 | q[32 + i] >> 4 << 2 | q[64 + i] >> 4 << 4 | q[96 + i] >> 4 << 6);
    }
  }
}

struct Encoder {
  uint32_t format, weights, bytes;
  void (*encode_block)(const float*, uint8_t*);
};

constexpr Encoder kEncoders[] = {
    {8, 32, 34, encode_q8_0},    {12, 256, 144, encode_q4_k}, {14, 256, 210, encode_q6_k},
    {20, 32, 18, encode_iq4_nl}, {42, 64, 18, encode_q2_0},
};

}  // namespace

bool encode(uint32_t format, const float* values, uint64_t count, uint8_t* blocks) {
  for (const Encoder& encoder : kEncoders) {
    if (encoder.format != format || count % encoder.weights != 0) continue;
    for (uint64_t block = 0; block < count / encoder.weights; ++block) {
      encoder.encode_block(values + block * encoder.weights, blocks + block * encoder.bytes);
    }
    return true;
  }
  return false;
}

}  // namespace strata::quant
