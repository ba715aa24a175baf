// Times the link between the host and a device.
#pragma once

#include "base/device.h"

namespace strata {

strata_link measure_link(const Device& device);

}  // namespace strata
