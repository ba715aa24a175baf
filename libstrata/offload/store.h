// One device's routed experts as the host has them: pinned if RAM allows, in their mapped files or else as a
// copy, and otherwise read on demand.
#pragma once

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
  ExpertStore(std::span<strata_op* const> ops, const Program& program, uint64_t ram, const Device& device,
              uint64_t device_room, const strata_host& host);

  std::span<const Layer> layers() const { return layers_; }
  const Layer& layer_of(uint32_t expert) const { return layers_[layer_numbers_[expert]]; }
  uint32_t count() const { return uint32_t(layer_numbers_.size()); }
  uint64_t bytes() const { return bytes_; }
  uint64_t ram() const { return ram_; }
  bool is_pinned() const { return !pins_.empty(); }
  uint32_t pinning() const { return pinning_; }  // as in strata_engine_info

  Uploader::Source source(uint32_t expert, int matrix) const;

  // On an expert's pages, from any thread. Both `read` and `map` bring them into RAM, or return false. `read`
  // is quicker if they are on the disk, and `map` if they are in RAM already.
  bool read(uint32_t expert) const;
  bool map(uint32_t expert) const;
  void drop(uint32_t expert) const;

 private:
  std::vector<FileRange> ranges_to_pin() const;
  void pin(const Device& device, const strata_host& host);

  const Program& program_;
  std::vector<Layer> layers_;
  std::vector<uint32_t> layer_numbers_;
  Pins pins_;
  uint32_t pinning_ = STRATA_NOT_PINNED;
  const uint64_t ram_;
  uint64_t bytes_ = 0;
};

}  // namespace strata
