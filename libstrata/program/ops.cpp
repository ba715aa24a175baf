#include "program/ops.h"

#include <cmath>
#include <cstring>

#include "base/experts.h"
#include "base/failure.h"
#include "quant/decode.h"
#include "strata_backend.h"

#define EXPECT(condition) ((condition) ? void() : fail(STRATA_BAD_MODEL, "it needs " #condition))

namespace strata {
namespace {

constexpr uint64_t kMostSmallWeights = 1 << 24;  // those that a backend may widen to floats
constexpr uint32_t kMostWindow = 1 << 24;        // the longest context

// Which inputs and weights an op takes, a letter each: required, optional or none.
void expect_operands(const strata_op& op, const char* inputs, const char* weights) {
  auto check = [](const char* role, int i, char rule, bool present) {
    if (rule == (present ? '-' : 'r'))
      fail(STRATA_BAD_MODEL, role, i, present ? " is not used" : " is missing");
  };
  for (int i = 0; i < 5; ++i) check("in", i, inputs[i], op.in[i].width);
  for (int i = 0; i < 4; ++i) {
    const strata_weight& weight = op.weights[i];
    check("w", i, weights[i], weight.count);
    EXPECT(weight.count <= 1 || op.kind == STRATA_OP_EXPERTS);
    EXPECT(!weight.count || (weight.format == STRATA_I64) == (op.kind == STRATA_OP_NGRAM_EMBED && i > 0));
  }
}

bool divides(uint64_t part, uint64_t whole) { return part && whole % part == 0; }

bool is_vector(const strata_weight& weight, uint64_t length) {
  return uint64_t(weight.rows) * weight.columns == length && length <= kMostSmallWeights;
}

void check_ngram_heads(const strata_weight& heads, uint64_t table_rows) {
  for (uint32_t i = 0; i < heads.columns; ++i) {
    uint64_t offset, size;
    std::memcpy(&offset, static_cast<const char*>(heads.data) + 8 * i, 8);
    std::memcpy(&size, static_cast<const char*>(heads.data) + 8 * (heads.columns + i), 8);
    EXPECT(size > 0 && size <= table_rows && offset <= table_rows - size);
  }
}

void check_columns(const strata_weight& columns, uint64_t width) {
  EXPECT(columns.format == STRATA_F32 && width <= kMostSmallWeights);
  for (uint64_t i = 0; i < uint64_t(columns.rows) * columns.columns; ++i) {
    float column;
    std::memcpy(&column, static_cast<const char*>(columns.data) + 4 * i, 4);
    EXPECT(column >= 0 && column < float(width));
  }
}

void check_axes(const strata_op& op) {
  EXPECT(is_vector(op.weights[1], op.out.width / 2) && !op.window);
  check_columns(op.weights[1], std::size(strata_place{}.axes));
}

void check_expert_terms(const strata_op& op) {
  const strata_weight& terms = op.weights[3];
  const uint64_t biases = 2 * uint64_t(op.weights[0].rows) + op.out.width;
  EXPECT(terms.count == 1 && terms.format == STRATA_F32 && terms.rows == op.weights[0].count);
  EXPECT(is_routed(op) ? terms.columns == kFactors || terms.columns == kFactors + biases
                       : terms.columns == 2);
}

void check_groups(const strata_op& op) {
  const uint64_t experts = op.in[0].width, groups = op.heads, kept = op.key_heads;
  EXPECT((op.flags & STRATA_SIGMOID) && divides(groups, experts) && experts / groups >= 2);
  EXPECT(groups <= kMostGroups && kept <= groups && op.out.width / 2 <= kept * (experts / groups));
}

// What 1.1 and 1.2 added means nothing on other kinds, and is refused there so that it can get a meaning
// later.
void check_newer_fields(const strata_op& op) {
  const bool is_experts = op.kind == STRATA_OP_EXPERTS, clamps = op.flags & STRATA_CLAMPED;
  EXPECT(!(op.flags & STRATA_GELU) || op.kind == STRATA_OP_SILU || (is_experts && !clamps));
  EXPECT((!clamps || is_experts) && (!(op.flags & STRATA_IN_GROUPS) || op.kind == STRATA_OP_ROUTE));
  EXPECT(clamps || op.kind == STRATA_OP_SOFTCAP ? op.limit > 0 && std::isfinite(op.limit) : op.limit == 0);
  EXPECT(op.window <= kMostWindow && (!op.window || op.kind == STRATA_OP_ATTEND || op.growth != 0));
  EXPECT(!(op.flags & STRATA_TANH) || op.kind == STRATA_OP_GELU);
  EXPECT(op.growth == 0 || (op.kind == STRATA_OP_ANGLES && op.window && std::isfinite(op.growth)));
}

}  // namespace

void check_op(const strata_op& op) {
  const uint64_t out = op.out.width, in0 = op.in[0].width, in1 = op.in[1].width, in2 = op.in[2].width;
  const uint64_t in3 = op.in[3].width, in4 = op.in[4].width, heads = op.heads, key_heads = op.key_heads;
  const uint64_t step = op.step;
  const auto& [w0, w1, w2, w3] = op.weights;
  const bool stores_only = !out && !in0 && (op.kind == STRATA_OP_SELECT || op.kind == STRATA_OP_ATTEND);
  EXPECT((out > 0 || stores_only) && std::isfinite(op.scale) && op.epsilon >= 0);
  const bool accumulates = op.flags & STRATA_ACCUMULATE;
  if (op.kind != STRATA_OP_PROJECT && op.kind != STRATA_OP_CONVOLVE && op.kind != STRATA_OP_EXPERTS) {
    EXPECT(accumulates == (op.kind == STRATA_OP_ADD || op.kind == STRATA_OP_HYPER_WRITE));
  }
  check_newer_fields(op);
  switch (op.kind) {
    case STRATA_OP_EMBED:
      expect_operands(op, "-----", "r---");
      return EXPECT(divides(w0.columns, out));
    case STRATA_OP_NGRAM_EMBED:
      expect_operands(op, "-----", "rrr-");
      EXPECT(w1.rows == 1 && w2.rows == 2 && divides(w1.columns - 1, w2.columns));
      EXPECT(out == uint64_t(w2.columns) * w0.columns);
      return check_ngram_heads(w2, w0.rows);
    case STRATA_OP_ANGLES:
      expect_operands(op, "-----", "ro--");
      if (w1.count) check_axes(op);
      return EXPECT(out % 2 == 0 && is_vector(w0, out / 2) && step <= STRATA_PAGE_TOKENS);
    case STRATA_OP_NORM:
      expect_operands(op, "r----", "r---");
      return EXPECT(in0 == out && divides(heads, out) && (is_vector(w0, out) || is_vector(w0, out / heads)));
    case STRATA_OP_PROJECT: {
      const bool grouped = op.flags & STRATA_GROUPED;
      expect_operands(op, "r----", grouped ? "r---" : "rooo");
      uint64_t rows = 0;
      for (const strata_weight& weight : op.weights) {
        EXPECT(!weight.count || weight.columns * heads == in0);
        rows += weight.count ? weight.rows : 0;
      }
      return EXPECT(grouped ? rows == out && divides(heads, out) : rows * heads == out);
    }
    case STRATA_OP_ADD:
      expect_operands(op, "o----", "o---");
      return EXPECT(w0.count ? in0 == 0 && is_vector(w0, out) : in0 == out);
    case STRATA_OP_MULTIPLY:
      expect_operands(op, "ro---", "o---");
      return EXPECT(in0 == out && (w0.count ? in1 == 0 && is_vector(w0, out) : in1 == out));
    case STRATA_OP_SOFTCAP:
    case STRATA_OP_SILU:
      expect_operands(op, "r----", "----");
      return EXPECT(in0 == out);
    case STRATA_OP_GATHER:
      expect_operands(op, "r----", "----");
      return EXPECT(divides(in0, out));
    case STRATA_OP_INPUT:
      return expect_operands(op, "-----", "----");
    case STRATA_OP_REPLACE:
      expect_operands(op, "-----", "----");
      return EXPECT(divides(heads, out));
    case STRATA_OP_LAYER_NORM:
      expect_operands(op, "r----", "rr--");
      return EXPECT(in0 == out && is_vector(w0, out) && is_vector(w1, out));
    case STRATA_OP_GELU:
      expect_operands(op, "r----", "r---");
      return EXPECT(in0 == out && is_vector(w0, out));
    case STRATA_OP_ATTEND_ALL:
      expect_operands(op, "rrr--", "----");
      return EXPECT(in0 == out && in1 == out && in2 == out && divides(heads, out) && key_heads == heads);
    case STRATA_OP_JOIN:
      expect_operands(op, w0.count ? "ro---" : "rr---", "o---");
      if (!w0.count) return EXPECT(divides(heads, in1) && out == heads * in0 + in1);
      EXPECT(heads == 1 && is_vector(w0, out));
      return check_columns(w0, in0 + in1);
    case STRATA_OP_ROTATE:
      expect_operands(op, "rr---", "o---");
      EXPECT(divides(heads, out) && divides(heads, in0) && in0 >= out);
      return EXPECT(in1 % 2 == 0 && in1 <= out / heads && (!w0.count || is_vector(w0, out / heads)));
    case STRATA_OP_CONVOLVE:
      expect_operands(op, "r----", "r---");
      EXPECT(in0 == out && w0.rows == out && is_vector(w0, out * w0.columns));
      return EXPECT(step > 0 && step * w0.columns <= 1024);
    case STRATA_OP_SELECT:
      expect_operands(op, stores_only ? "-r---" : "rro--", "----");
      EXPECT(!in2 || in2 == heads);
      EXPECT(op.cache == STRATA_F16 || op.cache == STRATA_F32);
      return EXPECT(in0 == heads * in1 && divides(step, STRATA_PAGE_TOKENS));
    case STRATA_OP_ATTEND:
      expect_operands(op, stores_only ? "-ro--" : "rrooo", stores_only ? "----" : "o---");
      EXPECT((!w0.count || is_vector(w0, heads)) && (!in3 || !op.window));
      EXPECT(divides(key_heads, in1) && divides(key_heads, heads) && in0 == in1 / key_heads * heads);
      EXPECT(in2 ? in2 == in1 && out == in0 : stores_only || (divides(heads, out) && out <= in0));
      EXPECT(!in3 || divides(step, STRATA_PAGE_TOKENS));
      EXPECT(!in4 || (divides(heads, in4) && in4 >= out));
      return EXPECT(op.cache == STRATA_Q8_0 || op.cache == STRATA_F16);
    case STRATA_OP_GATED_DELTA:
      expect_operands(op, "rrr--", "rrr-");
      EXPECT(divides(heads, out) && divides(key_heads, heads));
      EXPECT(in0 == out / heads * 2 * key_heads + out && in1 == 2 * heads && in2 == out);
      return EXPECT(is_vector(w0, heads) && is_vector(w1, heads) && is_vector(w2, out / heads));
    case STRATA_OP_ROUTE:
      expect_operands(op, "r----", op.flags & STRATA_SIGMOID ? "o---" : "----");
      if (op.flags & STRATA_IN_GROUPS) check_groups(op);
      return EXPECT(out % 2 == 0 && out / 2 <= in0 && (!w0.count || is_vector(w0, in0)));
    case STRATA_OP_EXPERTS:
      expect_operands(op, "roo--", "rrro");
      if (w3.count) check_expert_terms(op);
      EXPECT(w0.columns == in0 && w1.columns == in0 && w2.rows == out);
      EXPECT(w1.rows == w0.rows && w2.columns == w0.rows && w1.count == w0.count && w2.count == w0.count);
      return EXPECT(in1 ? in1 % 2 == 0 && in1 / 2 <= w0.count && in2 == 0 : w0.count == 1 && in2 <= 1);
    case STRATA_OP_HYPER_MIX:
      expect_operands(op, "rr---", "----");
      return EXPECT(divides(out, in0) && in1 == in0);
    case STRATA_OP_HYPER_WRITE:
      expect_operands(op, "rr---", "----");
      return EXPECT(out == in0 * in1);
    case STRATA_OP_MATCH_GATE:
      expect_operands(op, "rrr--", "----");
      return EXPECT(in0 == out && in1 == out && divides(in2, out));
    default:
      fail(STRATA_BAD_MODEL, "its kind is unknown");
  }
}

StateNeed state_need(const strata_op& op) {
  auto cell = [](uint32_t format, uint64_t width) {
    return quant::geometry(format).bytes_of((width + 31) / 32 * 32);
  };
  const uint64_t out = op.out.width, tentative = STRATA_WINDOW_ROWS;
  switch (op.kind) {
    case STRATA_OP_SELECT:
      return {true, STRATA_PAGE_TOKENS / op.step * cell(op.cache, op.in[1].width)};
    case STRATA_OP_ATTEND: {
      const uint64_t cells = uint64_t(op.key_heads) * (op.in[2].width ? 2 : 1) * STRATA_PAGE_TOKENS;
      return {true, cells * cell(op.cache, op.in[1].width / op.key_heads), op.window};
    }
    case STRATA_OP_CONVOLVE:
      return {false, ((op.weights[0].columns - 1) * op.step + tentative) * out * sizeof(float)};
    case STRATA_OP_GATED_DELTA:
      return {false,
              (out * (out / op.heads) + tentative * (op.in[0].width + op.in[1].width)) * sizeof(float)};
    default:
      return {false, 0};
  }
}

uint32_t minor_version_of(const strata_op& op) {
  const bool joins_rows = op.kind == STRATA_OP_GATHER && op.out.width != op.in[0].width;
  if ((op.kind >= STRATA_OP_INPUT && op.kind <= STRATA_OP_ATTEND_ALL) || has_axes(op) || joins_rows) return 2;
  const bool has_new_weight = (op.kind == STRATA_OP_ATTEND && op.weights[0].count) ||
                              (op.kind == STRATA_OP_EXPERTS && op.weights[3].count);
  return op.kind == STRATA_OP_MULTIPLY || op.kind == STRATA_OP_SOFTCAP || op.window || has_new_weight ||
         (op.flags & (STRATA_GELU | STRATA_CLAMPED | STRATA_IN_GROUPS));
}

bool needs_sequence(const strata_op& op) {
  return op.kind == STRATA_OP_EMBED || op.kind == STRATA_OP_NGRAM_EMBED || op.kind == STRATA_OP_ANGLES ||
         op.kind == STRATA_OP_GATHER || op.kind == STRATA_OP_ATTEND_ALL || value_width(op) > 0 ||
         state_need(op).bytes > 0;
}

uint64_t matrix_bytes(const strata_weight& weight) {
  const quant::Geometry block =
      weight.format == STRATA_I64 ? quant::Geometry{1, 8} : quant::geometry(weight.format);
  return divides(block.weights, weight.columns) ? block.bytes_of(weight.columns) * weight.rows : 0;
}

}  // namespace strata
