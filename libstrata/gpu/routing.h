// Which experts a row goes to, where each of them is, and the exchange with the host for those that are not
// here.
#pragma once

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

// A ROUTE op, or none.
struct Chooser {
  const strata_op* op = nullptr;
  const float* bias = nullptr;
};

// Does the ROUTE op if there is one, and posts the misses of `routed`.
Routes find_routes(Step& step, const Chooser& route, const strata_op& routed, const strata_op* shared);

// Null for a single decode row.
const Company* find_companies(Step& step, const Routes& routes);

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
