// The penalties and biases of one pick, with one entry for each token that has any.
#pragma once

#include <span>
#include <vector>

#include "strata_backend.h"

namespace strata {

class Adjustments {
 public:
  explicit Adjustments(uint32_t vocabulary) : places_(vocabulary) { list_.reserve(vocabulary); }

  void clear() { list_.clear(); }
  std::span<const strata_adjustment> list() const { return list_; }

  strata_adjustment& of(int32_t token) {
    uint32_t& place = places_[token];
    if (place >= list_.size() || list_[place].token != token) {
      place = uint32_t(list_.size());
      list_.push_back({token, 0, 0, 0});
    }
    return list_[place];
  }

 private:
  std::vector<strata_adjustment> list_;
  std::vector<uint32_t> places_;  // of each token in the list; stale for one that is not
};

}  // namespace strata
