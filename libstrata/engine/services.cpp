#include "engine/services.h"

#include "base/failure.h"

namespace strata {
namespace {

struct Launch {
  const Binding::Run& run;
  const Device& cpu;
  Offload* offload;
};

strata_status run_on_cpu(const strata_batch* batch, uint32_t index, strata_error* error) {
  return guard(error, [&] {
    const auto& [run, cpu, offload] = *static_cast<const Launch*>(batch->engine);
    require(run.side == kHost && run.device != &cpu, "run_on_cpu is for a backend on the host's memory");
    require(index < run.ops.size(), "the run has no op ", index);
    run.on_cpu.resize(run.ops.size());
    if (!run.on_cpu[index]) run.on_cpu[index] = cpu.prepare(&run.ops[index], 1);
    cpu.launch(run.on_cpu[index].get(), *batch);
  });
}

strata_status serve_mailbox(const strata_batch* batch, strata_error* error) {
  return guard(error, [&] {
    Offload* offload = static_cast<const Launch*>(batch->engine)->offload;
    require(offload, "serve_mailbox is for a backend that has been given a mailbox");
    offload->serve();
  });
}

}  // namespace

void launch_with_services(const Binding::Run& run, strata_batch batch, const Device& cpu, Offload* offload) {
  Launch launch{run, cpu, offload};
  batch.engine = &launch;
  batch.run_on_cpu = run_on_cpu;
  batch.serve_mailbox = serve_mailbox;
  run.device->launch(run.handle.get(), batch);
}

}  // namespace strata
