#include "engine/embedded_rows.h"

#include <algorithm>

namespace strata {

void EmbeddedRows::add(uint32_t position, int32_t id) {
  const auto [a, b, c] = place_of(int32_t(position) - 1).axes;
  strata_place place = place_of(int32_t(position));
  if ((id & kMoveBits) == STRATA_NEXT_COLUMN) place = {{a, b, c + 1}};
  if ((id & kMoveBits) == STRATA_NEXT_LINE) place = {{a, b + 1, a}};
  rows_.push_back({int32_t(position), id, place});
}

void EmbeddedRows::truncate(uint32_t length) {
  rows_.erase(std::ranges::lower_bound(rows_, int32_t(length), {}, &Row::position), rows_.end());
}

void EmbeddedRows::write_ids(std::span<int32_t> tokens) const {
  for (const Row& row : rows_) {
    if (size_t(row.position) < tokens.size()) tokens[row.position] = row.id;
  }
}

strata_place EmbeddedRows::place_of(int32_t position) const {
  const auto after = std::ranges::upper_bound(rows_, position, {}, &Row::position);
  if (after == rows_.begin()) return {{position, position, position}};
  const Row& last = after[-1];
  if (last.position == position) return last.place;
  const int32_t place = std::ranges::max(last.place.axes) + position - last.position;
  return {{place, place, place}};
}

}  // namespace strata
