// Two ways to let a device read parts of mapped files at the link's full rate.
#pragma once

#include <span>
#include <vector>

#include "base/device.h"
#include "base/os.h"

namespace strata {

struct FileRange {
  const uint8_t *begin, *end;  // whole pages of the mapping
  const os::MappedFile* file;
};

// The device's address for each range, or nothing if any of them could not be had.
using Pins = std::vector<std::shared_ptr<const uint8_t>>;

Pins pin_in_place(std::span<const FileRange> ranges, const Device& device, const strata_host& host);
Pins pin_as_copy(std::span<const FileRange> ranges, const Device& device, const strata_host& host);

}  // namespace strata
