// A program, and all that may compute its ops.
#pragma once

#include "base/pool.h"
#include "offload/ngram_reader.h"

namespace strata {

// A backend that is offered the ops from `first_op` on, as far as the next accelerator's.
struct Accelerator {
  std::unique_ptr<Device> device;  // null until its library is loaded
  uint32_t first_op;
  uint64_t page_limit, expert_limit;
};

struct Backends {
  // `accelerators` are those of `config`, with the tables among them already taken over.
  Backends(const strata_config& config, std::vector<Accelerator> accelerators);

  // Members are destroyed from the last up, and each uses only those above it.
  const Program program;
  const bool gives_logits;
  Pool pool;
  const strata_host host;
  const std::string cpu_build;
  NgramReader ngrams;
  const Device cpu, ngram_reader;
  const std::vector<Accelerator> accelerators;
};

}  // namespace strata
