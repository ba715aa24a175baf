// Routed experts beside a device with its own memory: it holds those that fit, and the CPU serves the rest.
#pragma once

#include <deque>

#include "engine/device.h"

namespace strata {

class Offload {
 public:
  // `ops` run on `device`, and have host addresses for their weights. Each is given its `offload`.
  Offload(const Device& cpu, const Device& device, const std::vector<strata_op*>& ops, uint32_t max_rows);

  // Copies experts to the device, evenly over the layers, until `budget` bytes are used.
  void fill(uint64_t budget);

  // Computes the misses that the device has posted, if there are any.
  void serve(const strata_batch& batch);

  // Drops a request that the device, now idle, gave up on.
  void forget() { mailbox().served = mailbox().posted; }

 private:
  struct Layer {
    strata_op on_cpu;  // the op, bound to the mailbox
    std::shared_ptr<void> run;
    std::vector<const void*> slots;
    Memory device_slots;
    strata_offload shared;
  };

  strata_mailbox& mailbox() const { return *reinterpret_cast<strata_mailbox*>(mailbox_.get()); }

  const Device &cpu_, &device_;
  Memory mailbox_, pool_;
  std::deque<Layer> layers_;
};

}  // namespace strata
