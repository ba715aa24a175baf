#include "gpu/expert_inputs.h"
#include "gpu/routing.h"
#include "quant/decode.h"

namespace strata::gpu {
namespace {

constexpr int kKeysAtOnce = 16, kRivalsAtOnce = 8;

struct Choice {
  explicit Choice(View routes) : out(routes) {}
  Choice(const strata_op& op, const float* bias)
      : scores(op.in[0]),
        scale(op.scale),
        out(op.out),
        sigmoids(op.flags & STRATA_SIGMOID),
        bias(bias),
        groups(op.flags & STRATA_IN_GROUPS ? op.heads : 0),
        kept_groups(op.key_heads) {}

  View scores;  // absent if `out` is given
  float scale = 0;
  View out;
  bool sigmoids = false;
  const float* bias = nullptr;
  int groups = 0, kept_groups = 0;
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

// A key is a score as an integer in the same order, and never 0. A candidate has that above its expert's
// complement, so of equal scores the first is ahead.
using Candidate = uint64_t;

STRATA_INLINE uint32_t key_of(float score) {
  const uint32_t bits = bits_as<uint32_t>(score), key = bits ^ (int32_t(bits) >> 31 | 1u << 31);
  return key ? key : 1;
}

STRATA_INLINE float score_of(uint32_t key) { return bits_as<float>(key >> 31 ? key ^ 1u << 31 : ~key); }

// A key that at least `count` lanes reach.
STRATA_INLINE uint32_t reached_by(int count, uint32_t own) {
  int above = 0;
  STRATA_UNROLL for (int lane = 0; lane < 32; ++lane) above += shuffle(own, lane) > own;
  return count > 32 ? 1 : ~warp_largest(above < count ? ~own : 0);
}

STRATA_INLINE float rank_of(const Choice& c, int row, int expert) {
  const float rank = c.sigmoids ? sigmoid(c.scores[row][expert]) : c.scores[row][expert];
  return rank + (c.bias ? c.bias[expert] : 0.0f);
}

// A bit for each group of experts that is out. A lane takes a group, which counts as its two best ranks.
STRATA_INLINE uint32_t beaten_groups(const Choice& c, int row) {
  const int lane = threadIdx.x, size = c.scores.width / c.groups;
  float first = -INFINITY, second = -INFINITY;
  STRATA_UNROLL_BY(8) for (int i = 0; i < size; ++i) {
    const float rank = rank_of(c, row, smaller(lane, c.groups - 1) * size + i);
    second = fmaxf(second, fminf(first, rank));
    first = fmaxf(first, rank);
  }
  const float total = first + second;
  int better = 0;
  for (int group = 0; group < c.groups; ++group) {
    const float other = bits_as<float>(shuffle(bits_as<uint32_t>(total), group));
    better += other > total || (other == total && group < lane);
  }
  return warp_vote(better >= c.kept_groups);
}

// The keys of every 32nd expert from `first` on, and 0 past the last. Each kind of load is made for all at
// once, or each would wait for the one before.
template <bool kGrouped>
STRATA_INLINE void find_keys(const Choice& c, int row, int first, uint32_t beaten,
                             uint32_t (&keys)[kKeysAtOnce]) {
  const int left = c.scores.width - first;
  const float* const scores = c.scores[row] + first;
  float ranks[kKeysAtOnce];
  STRATA_UNROLL for (int n = 0; n < kKeysAtOnce; ++n) ranks[n] = 32 * n < left ? scores[32 * n] : 0.0f;
  if (c.sigmoids) {
    STRATA_UNROLL for (float& rank : ranks) rank = sigmoid(rank);
  }
  if (c.bias) {
    STRATA_UNROLL for (int n = 0; n < kKeysAtOnce; ++n) ranks[n] +=
        32 * n < left ? c.bias[first + 32 * n] : 0.0f;
  }
  STRATA_UNROLL for (int n = 0; n < kKeysAtOnce; ++n) {
    const bool is_out =
        kGrouped && 32 * n < left && (beaten >> (first + 32 * n) / (c.scores.width / c.groups) & 1);
    keys[n] = 32 * n < left ? key_of(is_out ? -INFINITY : ranks[n] + 0.0f) : 0;
  }
}

// A warp picks a row's best experts. Few reach the bar that the lanes' own best ones set, and each of those
// counts the ones that beat it. The step waits for this one warp, so its loops are kept short.
template <bool kGrouped>
STRATA_INLINE void choose(const Choice& c, int row, float* chosen) {
  const int lane = threadIdx.x, used = c.out.width / 2, width = round_up(c.scores.width, kKeysAtOnce * 32);
  uint32_t* keys = reinterpret_cast<uint32_t*>(chosen + 2 * used);
  Candidate* candidates = reinterpret_cast<Candidate*>(keys + width);
  const uint32_t beaten = kGrouped ? beaten_groups(c, row) : 0;
  uint32_t own = 0, found[kKeysAtOnce];
  STRATA_UNROLL_BY(1) for (int first = lane; first < width; first += kKeysAtOnce * 32) {
    find_keys<kGrouped>(c, row, first, beaten, found);
    STRATA_UNROLL for (int n = 0; n < kKeysAtOnce; ++n) {
      keys[first + 32 * n] = found[n];
      if (found[n] > own) own = found[n];
    }
  }
  const uint32_t bar = reached_by(used, own);
  const float top = score_of(warp_largest(own));
  int count = 0;
  STRATA_UNROLL_BY(1) for (int first = lane; first < width; first += kKeysAtOnce * 32) {
    uint32_t reaching = 0;
    STRATA_UNROLL for (int n = 0; n < kKeysAtOnce; ++n) reaching |= (keys[first + 32 * n] >= bar) << n;
    STRATA_UNROLL_BY(1) while (const uint32_t lanes = warp_vote(reaching)) {
      const uint32_t expert = first + 32 * __popc(~reaching & (reaching - 1));
      if (reaching)
        candidates[count + __popc(lanes & ((1u << lane) - 1))] = Candidate(keys[expert]) << 32 | ~expert;
      count += __popc(lanes);
      reaching &= reaching - 1;
    }
  }
  if (lane < kRivalsAtOnce) candidates[count + lane] = 0;
  warp_sync();
  STRATA_UNROLL_BY(1) for (int i = lane; i < count; i += 32) {
    const Candidate candidate = candidates[i];
    int place = 0;
    STRATA_UNROLL_BY(1) for (int j = 0; j < count; j += kRivalsAtOnce) {
      STRATA_UNROLL for (int n = 0; n < kRivalsAtOnce; ++n) place += candidates[j + n] > candidate;
    }
    if (place >= used) continue;
    const uint32_t expert = ~uint32_t(candidate);
    chosen[place] = float(expert);
    chosen[used + place] =
        c.sigmoids ? sigmoid(c.scores[row][expert]) : expf(score_of(candidate >> 32) - top);
  }
  warp_sync();
  float total = 0;
  STRATA_UNROLL_BY(1) for (int i = lane; i < used; i += 32) total += chosen[used + i];
  const float factor = c.scale / (warp_sum(total) + (c.sigmoids ? 1e-20f : 0));
  STRATA_UNROLL_BY(1) for (int i = lane; i < used; i += 32) {
    c.out[row][i] = chosen[i];
    c.out[row][used + i] = chosen[used + i] *= factor;
  }
}

// How many of a step's first misses go over the link.
STRATA_INLINE int linked_among(int misses, float share) {
  return smaller(misses, int(share * float(misses + 1)));
}

// Returns whether the host has to compute any of this row's experts. A row has few misses, so they are dealt
// out over all rows.
STRATA_INLINE bool place(const Placement& p, const Routes& routes, int row, float* chosen, Signals* signals) {
  const float share = row < routes.decode_rows && p.on_host[0] ? *p.link_share : 0;
  const int lane = threadIdx.x, used = routes.used;
  bool posts = false;
  STRATA_UNROLL_BY(1) for (int i = lane; i < round_up(used, 32); i += 32) {
    Route route{{}, kNowhere, 0, false};
    if (i < used && chosen[i] >= 0 && chosen[i] < float(p.experts)) {
      route.expert = int(chosen[i]);
      route.weight = chosen[used + i];
      STRATA_UNROLL for (int m = 0; m < 3; ++m) route.matrices[m] = p.slots[3 * route.expert + m];
      atomicAdd(p.uses + route.expert, 1u);
    }
    const bool missed = route.expert >= 0 && !route.matrices[0];
    const uint32_t all_missed = warp_vote(missed);
    if (all_missed && share > 0) {
      const uint32_t earlier = lane ? 0 : atomicAdd(&signals->misses, uint32_t(__popc(all_missed)));
      const int before = shuffle(earlier, 0) + __popc(all_missed & ((1u << lane) - 1));
      route.linked = missed && linked_among(before + 1, share) > linked_among(before, share);
    }
    if (route.linked) {
      STRATA_UNROLL for (int m = 0; m < 3; ++m) route.matrices[m] =
          p.on_host[m] + route.expert * p.strides[m];
    } else if (missed) {
      route.expert = kOnHost;
    }
    posts |= warp_vote(route.expert == kOnHost) != 0;
    if (i >= used) continue;
    routes.of(row)[i] = route;
    if (route.expert != kOnHost) chosen[i] = route.linked ? -2 : -1;
  }
  if (lane == 0 && routes.count(row) > used) routes.of(row)[used] = p.shared;
  return posts;
}

// Warp (row, 0) takes a row's routes, and those after it quantize its input. Rows without misses leave the
// host's memory alone, unless another row has some.
template <bool kGrouped>
__global__ void route(Choice c, Placement p, Routes routes, Signals* signals, uint32_t* ticket) {
  const int row = blockIdx.x, lane = threadIdx.x, used = c.out.width / 2;
  float* chosen = reinterpret_cast<float*>(shared_memory());
  // A whole step has passed since these were last read, so they have left the cache.
  for (int i = 8 * lane; p.slots && !blockIdx.y && row < routes.decode_rows && i < 3 * p.experts; i += 8 * 32)
    prefetch(p.slots + i);
  await_inputs();
  if (blockIdx.y) {
    const int eighth = (blockIdx.y - 1) * 32 + lane;
    if (row >= routes.decode_rows) return;
    return put_eighth(reinterpret_cast<InputUnit*>(routes.inputs[row]), eighth,
                      units_of(p.input.width) * kUnit / 8,
                      read_eight(p.input[row] + 8 * eighth, p.input.width - 8 * eighth));
  }
  if (c.scores.width) {
    choose<kGrouped>(c, row, chosen);
  } else {
    STRATA_UNROLL_BY(1) for (int i = lane; i < used; i += 32) {
      chosen[i] = c.out[row][i];
      chosen[used + i] = c.out[row][used + i];
    }
  }
  if (!p.slots) return;
  uint32_t posting = place(p, routes, row, chosen, signals) && !signals->halted;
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
  if (gridDim.x > 1) {
    const unsigned long long own = 1 + (uint64_t(posting) << 32),
                             all = atomicAdd(&signals->arrivals, own) + own;
    if (uint32_t(all) < gridDim.x) return;
    signals->arrivals = 0;
    posting = all >> 32;
  }
  volatile uint32_t& misses = signals->misses;
  const int linked = posting ? linked_among(misses, *p.link_share) : 0;
  misses = 0;
  if (!posting) return;
  *p.linked = linked;
  if (gridDim.x > 1) __threadfence_system();  // the other rows' writes come first
  mailbox->posted = ++*ticket;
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

size_t shared_bytes_for(const Choice& c) {
  return (c.out.width + round_up(c.scores.width, kKeysAtOnce * 32)) * sizeof(float) +
         (c.scores.width + kRivalsAtOnce) * sizeof(Candidate);
}

}  // namespace

void launch_route(const Step& step, const strata_op& op, const float* bias) {
  const Choice c(op, bias);
  step.launch(c.groups ? route<true> : route<false>, step.rows, 32, shared_bytes_for(c), c, Placement{},
              Routes{}, nullptr, nullptr);
}

const Company* find_companies(Step& step, const Routes& routes) {
  if (routes.decode_rows < 2) return nullptr;
  const int count = routes.decode_rows * (routes.used + routes.shared);
  Company* companies = step.allocate<Company>(count);
  step.launch(gather_companies, count, 32, 0, routes.decode, count, companies);
  return companies;
}

Routes find_routes(Step& step, const Chooser& chooser, const strata_op& routed, const strata_op* shared) {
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
  step.launch(c.groups ? route<true> : route<false>,
              dim3(step.rows, 1 + quantizes * divide_up(units * kUnit, 8 * 32)), 32, shared_bytes_for(c), c,
              p, routes, step.batch.signals, step.batch.ticket);
  return routes;
}

}  // namespace strata::gpu
