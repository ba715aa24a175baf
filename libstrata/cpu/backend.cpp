// The CPU backend's table. Each instruction set is a build of this library, and the engine loads one.
#include <cstdio>

#include "cpu/op.h"

namespace strata::cpu {
namespace {

struct Backend {
  const strata_host& host;
  Arena arena;
};

struct Prepared {
  Runner run;
  bool on_outputs;
};
using Run = std::vector<Prepared>;

using Prepare = Runner(const strata_op&);

Prepare* preparer(uint32_t kind) {
  switch (kind) {
    case STRATA_OP_EMBED:
      return prepare_embed;
    case STRATA_OP_NGRAM_EMBED:
      return prepare_ngram_embed;
    case STRATA_OP_ANGLES:
      return prepare_angles;
    case STRATA_OP_NORM:
      return prepare_norm;
    case STRATA_OP_PROJECT:
      return prepare_project;
    case STRATA_OP_ADD:
      return prepare_add;
    case STRATA_OP_SILU:
      return prepare_silu;
    case STRATA_OP_MULTIPLY:
      return prepare_multiply;
    case STRATA_OP_SOFTCAP:
      return prepare_softcap;
    case STRATA_OP_ROTATE:
      return prepare_rotate;
    case STRATA_OP_CONVOLVE:
      return prepare_convolve;
    case STRATA_OP_SELECT:
      return prepare_select;
    case STRATA_OP_ATTEND:
      return prepare_attend;
    case STRATA_OP_GATED_DELTA:
      return prepare_gated_delta;
    case STRATA_OP_ROUTE:
      return prepare_route;
    case STRATA_OP_EXPERTS:
      return prepare_experts;
    case STRATA_OP_HYPER_MIX:
      return prepare_hyper_mix;
    case STRATA_OP_HYPER_WRITE:
      return prepare_hyper_write;
    case STRATA_OP_MATCH_GATE:
      return prepare_match_gate;
    case STRATA_OP_GATHER:
      return prepare_gather;
    case STRATA_OP_JOIN:
      return prepare_join;
    case STRATA_OP_INPUT:
    case STRATA_OP_REPLACE:
      return prepare_values;
    case STRATA_OP_LAYER_NORM:
      return prepare_layer_norm;
    case STRATA_OP_GELU:
      return prepare_gelu;
    case STRATA_OP_ATTEND_ALL:
      return prepare_attend_all;
    default:
      return nullptr;
  }
}

// Allocation is all that can fail here.
strata_status guard(strata_error* error, auto body) {
  try {
    body();
    return STRATA_OK;
  } catch (const std::exception&) {
    if (error) std::snprintf(error->message, sizeof error->message, "the CPU backend ran out of memory");
    return STRATA_OUT_OF_MEMORY;
  }
}

strata_status prepare(void*, const strata_op* ops, uint32_t count, void** out, strata_error* error) {
  return guard(error, [&] {
    auto run = std::make_unique<Run>();
    for (const strata_op* op = ops; op < ops + count; ++op) {
      run->push_back({preparer(op->kind)(*op), (op->flags & STRATA_ON_OUTPUTS) != 0});
    }
    *out = run.release();
  });
}

strata_status launch(void* self, void* run, const strata_batch* batch, strata_error* error) {
  auto& [host, arena] = *static_cast<Backend*>(self);
  return guard(error, [&] {
    for (const Prepared& op : *static_cast<Run*>(run)) {
      const int rows = int(op.on_outputs ? batch->outputs : batch->rows);
      if (rows == 0 || __atomic_load_n(batch->abort, __ATOMIC_RELAXED)) break;
      arena.reset();
      op.run({host, *batch, arena, rows, int(op.on_outputs ? batch->decode_outputs : batch->decode_rows)});
    }
  });
}

}  // namespace
}  // namespace strata::cpu

extern "C" STRATA_API strata_status strata_backend_open(const strata_host* host, strata_backend* table,
                                                        strata_error* error) {
  using namespace strata::cpu;
  return guard(error, [&] {
    *table = {};
    table->size = sizeof *table;
    table->abi_version = STRATA_ABI_VERSION;
    table->self = new Backend{*host, {}};
    table->close = [](void* self) { delete static_cast<Backend*>(self); };
    table->supports = [](void*, const strata_op* op) { return int32_t(preparer(op->kind) != nullptr); };
    table->prepare = prepare;
    table->launch = launch;
    table->discard = [](void*, void* run) { delete static_cast<Run*>(run); };
  });
}
