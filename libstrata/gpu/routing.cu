#include "gpu/expert_inputs.h"
#include "gpu/routing.h"
#include "quant/decode.h"

namespace strata::gpu {
namespace {

// Warp (row, 0) takes a row's routes, and those after it quantize its input.
template <bool kGrouped>
__global__ void route(Router r) {
  const Choice& c = r.choice;
  const int row = blockIdx.x, lane = threadIdx.x, used = c.out.width / 2;
  float* chosen = reinterpret_cast<float*>(shared_memory());
  if (!blockIdx.y && row < r.routes.decode_rows) prefetch_slots(r.placement);
  await_inputs();
  if (blockIdx.y) {
    const View& input = r.placement.input;
    const int eighth = (blockIdx.y - 1) * 32 + lane;
    if (row >= r.routes.decode_rows) return;
    return put_eighth(reinterpret_cast<InputUnit*>(r.routes.inputs[row]), eighth,
                      units_of(input.width) * kUnit / 8,
                      read_eight(input[row] + 8 * eighth, input.width - 8 * eighth));
  }
  if (c.scores.width) {
    choose<kGrouped>(c, row, chosen);
    write_choice(c, row, chosen);
  } else {
    STRATA_UNROLL_BY(1) for (int i = lane; i < used; i += 32) {
      chosen[i] = c.out[row][i];
      chosen[used + i] = c.out[row][used + i];
    }
  }
  if (r.placement.slots) dispatch(r, row, gridDim.x, chosen);
}

// A warp takes a route. It looks for company among the neighbours that share its window.
__global__ void gather_companies(const Route* routes, int count, Company* companies) {
  constexpr int kWindow = 12 * 32;
  const int own = blockIdx.x, lane = threadIdx.x, first = own / kWindow * kWindow;
  await_inputs(true);
  const uint8_t* const expert = routes[own].matrices[0];
  const uint8_t* others[kWindow / 32];
  STRATA_UNROLL for (int n = 0; n < kWindow / 32; ++n) others[n] =
      first + 32 * n + lane < count ? routes[first + 32 * n + lane].matrices[0] : nullptr;
  if (lane < kMostCompany) companies[own].routes[lane] = -1;
  uint32_t matches = 0;  // lane n has a bit for each of the nth 32 routes
  STRATA_UNROLL for (int n = 0; n < kWindow / 32; ++n) {
    const uint32_t same = warp_vote(expert && others[n] == expert);
    if (lane == n) matches = same;
  }
  const int own_word = (own - first) / 32;
  const uint32_t earlier = lane < own_word ? ~0u : lane == own_word ? (1u << own % 32) - 1 : 0;
  if (int(warp_sum(float(__popc(matches & earlier)))) % kMostCompany) return;
  matches &= ~earlier;
  warp_sync();
  STRATA_UNROLL_BY(1) for (int i = 0; i < kMostCompany; ++i) {
    const int route = first + 32 * lane + __popc(~matches & (matches - 1));
    const uint32_t least = ~warp_largest(matches ? ~uint32_t(route) : 0);
    if (least == ~0u) break;
    if (!matches || uint32_t(route) != least) continue;
    companies[own].routes[i] = route;
    matches &= matches - 1;
  }
}

}  // namespace

void find_routes(const Step& step, const Router& router) {
  const int rounders = router.routes.inputs.data ? divide_up(router.placement.input.width, 8 * 32) : 0;
  step.launch(router.choice.groups ? route<true> : route<false>, dim3(step.rows, 1 + rounders), 32,
              shared_bytes_for(router.choice), router);
}

void launch_route(const Step& step, const strata_op& op, const float* bias) {
  find_routes(step, {Choice(op, bias), {}, {}, nullptr, nullptr});
}

const Company* find_companies(Step& step, const Routes& routes) {
  if (routes.decode_rows < 2) return nullptr;
  const int count = routes.decode_rows * (routes.used + routes.shared);
  Company* companies = step.allocate<Company>(count);
  step.launch(gather_companies, count, 32, 0, routes.decode, count, companies);
  return companies;
}

Router router_for(Step& step, const Chooser& chooser, const strata_op& routed, const strata_op* shared) {
  const int used = routed.in[1].width / 2, units = units_of(routed.in[0].width);
  const bool quantizes = step.decode_rows && quant::is_quantized(routed.weights[0].format) &&
                         quant::is_quantized(routed.weights[1].format);
  Routes routes{step.allocate<Route>(step.decode_rows * (used + 1)),
                step.allocate<Route>(size_t(step.rows) * used),
                used,
                step.decode_rows,
                shared != nullptr,
                {}};
  if (quantizes) {
    const int each = used + routes.shared, row_bytes = units * sizeof(InputUnit);
    routes.inputs = {step.allocate<uint8_t>(step.decode_rows * row_bytes), 0, step.decode_rows * each, each,
                     row_bytes};
  }
  const strata_offload& offload = *routed.offload;
  auto dense = [](const strata_view& like, float* data) {
    return strata_view{0, 0, like.width, like.width, data};
  };
  Placement p{reinterpret_cast<const uint8_t* const*>(offload.slots),
              {},
              {},
              offload.link_share,
              offload.uses,
              int(routed.weights[0].count),
              {},
              offload.op,
              offload.mailbox,
              offload.linked,
              routed.in[0],
              dense(routed.in[0], offload.mailbox->input),
              dense(routed.in[1], offload.mailbox->routes)};
  for (int m = 0; m < 3; ++m) {
    p.on_host[m] = static_cast<const uint8_t*>(routed.weights[m].data);
    p.strides[m] = routed.weights[m].stride;
    if (shared) p.shared.matrices[m] = static_cast<const uint8_t*>(shared->weights[m].data);
  }
  const Choice c = chooser.op ? Choice(*chooser.op, chooser.bias) : Choice(routed.in[1]);
  return {c, p, routes, step.batch.signals, step.batch.ticket};
}

}  // namespace strata::gpu
