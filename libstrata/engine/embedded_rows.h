// The rows of a sequence that carry an embedding: the caller's ids for them, and where they put every row on
// the three axes. Both follow from the ids alone, so forks, rewinds and exports need nothing more.
#pragma once

#include <span>
#include <vector>

#include "strata_backend.h"

namespace strata {

class EmbeddedRows {
 public:
  static bool is_valid_id(int32_t id) { return (id & kMoveBits) <= STRATA_NEXT_LINE; }

  void add(uint32_t position, int32_t id);  // after all the others
  void truncate(uint32_t length);
  void write_ids(std::span<int32_t> tokens) const;  // over the placeholders among a sequence's first tokens
  strata_place place_of(int32_t position) const;    // which may lie before the start

 private:
  static constexpr int32_t kMoveBits = 3;

  struct Row {
    int32_t position, id;
    strata_place place;
  };
  std::vector<Row> rows_;
};

}  // namespace strata
