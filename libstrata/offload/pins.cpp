#include "offload/pins.h"

#include <algorithm>
#include <atomic>

#include "base/failure.h"
#include "base/machine.h"
#include "base/pool.h"

namespace strata {
namespace {

constexpr uint64_t kPieceBytes = 64 << 20;  // that one thread reads at a time

// Calls read(range's index, offset in it, bytes) on the host's threads. It returns whether it could.
void read_pieces(std::span<const FileRange> ranges, const strata_host& host, auto read) {
  std::vector<std::pair<size_t, uint64_t>> pieces;
  for (size_t i = 0; i < ranges.size(); ++i) {
    for (uint64_t at = 0; ranges[i].begin + at < ranges[i].end; at += kPieceBytes) pieces.emplace_back(i, at);
  }
  std::atomic<bool> readable = true;
  parallel(host, uint32_t(pieces.size()), [&](uint32_t piece) {
    const auto [i, at] = pieces[piece];
    const os::MappedFile& file = *ranges[i].file;
    const uint8_t* const end = std::min(ranges[i].end, file.data.get() + file.size);
    if (!read(i, at, std::min<uint64_t>(kPieceBytes, end - ranges[i].begin - at))) readable = false;
  });
  if (!readable) fail(STRATA_BAD_MODEL, "an expert cannot be read from its file");
}

}  // namespace

Pins pin_in_place(std::span<const FileRange> ranges, const Device& device, const strata_host& host) {
  // One page shows whether the device takes files at all, before the whole of them is read for nothing.
  const auto [page, page_end] = os::whole_pages(ranges[0].begin, ranges[0].begin + 1);
  if (!os::load_pages(page, 1) || !device.pin(page, page_end - page)) return {};
  read_pieces(ranges, host, [&](size_t i, uint64_t at, uint64_t bytes) {
    return os::load_pages(ranges[i].begin + at, bytes);
  });
  Pins pins;
  for (const FileRange& range : ranges) {
    if (!pins.emplace_back(device.pin(range.begin, range.end - range.begin))) return {};
  }
  return pins;
}

Pins pin_as_copy(std::span<const FileRange> ranges, const Device& device, const strata_host& host) {
  uint64_t total = 0;
  for (const FileRange& range : ranges) total += range.end - range.begin;
  if (total > os::free_memory()) return {};  // unlike a file's pages, a copy cannot be given back
  std::vector<Memory> copies;
  for (const FileRange& range : ranges) {
    if (!copies.emplace_back(device.try_allocate(range.end - range.begin, STRATA_MAPPED_MEMORY))) return {};
  }
  read_pieces(ranges, host, [&](size_t i, uint64_t at, uint64_t bytes) {
    const os::MappedFile& file = *ranges[i].file;
    return file.read(ranges[i].begin + at - file.data.get(), bytes, copies[i].get() + at) == 0;
  });
  return {copies.begin(), copies.end()};
}

}  // namespace strata
