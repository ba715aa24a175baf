// Places blocks in one stretch of memory, so that those that are never in use at the same time share it.
#pragma once

#include <cstdint>
#include <vector>

namespace strata {

class Arena {
 public:
  struct Gap {
    uint64_t offset = 0, bytes = 0;
  };

  // Times are the numbers of ops. A block is in use from the first time that is noted for it to the last.
  uint32_t add_block();
  void note_use(uint32_t block, uint32_t time, uint64_t bytes);
  void note_scratch(uint32_t time, uint64_t bytes);

  // Returns the arena's size. The other methods then say where things are.
  uint64_t pack();
  uint64_t offset(uint32_t block) const { return blocks_[block].offset; }
  Gap scratch(uint32_t time) const;  // the largest stretch that no block uses then

 private:
  struct Block {
    uint32_t first = UINT32_MAX, last = 0;
    uint64_t bytes = 0, offset = 0;
    bool is_scratch = false;
  };

  std::vector<Gap> gaps(uint32_t first, uint32_t last, bool with_scratch) const;

  std::vector<Block> blocks_;
  std::vector<std::vector<uint32_t>> placed_;  // the blocks in use at each time
  uint64_t bytes_ = 0;
};

}  // namespace strata
