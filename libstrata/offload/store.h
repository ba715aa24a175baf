// One device's routed experts as the host has them. If it can, it pins them all, in their mapped files or
// else as a copy. Otherwise it pins copies of some, and reads the others on demand.
#pragma once

#include <deque>
#include <span>
#include <vector>

#include "base/uploader.h"
#include "offload/pinned_cache.h"
#include "offload/pins.h"
#include "program/program.h"

namespace strata {

constexpr int kMatrices = 3;  // of an expert

// Experts are numbered through the layers.
class ExpertStore {
 public:
  struct Layer {
    strata_op op;  // with the host's addresses
    uint32_t first, count;
    uint64_t bytes[kMatrices], slot_bytes;
    const uint8_t* pinned[kMatrices];

    const uint8_t* matrix(uint32_t expert, int i) const {
      return static_cast<const uint8_t*>(op.weights[i].data) + (expert - first) * op.weights[i].stride;
    }
    uint64_t offset_in_slot(int i) const { return i ? offset_in_slot(i - 1) + aligned(bytes[i - 1]) : 0; }
  };

  // Bytes of experts: in the process's memory, pinned there, and on the device when it is fullest.
  struct Room {
    uint64_t ram, pinned, device;
  };

  ExpertStore(std::span<strata_op* const> ops, const Program& program, Room room, const Device& device,
              const strata_host& host);

  std::span<const Layer> layers() const { return layers_; }
  const Layer& layer_of(uint32_t expert) const { return layers_[layer_numbers_[expert]]; }
  uint32_t count() const { return uint32_t(layer_numbers_.size()); }
  uint64_t bytes() const { return bytes_; }
  bool is_pinned() const { return !pins_.empty(); }  // all of them
  bool has_pinned() const { return is_pinned() || cache_.bytes(); }
  uint32_t pinning() const { return pinning_; }  // as in strata_engine_info

  // Takes the first of these into RAM, as many as it holds.
  void preload(std::vector<uint32_t> experts);
  // A step is about to read these. Those that earn a place among the pinned ones get it now.
  void use(std::span<const uint32_t> experts);
  void end_reads() { cache_.end_reads(); }  // by the CPU and by the link
  void set_on_device(uint32_t expert, bool on_device);

  // For the link. A slot is a pinned copy of the three matrices, laid out as on the device, or null.
  Uploader::Source source(uint32_t expert, int matrix) const;
  void keep(uint32_t expert) { cache_.keep(expert); }  // where it is, until end_reads()
  const uint8_t* slot_of(uint32_t expert) const { return cache_.find(expert); }

  // For the CPU, which finds each expert's matrices in the table once it is loaded. That makes a file that
  // cannot be read an error, and not a signal.
  void load(uint32_t expert);
  const void* const* table_of(const Layer& layer) const { return table_.data() + kMatrices * layer.first; }

 private:
  enum State : uint8_t { kAbsent, kPreloaded, kLoaded, kUsedAgain };

  std::vector<FileRange> ranges_to_pin() const;
  void pin(const Device& device, const Room& room);
  bool pin_all(std::span<const FileRange> ranges, const Device& device);
  void fill_slots(std::span<const uint32_t> experts);
  void map(uint32_t expert);
  void unmap(uint32_t expert);
  bool read(uint32_t expert) const;
  void note_loaded(uint32_t expert, State state);

  const Program& program_;
  const strata_host& host_;
  std::vector<Layer> layers_;
  std::vector<uint32_t> layer_numbers_;
  Pins pins_;
  uint32_t pinning_ = STRATA_NOT_PINNED;
  PinnedCache cache_;
  std::vector<const void*> table_;
  uint64_t ram_;  // for those that are mapped
  uint64_t bytes_ = 0, loaded_bytes_ = 0;
  std::vector<State> states_;
  std::vector<uint8_t> listed_;
  std::deque<uint32_t> loaded_;  // oldest first; some have been unloaded since
};

}  // namespace strata
