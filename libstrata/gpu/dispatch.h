// Where each of a row's experts is, and the exchange with the host for those that are not here. As in
// choice.h, the block's first warp takes the row.
#pragma once

#include "gpu/choice.h"
#include "gpu/product.h"

namespace strata::gpu {

constexpr int kNowhere = -1, kOnHost = -2;  // in Route::expert

// The routes of a step. With a shared expert, decode rows have one more each, and so a list of their own.
struct Routes {
  Route *decode, *prompt;
  int used, decode_rows;
  bool shared;
  Rounded inputs;  // absent, or each decode row's as InputUnits

  STRATA_INLINE int count(int row) const { return used + (shared && row < decode_rows); }
  STRATA_INLINE Route* of(int row) const {
    return (row < decode_rows ? decode : prompt) + size_t(row) * count(row);
  }
};

// Where a routed op's experts are.
struct Placement {
  const uint8_t* const* slots;
  const uint8_t* on_host[3];  // null unless the GPU can read them there
  size_t strides[3];
  const float* link_share;
  uint32_t* uses;
  int experts;
  Route shared;

  uint32_t op;
  strata_mailbox* mailbox;
  volatile uint32_t* linked;
  View input, posted_input, posted_routes;
};

// All that it takes to route a step's rows. Without a routed op there is only the choice.
struct Router {
  Choice choice;
  Placement placement;
  Routes routes;
  Signals* signals;
  uint32_t* ticket;
};

// A whole step has passed since these were last read, so they have left the cache.
STRATA_INLINE void prefetch_slots(const Placement& p) {
  for (int i = 8 * threadIdx.x; i < 3 * p.experts; i += 8 * 32) prefetch(p.slots + i);
}

// How many of a step's first misses go over the link.
STRATA_INLINE int linked_among(int misses, float share) {
  return smaller(misses, int(share * float(misses + 1)));
}

// Of a row's i-th route, for 32 routes together. count_misses(n) adds theirs to the step's, and returns how
// many came before. A row has few, so they are dealt out over all rows.
STRATA_INLINE Route locate(const Router& r, int row, int i, const float* chosen, auto count_misses) {
  const Placement& p = r.placement;
  const float share = row < r.routes.decode_rows && p.on_host[0] ? *p.link_share : 0;
  const int lane = threadIdx.x, used = r.routes.used;
  Route route{{}, kNowhere, 0, false};
  if (i < used && chosen[i] >= 0 && chosen[i] < float(p.experts)) {
    route.expert = int(chosen[i]);
    route.weight = chosen[used + i];
    STRATA_UNROLL for (int m = 0; m < 3; ++m) route.matrices[m] = p.slots[3 * route.expert + m];
  }
  const bool missed = route.expert >= 0 && !route.matrices[0];
  const uint32_t all_missed = warp_vote(missed);
  if (all_missed && share > 0) {
    const int before = count_misses(__popc(all_missed)) + __popc(all_missed & ((1u << lane) - 1));
    route.linked = missed && linked_among(before + 1, share) > linked_among(before, share);
  }
  if (route.linked) {
    STRATA_UNROLL for (int m = 0; m < 3; ++m) route.matrices[m] = p.on_host[m] + route.expert * p.strides[m];
  } else if (missed) {
    route.expert = kOnHost;
  }
  return route;
}

// Writes a row's routes, and counts their uses. Returns whether the host has to compute any.
STRATA_INLINE bool place(const Router& r, int row, float* chosen) {
  const int lane = threadIdx.x, used = r.routes.used;
  auto count_misses = [&](uint32_t more) {
    return shuffle(lane ? 0 : atomicAdd(&r.signals->misses, more), 0);
  };
  bool posts = false;
  STRATA_UNROLL_BY(1) for (int i = lane; i < round_up(used, 32); i += 32) {
    const Route route = locate(r, row, i, chosen, count_misses);
    posts |= warp_vote(route.expert == kOnHost) != 0;
    if (i >= used) continue;
    if (route.expert != kNowhere) atomicAdd(r.placement.uses + int(chosen[i]), 1u);
    r.routes.of(row)[i] = route;
    if (route.expert != kOnHost) chosen[i] = route.linked ? -2 : -1;
  }
  if (lane == 0 && r.routes.count(row) > used) r.routes.of(row)[used] = r.placement.shared;
  return posts;
}

// Places one of `rows` rows, of which the last posts the misses. Rows without any leave the host's memory
// alone, unless another row has some.
STRATA_INLINE void dispatch(const Router& r, int row, unsigned rows, float* chosen) {
  const Placement& p = r.placement;
  const int lane = threadIdx.x, used = r.routes.used;
  Signals* const signals = r.signals;
  uint32_t posting = place(r, row, chosen) && !signals->halted;
  volatile strata_mailbox* const mailbox = p.mailbox;
  if (posting) {
    if (lane == 0) mailbox->op = p.op;
    STRATA_UNROLL_BY(1) for (int i = lane; i < used; i += 32) {
      p.posted_routes[row][i] = chosen[i];
      p.posted_routes[row][used + i] = chosen[used + i];
    }
    STRATA_UNROLL_BY(1) for (int first = lane; first < p.input.width; first += 32 * 32) {
      float values[32];
      STRATA_UNROLL for (int n = 0; n < 32; ++n) values[n] =
          p.input[row][smaller(first + 32 * n, p.input.width - 1)];
      STRATA_UNROLL for (int n = 0; n < 32; ++n) {
        if (first + 32 * n < p.input.width) p.posted_input[row][first + 32 * n] = values[n];
      }
    }
    __threadfence_system();
    warp_sync();  // every lane has written before the first one posts
  }
  if (lane > 0) return;
  if (rows > 1) {
    const unsigned long long own = 1 + (uint64_t(posting) << 32),
                             all = atomicAdd(&signals->arrivals, own) + own;
    if (uint32_t(all) < rows) return;
    signals->arrivals = 0;
    posting = all >> 32;
  }
  volatile uint32_t& misses = signals->misses;
  const int linked = posting ? linked_among(misses, *p.link_share) : 0;
  misses = 0;
  if (!posting) return;
  *p.linked = linked;
  if (rows > 1) __threadfence_system();  // the other rows' writes come first
  mailbox->posted = ++*r.ticket;
}

// A whole block waits for the host's share. Returns false if the step is over instead.
STRATA_INLINE bool await_host(const Batch& batch, volatile strata_mailbox* mailbox) {
  __shared__ bool served;
  if (threadIdx.x == 0) {
    const uint32_t ticket = *batch.ticket;
    volatile uint32_t& halted = batch.signals->halted;
    const uint64_t started = microseconds();
    if (blockIdx.y == 0) mailbox->waiting = ticket;
    for (int turn = 1; !(served = mailbox->served == ticket) && !halted; ++turn) {
      if (turn % 64) continue;
      if (microseconds() - started > mailbox->patience_ms * 1000ull) {
        mailbox->expired = 1;
        halted = 1;
      }
      if (*batch.abort) halted = 1;
      rest();
    }
    __threadfence_system();
  }
  __syncthreads();
  return served;
}

}  // namespace strata::gpu
