/* A make-believe accelerator with memory of its own. It computes matrix products and routed experts. The
 * engine fills its memory with the experts that fit, and the CPU computes the others and all other ops. */
#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "strata_backend.h"

enum { WIDEST = 16384, ALIGNMENT = 64 };

typedef struct {
  const strata_host* host;
  _Atomic uint64_t free_bytes; /* `release` may come from another thread */
  float widened[WIDEST], hidden[WIDEST];
} Toy;

typedef struct {
  const strata_op* ops;
  uint32_t count;
} Run;

static float* row_of(strata_view view, uint32_t row) { return view.data + (size_t)row * view.stride; }

/* One row of a matrix in any format, times x. */
static float dot(Toy* toy, const strata_weight* shape, const void* matrix, uint32_t row, const float* x) {
  const char* blocks = (const char*)matrix + (size_t)row * shape->row_bytes;
  toy->host->dequantize(shape->format, blocks, shape->columns, toy->widened, NULL);
  float sum = 0;
  for (uint32_t i = 0; i < shape->columns; ++i) sum += toy->widened[i] * x[i];
  return sum;
}

static void project(Toy* toy, const strata_op* op, uint32_t row) {
  float* out = row_of(op->out, row);
  for (const strata_weight* w = op->weights; w < op->weights + 4; ++w) {
    for (uint32_t i = 0; i < w->rows; ++i)
      *out++ += op->scale * dot(toy, w, w->data, i, row_of(op->in[0], row));
  }
}

/* Whether the row is routed to an expert that is not on the device. */
static int misses(const strata_op* op, uint32_t row) {
  const float* ids = row_of(op->in[1], row);
  for (uint32_t k = 0; k < op->in[1].width / 2; ++k) {
    if (ids[k] >= 0 && !op->offload->slots[3 * (int)ids[k]]) return 1;
  }
  return 0;
}

/* Computes the row's experts that are here, and writes the others in the mailbox. */
static void experts(Toy* toy, const strata_op* op, uint32_t row) {
  const uint32_t width = op->in[0].width, used = op->in[1].width / 2, mails = misses(op, row);
  const float *x = row_of(op->in[0], row), *routes = row_of(op->in[1], row);
  float *out = row_of(op->out, row), *mailed = op->offload->mailbox->routes + (size_t)row * 2 * used;
  if (mails) memcpy(op->offload->mailbox->input + (size_t)row * width, x, width * sizeof *x);
  if (mails) memcpy(mailed, routes, 2 * used * sizeof *routes);
  for (uint32_t k = 0; k < used; ++k) {
    if (routes[k] < 0) continue;
    ++op->offload->uses[(int)routes[k]];
    const void* const* matrices = op->offload->slots + 3 * (int)routes[k];
    if (!matrices[0]) continue;
    if (mails) mailed[k] = -1;
    for (uint32_t i = 0; i < op->weights[0].rows; ++i) {
      const float gate = dot(toy, &op->weights[0], matrices[0], i, x);
      toy->hidden[i] = gate / (1 + expf(-gate)) * dot(toy, &op->weights[1], matrices[1], i, x);
    }
    for (uint32_t i = 0; i < op->out.width; ++i)
      out[i] += op->scale * routes[used + k] * dot(toy, &op->weights[2], matrices[2], i, toy->hidden);
  }
}

