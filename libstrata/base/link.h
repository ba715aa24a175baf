// Times the link between the host and a device.
#pragma once

#include "base/device.h"

namespace strata {

strata_link measure_link(const Device& device, uint64_t most_bytes = UINT64_MAX);

}  // namespace strata
