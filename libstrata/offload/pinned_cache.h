// Pinned copies of some experts, for a host that cannot pin them all.
//
// A slot goes first to whichever expert needs one. After that, an expert that the device holds too gives way,
// or else the one that was used longest ago. But it gives way only to one that was used since. A prompt goes
// through all experts in order, and would otherwise displace each just before its turn.
#pragma once

#include <map>

#include "base/device.h"

namespace strata {

class PinnedCache {
 public:
  // The bytes of each expert's slot. There are no slots yet.
  explicit PinnedCache(std::vector<uint64_t> sizes);

  // Takes up to `bytes` of mapped memory, for the same share of the experts of each size.
  void allocate(const Device& device, uint64_t bytes);
  uint64_t bytes() const { return bytes_; }

  uint8_t* find(uint32_t expert) const { return experts_[expert].slot; }
  // These two return a slot that the caller has to fill, or null.
  uint8_t* take_free_slot(uint32_t expert);
  uint8_t* use(uint32_t expert);
  void forget(uint32_t expert);  // its slot could not be filled

  void keep(uint32_t expert) { experts_[expert].last_use = ++clock_; }  // a use that takes no slot
  void set_on_device(uint32_t expert, bool on_device) { experts_[expert].on_device = on_device; }
  // An expert that is used keeps its slot until this says that nothing reads from any.
  void end_reads() { unread_until_ = clock_; }

 private:
  struct Expert {
    uint8_t* slot = nullptr;
    uint64_t last_use = 0;
    bool on_device = false;
  };
  struct Kind {
    std::vector<uint32_t> experts;
    std::vector<uint8_t*> free;
    size_t slots = 0;
  };

  void give_back_half(const Device& device);
  uint8_t* displace(const Kind& kind, uint64_t used_until);

  const std::vector<uint64_t> sizes_;
  std::vector<Expert> experts_;
  std::map<uint64_t, Kind> kinds_;  // by size
  std::vector<Memory> slabs_;
  uint64_t bytes_ = 0, clock_ = 0, unread_until_ = 0;
};

}  // namespace strata
