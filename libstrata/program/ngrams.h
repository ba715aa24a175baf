// The hash of NGRAM_EMBED.
#pragma once

#include <cstring>

#include "strata.h"

namespace strata {

// Calls visit(entry) with the table's row for each head, in order.
void each_ngram_entry(const strata_op& op, const int32_t* tokens, uint32_t position, auto visit) {
  const strata_weight &multipliers = op.weights[1], &heads = op.weights[2];
  auto constant = [](const strata_weight& weight, uint32_t i) {
    uint64_t value;
    std::memcpy(&value, static_cast<const uint8_t*>(weight.data) + i * sizeof value, sizeof value);
    return value;
  };
  const uint32_t heads_each = heads.columns / (multipliers.columns - 1);
  uint64_t hash = tokens[position] * constant(multipliers, 0);
  bool ended = false;
  for (uint32_t back = 1, head = 0; back < multipliers.columns; ++back) {
    ended = ended || back > position || uint32_t(tokens[position - back]) == op.boundary;
    hash ^= (ended ? op.boundary : tokens[position - back]) * constant(multipliers, back);
    for (; head < back * heads_each; ++head)
      visit(uint32_t(constant(heads, head) + hash % constant(heads, heads.columns + head)));
  }
}

}  // namespace strata
