// Which neighbouring ops are computed together.
#pragma once

#include <vector>

#include "gpu/step.h"

namespace strata::gpu {

// Cuts `ops` into groups, each of which the `Prepare` of its first op can compute:
//
//   PROJECT, HYPER_MIX                       the product mixes the streams as its sums come out
//   PROJECT, SILU                            the product writes both results
//   HYPER_WRITE, NORM                        one pass over the streams
//   [ROUTE], [dense EXPERTS], routed EXPERTS  routing also plans the products, which a shared expert joins
std::vector<std::span<const strata_op>> fuse(std::span<const strata_op> ops, const Gpu& gpu);

// Whether decode rows can take a dense block as one more route of `routed`.
bool is_shared_expert(const strata_op& dense, const strata_op& routed);

}  // namespace strata::gpu
