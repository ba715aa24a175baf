// The experts that are kept in RAM where they are not all pinned there: first those that the device lacks,
// and then, as room allows, those that it may soon give up.
#pragma once

#include <atomic>
#include <future>
#include <list>

#include "offload/store.h"

namespace strata {

class RamCache {
 public:
  explicit RamCache(const ExpertStore& store) : store_(store), entries_(store.count()) {}
  ~RamCache() { closing_ = true; }

  // Reads as many as fit on all threads, by the device's scores. That is far quicker than one by one.
  void fill(std::span<const float> scores, const strata_host& host);

  // Maps an expert for the CPU, so that a file that cannot be read is an error and not a signal.
  void use(uint32_t expert);

  void note_entered(uint32_t expert);  // the device
  void note_evicted(uint32_t expert);

  // Hands the reads and drops that have become due to another thread, unless that is still busy.
  void catch_up();

 private:
  struct Entry {
    bool on_device = false;
    bool kept = false;
    bool checked = false;  // mapped by `use` since it was last kept
    std::list<uint32_t>::iterator place;
  };
  struct Task {
    uint32_t expert;
    bool keeps;
  };

  std::list<uint32_t>& list_of(const Entry& entry) { return entry.on_device ? spare_ : needed_; }
  uint64_t bytes_of(uint32_t expert) const { return store_.layer_of(expert).slot_bytes; }
  bool fits(uint32_t expert) const { return kept_bytes_ + bytes_of(expert) <= store_.ram(); }
  void keep(uint32_t expert);
  void make_room(uint32_t expert, std::list<uint32_t>& victims);
  void move(uint32_t expert, bool on_device);

  const ExpertStore& store_;
  std::vector<Entry> entries_;
  std::list<uint32_t> needed_;  // kept, and not on the device; the least recently used first
  std::list<uint32_t> spare_;   // kept, though on the device; those that have been there longest first
  uint64_t kept_bytes_ = 0;
  std::vector<Task> due_;
  std::atomic<bool> closing_ = false;
  std::future<void> working_;
};

}  // namespace strata
