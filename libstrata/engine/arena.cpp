#include "engine/arena.h"

#include <algorithm>
#include <numeric>

#include "base/device.h"

namespace strata {

uint32_t Arena::add_block() {
  blocks_.emplace_back();
  return uint32_t(blocks_.size() - 1);
}

void Arena::note_use(uint32_t number, uint32_t time, uint64_t bytes) {
  Block& block = blocks_[number];
  block.first = std::min(block.first, time);
  block.last = std::max(block.last, time);
  block.bytes = std::max(block.bytes, aligned(bytes));
  placed_.resize(std::max<size_t>(placed_.size(), time + 1));
}

void Arena::note_scratch(uint32_t time, uint64_t bytes) {
  if (!bytes) return;
  note_use(add_block(), time, bytes);
  blocks_.back().is_scratch = true;
}

// What the blocks placed so far leave free during these times. The last gap reaches the arena's present end.
std::vector<Arena::Gap> Arena::gaps(uint32_t first, uint32_t last, bool with_scratch) const {
  std::vector<Gap> taken;
  for (uint32_t time = first; time <= last && time < placed_.size(); ++time) {
    for (uint32_t number : placed_[time]) {
      const Block& block = blocks_[number];
      const bool is_new = time == first || time == block.first;
      if (is_new && (with_scratch || !block.is_scratch)) taken.push_back({block.offset, block.bytes});
    }
  }
  std::ranges::sort(taken, {}, &Gap::offset);
  std::vector<Gap> free;
  uint64_t end = 0;
  for (const auto& [offset, bytes] : taken) {
    if (offset > end) free.push_back({end, offset - end});
    end = std::max(end, offset + bytes);
  }
  free.push_back({end, bytes_ - end});
  return free;
}

// The blocks that take the most memory for the longest time go first, each into the lowest gap that holds it.
uint64_t Arena::pack() {
  std::vector<uint32_t> order(blocks_.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](uint32_t number) {
    const Block& block = blocks_[number];
    return block.bytes * (block.last - block.first + 1);
  });
  for (uint32_t number : order) {
    Block& block = blocks_[number];
    const std::vector<Gap> free = gaps(block.first, block.last, true);
    auto holds = [&](const Gap& gap) { return gap.bytes >= block.bytes; };
    block.offset = std::find_if(free.begin(), free.end() - 1, holds)->offset;
    bytes_ = std::max(bytes_, block.offset + block.bytes);
    for (uint32_t time = block.first; time <= block.last; ++time) placed_[time].push_back(number);
  }
  return bytes_;
}

Arena::Gap Arena::scratch(uint32_t time) const {
  return std::ranges::max(gaps(time, time, false), {}, &Gap::bytes);
}

}  // namespace strata
