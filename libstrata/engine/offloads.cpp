#include "engine/offloads.h"

#include "engine/layout.h"
#include "program/ops.h"

namespace strata {
namespace {

constexpr uint64_t kSparePages = 8;  // left free, so that a reply seldom has to evict experts as it grows
constexpr uint64_t kSnapshots = 8;   // of recurrent state, that are expected beside the longest sequence

}  // namespace

Offloads::Offloads(const Backends& backends, Placement& placement, const strata_config& config,
                   uint32_t slice_rows, Counters& counters) {
  std::array<std::vector<strata_op*>, kSides> routed;
  std::array<uint64_t, kSides> bytes{}, counts{};
  for (size_t i = 0; i < placement.ops.size(); ++i) {
    strata_op& op = placement.ops[i];
    const Side side = placement.side_of(i);
    if (side == kHost || !is_routed(op)) continue;
    routed[side].push_back(&op);
    counts[side] += op.weights[0].count;
    expert_count_ += op.weights[0].count;
    for (int m = 0; m < kMatrices; ++m) bytes[side] += op.weights[m].count * matrix_bytes(op.weights[m]);
  }
  if (!expert_count_) return;
  const Layout largest(placement, slice_rows, config.max_outputs, true);
  const bool remembers = config.expert_scores && config.expert_score_count == expert_count_;
  for (Side side = 1; side < kSides; ++side) {
    if (routed[side].empty()) continue;
    const Accelerator& accelerator = backends.accelerators[side - 1];
    const StateLayout& state = placement.layouts[side];
    const double share = double(bytes[side]) / double(bytes[1] + bytes[2]);
    auto own_part = [&](uint64_t limit) { return limit ? uint64_t(double(limit) * share) : UINT64_MAX; };
    const uint64_t longest = state.page * (config.context / STRATA_PAGE_TOKENS);
    Offload::Options options{.program = backends.program,
                             .cpu = backends.cpu,
                             .host = backends.host,
                             .counters = counters,
                             .max_rows = slice_rows,
                             .repeatable = (config.flags & STRATA_REPEATABLE) != 0,
                             .ram = own_part(config.expert_ram),
                             .pinned = own_part(config.expert_pinned),
                             .limit = accelerator.expert_limit ? accelerator.expert_limit : UINT64_MAX,
                             .spare = state.recurrent + kSparePages * (state.page + state.window_page),
                             .wanted = longest + kSnapshots * placement.fixed_bytes(side) +
                                       largest.arena_bytes[side] + placement.passing_bytes(side, slice_rows),
                             .scores = {}};
    if (remembers) options.scores = {config.expert_scores + counts[side - 1], counts[side]};
    by_side_[side] = std::make_unique<Offload>(*accelerator.device, routed[side], options);
    all_.push_back(by_side_[side].get());
  }
}

uint32_t Offloads::pinning() const {
  uint32_t highest = STRATA_NOT_PINNED;
  for (const Offload* offload : all_) highest = std::max(highest, offload->pinning());
  return highest;
}

std::vector<float> Offloads::scores() const {
  std::vector<float> scores;
  for (const Offload* offload : all_) std::ranges::copy(offload->scores(), std::back_inserter(scores));
  return scores;
}

void Offloads::count_late_uses() const {
  for (Offload* offload : all_) offload->count_late_uses();
}

}  // namespace strata