static strata_status launch(void* self, void* handle, const strata_batch* batch, strata_error* error) {
  const Run* run = handle;
  for (const strata_op* op = run->ops; op < run->ops + run->count; ++op) {
    if (__atomic_load_n(batch->abort, __ATOMIC_RELAXED)) break;
    const uint32_t rows = op->flags & STRATA_ON_OUTPUTS ? batch->outputs : batch->rows, width = op->out.width;
    int missed = 0;
    for (uint32_t row = 0; row < rows; ++row) {
      if (!(op->flags & STRATA_ACCUMULATE)) memset(row_of(op->out, row), 0, width * sizeof(float));
      (op->offload ? experts : project)(self, op, row);
      missed |= op->offload && misses(op, row);
    }
    if (!missed) continue;
    strata_mailbox* mailbox = op->offload->mailbox;
    mailbox->op = op->offload->op;
    __atomic_add_fetch(&mailbox->posted, 1, __ATOMIC_RELEASE); /* another thread may be watching */
    const strata_status status = batch->serve_mailbox(batch, error);
    if (status != STRATA_OK) return status;
    for (uint32_t row = 0; row < rows; ++row) {
      for (uint32_t i = 0, n = misses(op, row) ? width : 0; i < n; ++i)
        row_of(op->out, row)[i] += mailbox->output[(size_t)row * width + i];
    }
  }
  return STRATA_OK;
}

static int32_t supports(void* self, const strata_op* op) {
  if (op->in[0].width > WIDEST) return 0;
  if (op->kind == STRATA_OP_PROJECT) return op->heads == 1;
  return op->kind == STRATA_OP_EXPERTS && op->in[1].width && op->weights[0].rows <= WIDEST;
}

static strata_status prepare(void* self, const strata_op* ops, uint32_t count, void** run, strata_error* e) {
  if (!(*run = malloc(sizeof(Run)))) {
    strcpy(e->message, "no room for a run");
    return STRATA_OUT_OF_MEMORY;
  }
  *(Run*)*run = (Run){ops, count};
  return STRATA_OK;
}

static void discard(void* self, void* run) { free(run); }

/* Memory. It is aligned by hand, since Windows has no aligned_alloc. */

typedef struct {
  void* block;
  uint64_t taken; /* of the device's memory */
} Header;

static uint64_t available(void* self) { return ((Toy*)self)->free_bytes; }

static void* allocate(void* self, uint32_t kind, uint64_t bytes) {
  const uint64_t taken = kind == STRATA_DEVICE_MEMORY ? bytes : 0;
  char* block = taken <= available(self) ? malloc(bytes + 2 * ALIGNMENT) : NULL;
  if (!block) return NULL;
  char* memory = block + 2 * ALIGNMENT - (uintptr_t)block % ALIGNMENT;
  ((Header*)memory)[-1] = (Header){block, taken};
  ((Toy*)self)->free_bytes -= taken;
  return memory;
}

static void release(void* self, uint32_t kind, void* memory) {
  const Header header = ((Header*)memory)[-1];
  ((Toy*)self)->free_bytes += header.taken;
  free(header.block);
}

/* Queues. This device does everything at once, so every event has been reached. */

static strata_status copy(void* self, uint32_t queue, uint32_t direction, void* to, const void* from,
                          uint64_t bytes, strata_error* error) {
  memcpy(to, from, bytes);
  return STRATA_OK;
}

static strata_status record(void* self, uint32_t queue, uint64_t* event, strata_error* e) {
  return STRATA_OK;
}

static strata_status await(void* self, uint64_t event, uint32_t timeout_us, int32_t* reached,
                           strata_error* e) {
  *reached = 1;
  return STRATA_OK;
}

strata_status strata_backend_open(const strata_host* host, strata_backend* table, strata_error* error) {
  Toy* toy = calloc(1, sizeof *toy);
  if (!toy) {
    strcpy(error->message, "no room for the toy");
    return STRATA_OUT_OF_MEMORY;
  }
  toy->host = host;
  toy->free_bytes = host->memory_limit ? host->memory_limit : 1 << 30;
  table->size = sizeof *table;
  table->abi_version = 1 << 16 | 0; /* so it is offered nothing that later versions added to the ops */
  table->self = toy;
  table->name = "a toy";
  table->close = free;
  table->supports = supports;
  table->prepare = prepare;
  table->launch = launch;
  table->discard = discard;
  table->available = available;
  table->allocate = allocate;
  table->release = release;
  table->copy = copy;
  table->record = record;
  table->wait = await;
  return STRATA_OK;
}
