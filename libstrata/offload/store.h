// One device's routed experts as the host has them: pinned if RAM allows, in their mapped files or else as a
// copy, and otherwise read on demand.
#pragma once

#include <deque>
#include <span>
#include <vector>

#include "base/uploader.h"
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
  };

  // At most `ram` bytes of them are kept in the process's memory. If they fit there but not in `device_room`,
  // they are all pinned, or none.
  ExpertStore(std::span<strata_op* const> ops, const Program& program, uint64_t ram, bool may_pin,
              const Device& device, uint64_t device_room, const strata_host& host);

  std::span<const Layer> layers() const { return layers_; }
  const Layer& layer_of(uint32_t expert) const { return layers_[layer_numbers_[expert]]; }
  uint32_t count() const { return uint32_t(layer_numbers_.size()); }
  uint64_t bytes() const { return bytes_; }
  bool is_pinned() const { return !pins_.empty(); }
  uint32_t pinning() const { return pinning_; }  // as in strata_engine_info

  Uploader::Source source(uint32_t expert, int matrix) const;

  // Maps an expert for the CPU, so that a file that cannot be read is an error and not a signal.
  void load(uint32_t expert);
  void unload(uint32_t expert);
  // Loads the first of these, as many as RAM holds, on all threads.
  void preload(std::vector<uint32_t> experts, const strata_host& host);

 private:
  enum State : uint8_t { kAbsent, kPreloaded, kLoaded, kUsedAgain };

  std::vector<FileRange> ranges_to_pin() const;
  void pin(const Device& device, const strata_host& host);
  bool read(uint32_t expert) const;
  void note_loaded(uint32_t expert, State state);

  const Program& program_;
  std::vector<Layer> layers_;
  std::vector<uint32_t> layer_numbers_;
  Pins pins_;
  uint32_t pinning_ = STRATA_NOT_PINNED;
  const uint64_t ram_;
  uint64_t bytes_ = 0, loaded_bytes_ = 0;
  std::vector<State> states_;
  std::vector<uint8_t> listed_;
  std::deque<uint32_t> loaded_;  // oldest first; some have been unloaded since
};

}  // namespace strata
