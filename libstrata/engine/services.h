// What a backend may ask of the engine in the middle of `launch`: the functions of a strata_batch.
#pragma once

#include "engine/binding.h"
#include "offload/offload.h"

namespace strata {

// `offload` is that of the run's device, or null.
void launch_with_services(const Binding::Run& run, strata_batch batch, const Device& cpu, Offload* offload);

}  // namespace strata
