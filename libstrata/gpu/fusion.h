// Which neighbouring ops are computed together.
#pragma once

#include <vector>

#include "gpu/step.h"

namespace strata::gpu {

// Cuts `ops` into groups, each of which the `Prepare` of its first op can compute:
//
//   [HYPER_WRITE], NORM, ..., HYPER_MIX       a whole hyper-connection (hyper.cu)
//   HYPER_WRITE, NORM                         one pass over the streams
//   ROTATE, [ROTATE], [ATTEND]                one launch rotates, and stores the keys and values
//   CONVOLVE, GATED_DELTA                     one launch for decode rows
//   [ROUTE], [dense EXPERTS], routed EXPERTS  routing also plans the products, which a shared expert joins
std::vector<std::span<const strata_op>> fuse(std::span<const strata_op> ops, const Gpu& gpu);

// Whether decode rows can take a dense block as one more route of `routed`.
bool is_shared_expert(const strata_op& dense, const strata_op& routed);

}  // namespace strata::gpu
