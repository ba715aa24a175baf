#include "base/uploader.h"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "base/failure.h"
#include "base/pool.h"
#include "base/stopwatch.h"

namespace strata {
namespace {

constexpr uint64_t kLargestBuffer = 16 << 20;  // long enough for the link's full rate, and filled in 1 ms
constexpr uint64_t kSmallestBuffer = 64 << 10;
constexpr uint32_t kBuffers = 4;
constexpr uint64_t kReadBytes = 512 << 10;  // so that a buffer has work for each thread, and a disk a queue

}  // namespace

Uploader::Uploader(const Device& device, const strata_host& host, uint64_t total)
    : device_(device),
      host_(host),
      buffer_bytes_(std::clamp(total / kBuffers / 2, kSmallestBuffer, kLargestBuffer)) {}

auto Uploader::or_drop(auto work) {
  try {
    return work();
  } catch (...) {
    drop();
    throw;
  }
}

void Uploader::add(uint8_t* to, Source from, uint64_t bytes) {
  added_ += bytes;
  or_drop([&] { waiting_.push_back({to, from, bytes}); });
}

Uploader::Ticket Uploader::mark() {
  if (!waiting_.empty()) waiting_.back().ends_batch = true;
  return added_;
}

std::vector<Uploader::Piece> Uploader::take_batch(uint64_t most_bytes) {
  std::vector<Piece> pieces;
  const bool pinned = waiting_.front().from.pinned;
  while (most_bytes && !waiting_.empty() && waiting_.front().from.pinned == pinned) {
    Piece& next = waiting_.front();
    const uint64_t bytes = std::min({next.bytes, most_bytes, pinned ? next.bytes : kReadBytes});
    pieces.push_back({next.to, next.from, bytes});
    most_bytes -= bytes;
    started_ += bytes;
    next.to += bytes;
    next.from.data += bytes;
    next.bytes -= bytes;
    if (next.bytes) continue;
    if (next.ends_batch) most_bytes = 0;
    waiting_.pop_front();
  }
  return pieces;
}

void Uploader::send_through_ring(const std::vector<Piece>& pieces) {
  if (!ring_) ring_ = device_.allocate(kBuffers * buffer_bytes_, STRATA_MAPPED_MEMORY);
  std::vector<uint8_t*> places{ring_.get() + next_buffer_++ % kBuffers * buffer_bytes_};
  for (const Piece& piece : pieces) places.push_back(places.back() + piece.bytes);
  std::atomic<bool> readable = true;
  parallel(host_, uint32_t(pieces.size()), [&](uint32_t i) {
    const auto& [data, file, pinned] = pieces[i].from;
    if (!file) {
      std::memcpy(places[i], data, pieces[i].bytes);
    } else if (file->read(data - file->data.get(), pieces[i].bytes, places[i])) {
      readable = false;
    }
  });
  if (!readable) fail(STRATA_BAD_MODEL, "a weight cannot be read from its file");
  for (size_t begin = 0, end = 1; begin < pieces.size(); begin = end++) {
    // Neighbours on the device go as one copy.
    while (end < pieces.size() && pieces[end].to == pieces[end - 1].to + pieces[end - 1].bytes) ++end;
    device_.copy(STRATA_TO_DEVICE, pieces[begin].to, places[begin], places[end] - places[begin], queue_);
  }
}

bool Uploader::advance() {
  if (waiting_.empty()) return false;
  return or_drop([&] {
    if (waiting_.front().from.pinned) {
      for (const Piece& piece : take_batch(UINT64_MAX))
        device_.copy(STRATA_TO_DEVICE, piece.to, piece.from.data, piece.bytes, queue_);
    } else {
      if (under_way_.size() >= kBuffers) retire(false);
      if (under_way_.size() >= kBuffers) return false;
      send_through_ring(take_batch(buffer_bytes_));
    }
    under_way_.emplace_back(device_, queue_, started_);
    return true;
  });
}

// Forgets the batches that have landed, after waiting for the first if `waits`.
void Uploader::retire(bool waits) {
  if (waits) under_way_.front().landing.wait();
  while (!under_way_.empty() && under_way_.front().landing.reached()) {
    landed_ = under_way_.front().end;
    under_way_.pop_front();
  }
}

bool Uploader::has_landed(Ticket ticket) {
  if (landed_ < ticket) or_drop([&] { retire(false); });
  return landed_ >= ticket;
}

void Uploader::wait(Ticket ticket) {
  const Stopwatch stopwatch;
  const uint64_t unstarted = ticket - std::min(ticket, started_);
  while (landed_ < ticket) {
    if (started_ >= ticket || !advance()) or_drop([&] { retire(true); });
  }
  if (!rate_is_fixed_ && unstarted >= kLargestBuffer) blend(rate_, double(unstarted) / stopwatch.seconds());
}

void Uploader::drop() {
  if (landed_ == added_) return;
  waiting_.clear();
  under_way_.clear();
  device_.drain(queue_);
  started_ = landed_ = added_;
  ++drops_;
}

}  // namespace strata
