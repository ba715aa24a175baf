// Plays layers of misses through LinkShare. In: for each, the misses, and what one takes on the CPU and on
// the link, in times a plain copy. Out: how long each layer took.
#include "offload/link_share.h"

#include <iostream>

int main() {
  strata::LinkShare share(1);
  uint64_t misses;
  for (double cpu, link; std::cin >> misses >> cpu >> link;) {
    const uint64_t linked = std::min<uint64_t>(misses, share.value() * (misses + 1));
    cpu *= misses - linked;
    link *= linked;
    if (linked < misses) {  // else nothing is posted to the host
      share.note_cpu(misses - linked, cpu);
      if (linked) link < cpu ? share.note_link_within(linked, cpu) : share.note_link(linked, link);
    }
    std::cout << std::max(cpu, link) << '\n';
  }
}
