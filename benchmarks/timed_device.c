/* A stand-in for an RX 7900 XTX with a link of its own. It computes nothing, and takes the time that a simple
 * model gives each op and copy. LINK is the link's bytes a second, and SLOWDOWN stretches all times. Routing
 * is uniform. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <math.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>

#include "strata_backend.h"

#define VIDEO_BYTES (23ull << 30) /* what the driver leaves of 24 GiB */
#define BANDWIDTH 800e9           /* of the card's 960 GB/s */
#define FLOPS 58e12 /* of its 123, set so that one card reads about the 3,550 tokens/s that owners report */
#define LAUNCH_SECONDS 8e-6
#define TILE_ROWS 64       /* an expert's rows fill whole tiles, so half of one is wasted on average */
#define NGRAM_SECONDS 6e-6 /* a row, for which a real card would wait while the host reads an SSD */
#define SELECTED_KEYS 2048
#define HEADER 4096 /* before each allocation, for its size */

typedef struct Card {
  double done_at[2]; /* of each queue */
  uint64_t used;
  strata_view routes; /* the last that were computed */
  uint32_t experts, seed;
} Card;

typedef struct Run {
  const strata_op* ops;
  uint32_t count;
} Run;

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

static void occupy(Card* card, uint32_t queue, double seconds) {
  card->done_at[queue] = fmax(card->done_at[queue], now()) + SLOWDOWN * seconds;
}

static int is_routed(const strata_op* op) { return op->kind == STRATA_OP_EXPERTS && op->in[1].width; }

static double seconds_for(const strata_op* op, double rows, double position) {
  if (op->kind == STRATA_OP_NGRAM_EMBED) return rows * NGRAM_SECONDS;
  double floats = op->out.width, weights = 0, weight_bytes = 0, flops = 0;
  for (int i = 0; i < 5; ++i) floats += op->in[i].width;
  for (int i = 0; i < 4; ++i) {
    weights += (double)op->weights[i].rows * op->weights[i].columns;
    weight_bytes += (double)op->weights[i].rows * op->weights[i].row_bytes;
  }
  if (is_routed(op)) {
    const double routes = rows * op->in[1].width / 2, touched = fmin(op->weights[0].count, routes);
    flops = 2 * weights * (routes + touched * TILE_ROWS / 2);
    weight_bytes *= touched;
  } else if (op->kind == STRATA_OP_PROJECT || op->kind == STRATA_OP_EXPERTS) {
    flops = 2 * weights * rows;
  } else {
    weight_bytes = 0;
    if (op->kind == STRATA_OP_ATTEND) flops = 4 * rows * op->in[0].width * fmin(position, SELECTED_KEYS);
    if (op->kind == STRATA_OP_SELECT) flops = 2 * rows * op->in[0].width * position / op->step;
    if (op->kind == STRATA_OP_GATED_DELTA) flops = 8 * rows * op->out.width * op->out.width / op->heads;
  }
  return LAUNCH_SECONDS + fmax(flops / FLOPS, (weight_bytes + rows * floats * sizeof(float)) / BANDWIDTH);
}

static strata_status launch(void* self, void* handle, const strata_batch* batch, strata_error* error) {
  Card* card = self;
  const Run* run = handle;
  const double position = batch->spans[0].position + batch->rows / 2.0;
  for (const strata_op* op = run->ops; op < run->ops + run->count; ++op) {
    const uint32_t rows = op->flags & STRATA_ON_OUTPUTS ? batch->outputs : batch->rows;
    if (rows) occupy(card, STRATA_COMPUTE_QUEUE, seconds_for(op, rows, position));
    if (op->kind != STRATA_OP_ROUTE) continue;
    card->routes = op->out;
    card->experts = op->in[0].width;
  }
  return STRATA_OK;
}

/* Only routes really cross, since the engine decides by them which experts to send. */
static strata_status copy(void* self, uint32_t queue, uint32_t direction, void* to, const void* from,
                          uint64_t bytes, strata_error* error) {
  Card* card = self;
  occupy(card, queue, bytes / (direction == STRATA_WITHIN_DEVICE ? BANDWIDTH / 2 : LINK));
  if (direction != STRATA_TO_HOST || from != card->routes.data) return STRATA_OK;
  for (float* id = to; id < (float*)to + bytes / sizeof(float); ++id) {
    card->seed = card->seed * 1664525 + 1013904223;
    *id = (uint64_t)card->seed * card->experts >> 32;
  }
  card->routes.data = NULL;
  return STRATA_OK;
}

