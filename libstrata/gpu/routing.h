// Which experts a step's rows go to, and the launches that find them.
#pragma once

#include "gpu/dispatch.h"

namespace strata::gpu {

// A ROUTE op, or none.
struct Chooser {
  const strata_op* op = nullptr;
  const float* bias = nullptr;
};

// With scratch for the routes.
Router router_for(Step& step, const Chooser& route, const strata_op& routed, const strata_op* shared);

// Does the ROUTE op if there is one, and posts the misses.
void find_routes(const Step& step, const Router& router);

// For a step of one decode row: find_routes() and multiply_decode() in one launch. Returns false if they are
// not for it.
bool route_and_multiply(Step& step, const Router& router, Product product);

// Null for a single decode row.
const Company* find_companies(Step& step, const Routes& routes);

}  // namespace strata::gpu
