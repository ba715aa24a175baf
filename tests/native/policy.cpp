// Plays a trace through the expert cache's policy. In: the numbers of experts, of slots and of routes in a
// step, then each step's experts. Out: each step's hits, and the copies that it starts.
#include "offload/policy.h"

#include <iostream>

int main() {
  uint32_t experts, slots, routes;
  std::cin >> experts >> slots >> routes;
  strata::Policy policy(std::vector<uint32_t>(experts, 0), std::vector<float>(experts, 0));
  policy.resize(0, slots);
  std::vector<bool> held(experts);
  std::vector<strata::Policy::Use> uses(routes, {0, 1});
  for (auto moves = policy.plan(slots);;) {
    for (const auto& move : moves) {
      if (move.evicted != strata::Policy::kNone) held[move.evicted] = false;
      held[move.expert] = true;
    }
    int hits = 0;
    for (auto& use : uses) {
      if (!(std::cin >> use.expert)) return 0;
      hits += held[use.expert];
    }
    policy.observe(uses, 1);
    moves = policy.plan(slots);
    std::cout << hits << ' ' << moves.size() << '\n';
  }
}
