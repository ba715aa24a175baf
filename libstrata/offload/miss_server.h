// The CPU's side of a device's mailbox: it computes the experts that the device lacks.
#pragma once

#include <exception>
#include <optional>

#include "base/counters.h"
#include "base/failure.h"
#include "base/stopwatch.h"
#include "offload/link_share.h"
#include "offload/standby.h"
#include "offload/store.h"

namespace strata {

// The device stopped waiting for an answer, so the step's results are void.
struct WaitExpired : Failure {
  WaitExpired()
      : Failure(STRATA_BACKEND_FAILED, "the device gave up waiting for the CPU's share of the experts") {}
};

class MissServer {
 public:
  MissServer(const Device& cpu, const Device& device, ExpertStore& store, uint32_t max_rows,
             Counters& counters);

  // What a mailbox takes of the host's memory, for steps of these ops.
  static uint64_t bytes_for(std::span<const strata_op> ops, uint32_t max_rows);

  strata_mailbox& box() const { return *reinterpret_cast<strata_mailbox*>(memory_.get()); }
  uint32_t& linked() const { return *reinterpret_cast<uint32_t*>(&box() + 1); }  // as in strata_offload

  // Between these, requests are answered even if nobody polls. The device must be idle at close(), which
  // returns why a request went unanswered, if one did.
  void open(const strata_batch& batch, bool expects_misses);
  std::exception_ptr close();

  // Computes the misses that the device has posted, unless another thread is at it. Returns whether it did.
  bool poll();
  // Returns once what has been posted is answered, by whichever thread.
  void serve();

  // Computes what the caller has put in the mailbox, and answers the request that the device has yet to post.
  void serve_ahead(uint32_t layer);

  // What the CPU is expected to take for an expert with this many rows, or 0 before it is known.
  double seconds_for(uint64_t expert_bytes, uint32_t rows) const {
    return seconds_per_work_ * work(expert_bytes, rows);
  }

  // From then on the device gets a share of the misses. The link's rate is in bytes a second.
  void share_with_link(double rate) { link_share_.emplace(rate); }
  float link_share() const { return link_share_ ? link_share_->value() : 0; }

 private:
  // Reading an expert's weights takes about six times as long as using them on one row.
  static double work(uint64_t bytes, uint32_t rows) { return double(bytes) * (0.85 + 0.15 * rows); }

  // The device's share of a request, where the CPU's has ended first.
  struct Reading {
    uint32_t request;
    uint64_t bytes;
    Stopwatch since_posting;
  };

  bool try_serving() noexcept;
  bool answer_if_posted() noexcept;
  bool has_done_its_share(uint32_t request) const;
  void note_times(uint32_t layer, uint32_t request, const Stopwatch& since_posting);
  void answer(uint32_t posted);
  size_t compute(uint32_t layer);

  const Device& cpu_;
  ExpertStore& store_;
  Counters& counters_;
  Memory memory_;
  size_t route_floats_ = 0;
  std::vector<float> routes_;   // a copy, since a device that has stopped waiting may post again at any time
  std::vector<strata_op> ops_;  // bound to that, and to the mailbox
  std::vector<strata_offload> tables_;  // which tell the CPU where their experts are
  std::vector<std::shared_ptr<void>> runs_;

  std::mutex serving_;
  std::optional<strata_batch> batch_;
  std::exception_ptr failure_;
  std::atomic<bool> failed_ = false;
  std::vector<uint32_t> rows_of_, experts_;
  size_t stale_floats_ = 0;  // of the routes, which may hold a request that has been answered
  double seconds_per_work_ = 0;
  std::optional<LinkShare> link_share_;
  std::optional<Reading> reading_;

  Standby standby_{[this] { return try_serving(); }};
};

}  // namespace strata
