// The experts that a device holds. They take all of its memory that nothing else wants, in slabs that are
// given up on demand. An expert leaves the table at once and enters it when its copy has landed, so no step
// waits.
#pragma once

#include "base/counters.h"
#include "offload/demand.h"
#include "offload/store.h"

namespace strata {

class ExpertCache {
 public:
  // `scores` is empty, or what scores() gave in an earlier process.
  ExpertCache(Device& device, ExpertStore& store, Uploader& uploader, std::span<const float> scores,
              Counters& counters);
  ~ExpertCache();

  // Takes up to `limit` of the memory, less `spare` bytes, and fills it before it returns.
  void fill(uint64_t limit, uint64_t spare);

  bool holds(uint32_t expert) const { return held_[expert]; }
  bool holds_all() const { return held_count_ == store_.count(); }
  uint64_t last_misses() const { return last_misses_; }  // routes, in the last step that was counted
  std::vector<float> scores() const { return policy_.scores(); }
  strata_offload describe(uint32_t layer, strata_mailbox* mailbox, uint32_t* linked) const;
  const Demand& demand() const { return demand_; }

  // While it is frozen, it gives up no memory.
  void set_frozen(bool frozen) { frozen_ = frozen; }

  // Between steps. `adapt` publishes the copies that have landed, and gives the uploader the next ones.
  void adapt();
  void settle();  // waits for the copies under way, and publishes them
  void send_table(float link_share);
  void fetch_uses();
  // Once that has landed. With `all_held`, none of those uses was a miss, whatever has been evicted since.
  void count_uses(uint32_t rows, bool all_held);

  // Points the table at copies that last for one step.
  void lend(uint32_t expert, int matrix, const uint8_t* copy) { slots()[kMatrices * expert + matrix] = copy; }
  void send_layer(const ExpertStore::Layer& layer);
  void end_loans(const ExpertStore::Layer& layer);
  void end_loans();

 private:
  struct Kind {
    uint64_t slot_bytes;
    uint32_t experts = 0, slab_slots = 0, slots = 0;
    std::vector<Memory> slabs;

    uint32_t next_slab() const { return std::min(slab_slots, experts - slots); }
    double share() const { return double(slots) / experts; }
  };

  const void** slots() const { return reinterpret_cast<const void**>(table_.get() + kHeader); }
  uint8_t* address(const Policy::Move& move, int matrix) const;
  std::vector<uint32_t> sort_into_kinds();
  void grow(size_t most_slabs);
  bool shrink(uint64_t bytes);
  void start(std::vector<Policy::Move> moves);
  void queue_moves();
  void publish();
  void enter(const Policy::Move& move);
  void resize(uint32_t kind, uint32_t slots);
  void evict(uint32_t expert);

  static constexpr size_t kHeader = 64;  // of the table, for the link's share

  Device& device_;
  ExpertStore& store_;
  Uploader& uploader_;
  Counters& counters_;
  std::vector<Kind> kinds_;
  const std::vector<uint32_t> kind_of_;
  Policy policy_;
  Demand demand_;
  std::vector<uint8_t> held_;
  uint32_t held_count_ = 0, steps_ = 0;
  uint64_t limit_ = 0, spare_ = 0, last_misses_ = 0;
  const Memory table_, device_table_, uses_, device_uses_;
  std::vector<uint32_t> counted_;
  bool table_changed_ = true, may_grow_ = false, frozen_ = false;
  std::vector<Policy::Move> moves_;  // under way
  Uploader::Ticket landing_ = 0;
  uint32_t drops_ = 0;  // the uploader's, when it gave that ticket
};

}  // namespace strata
