/* A stand-in device that takes every op, computes nothing, and spends 5 ms on a step without the GIL. */
#include <time.h>

#include "strata_backend.h"

static void close_device(void* self) {}

static int32_t supports(void* self, const strata_op* op) { return 1; }

static strata_status prepare(void* self, const strata_op* ops, uint32_t count, void** run,
                             strata_error* error) {
  return STRATA_OK;
}

static strata_status launch(void* self, void* run, const strata_batch* batch, strata_error* error) {
  nanosleep(&(struct timespec){.tv_nsec = 5000000}, NULL);
  return STRATA_OK;
}

static void discard(void* self, void* run) {}

STRATA_API strata_status strata_backend_open(const strata_host* host, strata_backend* table,
                                             strata_error* error) {
  *table = (strata_backend){
      sizeof *table, STRATA_ABI_VERSION, .close = close_device, supports, prepare, launch, discard};
  return STRATA_OK;
}