static strata_status record(void* self, uint32_t queue, uint64_t* event, strata_error* error) {
  *event = 1e9 * ((Card*)self)->done_at[queue];
  return STRATA_OK;
}

/* It naps even when asked only to look, so that the simulation needs no core for each card. */
static strata_status wait_for(void* self, uint64_t event, uint32_t timeout_us, int32_t* reached,
                              strata_error* error) {
  const double nap = fmin(1e-9 * event - now(), fmax(1e-6 * timeout_us, 200e-6));
  if (nap > 0) nanosleep(&(struct timespec){.tv_nsec = 1e9 * nap}, NULL);
  *reached = now() >= 1e-9 * event;
  return STRATA_OK;
}

static uint64_t available(void* self) { return VIDEO_BYTES - ((Card*)self)->used; }

static void* allocate(void* self, uint32_t kind, uint64_t bytes) {
  if (kind == STRATA_DEVICE_MEMORY && bytes > available(self)) return NULL;
  char* memory =
      mmap(NULL, HEADER + bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  *(uint64_t*)memory = bytes;
  if (kind == STRATA_DEVICE_MEMORY) __atomic_add_fetch(&((Card*)self)->used, bytes, __ATOMIC_RELAXED);
  return memory + HEADER;
}

static void release(void* self, uint32_t kind, void* memory) {
  uint64_t* header = (uint64_t*)((char*)memory - HEADER);
  if (kind == STRATA_DEVICE_MEMORY) __atomic_sub_fetch(&((Card*)self)->used, *header, __ATOMIC_RELAXED);
  munmap(header, HEADER + *header);
}

/* As the GPU backend does, routed experts keep two results for each route. */
static strata_status measure(void* self, const strata_op* ops, uint32_t count, uint32_t rows,
                             uint32_t outputs, strata_op_needs* needs, strata_error* error) {
  for (uint32_t i = 0; i < count; ++i) {
    const uint64_t routes =
        (uint64_t)(ops[i].flags & STRATA_ON_OUTPUTS ? outputs : rows) * ops[i].in[1].width / 2;
    if (is_routed(ops + i))
      needs[i].scratch_bytes = routes * (2 * ops[i].weights[0].rows + ops[i].out.width) * sizeof(float);
  }
  return STRATA_OK;
}

static int32_t supports(void* self, const strata_op* op) { return op->kind != STRATA_OP_SHORTLIST; }

static strata_status prepare(void* self, const strata_op* ops, uint32_t count, void** run,
                             strata_error* error) {
  *run = malloc(sizeof(Run));
  *(Run*)*run = (Run){ops, count};
  return STRATA_OK;
}

static void discard(void* self, void* run) { free(run); }
static const void* pin(void* self, const void* memory, uint64_t bytes) { return memory; }
static void unpin(void* self, const void* memory) {}

/* With this library preloaded, pinning reads nothing, so the simulation needs no RAM for the experts. */
STRATA_API int madvise(void* begin, size_t bytes, int advice) {
  int (*next)(void*, size_t, int);
  *(void**)&next = dlsym(RTLD_NEXT, "madvise");
  return advice == 22 /* MADV_POPULATE_READ */ ? 0 : next(begin, bytes, advice);
}

STRATA_API strata_status strata_backend_open(const strata_host* host, strata_backend* table,
                                             strata_error* error) {
  *table = (strata_backend){.size = sizeof *table,
                            .abi_version = STRATA_ABI_VERSION,
                            .self = calloc(1, sizeof(Card)),
                            .name = "a timed stand-in",
                            .close = free,
                            .supports = supports,
                            .prepare = prepare,
                            .launch = launch,
                            .discard = discard,
                            .available = available,
                            .allocate = allocate,
                            .release = release,
                            .copy = copy,
                            .record = record,
                            .wait = wait_for,
                            .pin = pin,
                            .unpin = unpin,
                            .measure = measure};
  return STRATA_OK;
}
