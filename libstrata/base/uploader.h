// Copies weights to a device, in order, a batch at a time.
//
// Pinned memory goes straight over the link. Anything else is first read by all the host's threads into a
// ring of pinned buffers. A driver's own staging of such memory uses one thread, and may block behind a
// running kernel. Reading the file, and not its mapping, also makes a failing disk an error and not a signal.
#pragma once

#include <deque>
#include <vector>

#include "base/device.h"
#include "base/os.h"

namespace strata {

class Uploader {
 public:
  struct Source {
    const uint8_t* data;
    const os::MappedFile* file;  // that maps `data`, or null
    bool pinned;
  };
  using Ticket = uint64_t;  // the bytes that had been added when it was given

  // `total` is about how many bytes there are to copy, so that a small model gets a small ring.
  Uploader(const Device& device, const strata_host& host, uint64_t total);
  ~Uploader() { drop(); }

  // While nothing is under way.
  void use_queue(uint32_t queue) { queue_ = queue; }

  void add(uint8_t* to, Source from, uint64_t bytes);
  Ticket mark();  // ends a batch

  // Starts the next batch, unless there is none or the ring is full. Returns whether it did.
  bool advance();
  bool has_landed(Ticket ticket);
  void wait(Ticket ticket);

  // Forgets what has not started, and waits for the rest. Any failure does this too.
  void drop();
  uint32_t drops() const { return drops_; }  // a ticket from before one is void

  // Without this, it learns the rate from its own waits.
  void fix_rate(double bytes_per_second) {
    rate_ = bytes_per_second;
    rate_is_fixed_ = true;
  }
  double seconds_for(uint64_t bytes) const { return double(bytes) / (rate_ > 0 ? rate_ : kSlowestLink); }

 private:
  static constexpr double kSlowestLink = 1e9;  // bytes a second; assumed until there is a measurement

  struct Piece {
    uint8_t* to;
    Source from;
    uint64_t bytes;
    bool ends_batch = false;
  };
  struct Batch {
    Batch(const Device& device, uint32_t queue, Ticket end) : landing(device, queue), end(end) {}
    Event landing;
    Ticket end;
  };

  std::vector<Piece> take_batch(uint64_t most_bytes);
  void send_through_ring(const std::vector<Piece>& pieces);
  void retire(bool waits);
  auto or_drop(auto work);

  const Device& device_;
  const strata_host host_;
  const uint64_t buffer_bytes_;
  uint32_t queue_ = STRATA_COMPUTE_QUEUE;
  Memory ring_;
  uint32_t next_buffer_ = 0, drops_ = 0;
  std::deque<Piece> waiting_;
  std::deque<Batch> under_way_;
  Ticket added_ = 0, started_ = 0, landed_ = 0;
  double rate_ = 0;
  bool rate_is_fixed_ = false;
};

}  // namespace strata
