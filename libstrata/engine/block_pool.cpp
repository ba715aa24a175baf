#include "engine/block_pool.h"

#include <algorithm>

#include "base/failure.h"

namespace strata {

Memory BlockPool::take() {
  if (bytes_ == 0) return {};
  if (budget_.used + bytes_ > budget_.limit) {
    fail(STRATA_OUT_OF_MEMORY, "the sequences' state would pass its limit of ", budget_.limit, " bytes");
  }
  Memory block;
  if (const std::lock_guard lock(mutex_); !spare_.empty()) {
    block = std::move(spare_.back());
    spare_.pop_back();
  }
  if (!block && on_device_.used + bytes_ > on_device_.limit)
    block = device_.allocate(bytes_, STRATA_MAPPED_MEMORY);
  if (!block) {
    const Memory own = device_.allocate(bytes_);
    on_device_.used += bytes_;
    block = {own.get(), [this, own](uint8_t*) { on_device_.used -= bytes_; }};
  }
  budget_.used += bytes_;
  return {block.get(), [this, block](uint8_t*) mutable {
            budget_.used -= bytes_;
            const std::lock_guard lock(mutex_);
            if (spare_.size() < spare_limit_) spare_.push_back(std::move(block));
          }};
}

void BlockPool::keep_spare(size_t count) {
  const std::lock_guard lock(mutex_);
  spare_.reserve(count);  // so that dropping a block never allocates
  spare_.resize(std::min(spare_.size(), count));
  spare_limit_ = count;
}

}  // namespace strata
