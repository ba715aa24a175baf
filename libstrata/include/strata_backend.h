/* What the engine asks of a backend: a table of functions that grows only at its end.
 *
 * The engine decides where ops, weights and state live, and moves data between backends. A backend provides
 * memory and runs ops. The conventions of strata.h hold here too, and a backend need not link to the engine.
 *
 * - A table may be shorter than the engine's, or longer. What it lacks counts as NULL.
 * - The engine offers a backend only ops, flags and parameters that the table's `abi_version` knows, so give
 *   the version that `supports` was written for, which need not be this header's. New
 *   formats of weights may come at any time, so a backend that decodes them itself takes those that it knows.
 * - A struct from an older engine may be shorter: check its `size` before reading a field added after 1.0.
 * - Calls come from any thread, one at a time. `error` is never NULL. */
#ifndef STRATA_BACKEND_H
#define STRATA_BACKEND_H

#include "strata.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Consecutive rows of one sequence. A snapshot cuts a sequence's rows into spans that are chained through
 * their recurrent state, so an op takes the spans in order. */
typedef struct strata_span {
  uint32_t row, rows; /* where it lies in the step */
  uint32_t position;  /* of its first row */
  uint32_t replay;    /* how many of the rows recorded in `state_in` were kept, and come first */
  uint32_t tentative; /* 1: record the rows' inputs in `state_out` instead of applying them */
  /* Since 1.1. An ATTEND with a `window` has pages of its own, from `pages[window_pages]` on. Those that lie
   * before every row's window may be NULL. 0 if there is no such op. */
  uint32_t window_pages;
  const int32_t* tokens; /* the sequence from position 0 through this span */
  void* const* pages;    /* NULL or its pages; an op's part of each begins at its `state_offset` */
  const void* state_in;  /* recurrent state before the span, all zeros for an empty sequence */
  void* state_out;       /* another block, to fill with the state after it */
} strata_span;

/* Since 1.2. Where a row lies for an ANGLES with w1. */
typedef struct strata_place {
  int32_t axes[3];
} strata_place;

/* One step. Decode rows come first, among the outputs too. The arrays are in host memory, and stay valid
 * until the step has ended; pages and recurrent state are in the backend's memory. */
typedef struct strata_batch {
  uint32_t size;
  uint32_t rows, decode_rows;
  uint32_t outputs, decode_outputs;
  uint32_t span_count;
  const strata_span* spans;
  const uint32_t* row_spans;   /* the span of each row */
  const uint32_t* output_rows; /* the row of each output */
  const uint32_t* abort;       /* mapped; read it atomically between ops, and skip the rest if it is not 0 */

  /* A backend may call these inside `launch`, on its thread. */
  void* engine;
  /* For a backend on host memory: the CPU backend computes the run's op at this index, for this step. */
  strata_status (*run_on_cpu)(const struct strata_batch* batch, uint32_t index, strata_error* error);
  /* For a backend that waits for its work inside `launch`: returns once what it has posted is answered.
   * With or without this call, another thread may start on a request as soon as `posted` has grown. */
  strata_status (*serve_mailbox)(const struct strata_batch* batch, strata_error* error);

  /* Since 1.2 */
  const float* const* row_values; /* NULL if no row has any; else for each row its values, or NULL */
  /* NULL unless an ANGLES has w1. For each span, the places of the STRATA_PAGE_TOKENS positions before it,
   * and then those of its rows. So row r of span s is at index r + (s + 1) * STRATA_PAGE_TOKENS. */
  const strata_place* places;
  /* If not 0, only a SHORTLIST's result is read, to guess a draft from. That may then lack some of the best
   * stretches, and have them in any order. The logits need not be written. */
  uint32_t guesses;
} strata_batch;

/* The engine offers STRATA_OP_SHORTLIST after a program, so that its logits can mostly stay on the device.
 * They are cut into stretches, the last one filled up with the last logit, and ranked by their largest. One
 * with a logit that is not finite ranks first. out = (the numbers of the best, best first | their logits). */
enum { STRATA_STRETCH_LOGITS = 32, STRATA_SHORTLIST_STRETCHES = 96 };

/* How the host computes experts that a device does not hold, in the middle of a run. In mapped memory.
 * For each row with such a route, the device writes its input and routes here, with id -1 for those that it
 * holds and -2 for those that it reads over the link. It then writes `op`, increments `posted`, does its own
 * share, and waits until `served` equals `posted`, which it may do at once. To those rows it adds `output`,
 * which already carries the op's scale. It stops waiting if the step is aborted; or after `patience_ms`, and
 * then sets `expired`. The engine then runs the step again, and answers each request before it is posted. */
typedef struct strata_mailbox {
  uint32_t posted, served;
  uint32_t op;
  uint32_t patience_ms, expired;
  uint32_t waiting; /* optional: the device writes `posted` here once it has done its own share */
  float *input, *routes, *output; /* dense rows, as wide as the op's views */
} strata_mailbox;

/* On a routed EXPERTS op of a backend with its own memory. The weights' `data` is then NULL, or else pinned:
 * the device may read a decode row's missing experts from there, and should for floor((m + 1) *
 * `*link_share`) of the m in each row, or better of those in all rows. */
typedef struct strata_offload {
  uint32_t size;
  uint32_t op; /* what to write in the mailbox */
  strata_mailbox* mailbox;
  /* These are in device memory. */
  const void* const* slots; /* the three matrices of each expert, or three NULLs */
  uint32_t* uses;           /* a count for each expert, to increment for each route to it */
  const float* link_share;
  /* Since 1.2, in mapped memory. With each request, the device may write here how many routes it reads over
   * the link. If it also sets `waiting`, the share follows the time that those take. */
  uint32_t* linked;
} strata_offload;

enum { STRATA_DEVICE_MEMORY = 0, STRATA_MAPPED_MEMORY = 1 /* both sides use it at one address */ };
enum { STRATA_TO_DEVICE = 0, STRATA_TO_HOST = 1, STRATA_WITHIN_DEVICE = 2 };
/* Runs go on the compute queue, which works in order. Copies on the other may overtake each other. */
enum { STRATA_COMPUTE_QUEUE = 0, STRATA_TRANSFER_QUEUE = 1 };

enum {
  STRATA_INTEGRATED = 1, /* its memory is a part of the host's */
  STRATA_NO_WAITING = 2  /* since 1.1: it cannot wait for the host, so each request is answered ahead */
};

/* What a backend needs for one op of a run. */
typedef struct strata_op_needs {
  uint64_t scratch_bytes; /* of all the ops that are fused with this one, if it is their first */
  uint32_t fused;         /* 1 if it is computed together with the op before */
  uint32_t lasting_bytes; /* that it derives from the op's weights, and keeps */
} strata_op_needs;

/* A token's score is (its logit, under the repetition penalty if `repeated`) - penalty + bias. */
typedef struct strata_adjustment {
  int32_t token;
  uint32_t repeated;
  float penalty, bias;
} strata_adjustment;

/* One token to pick, exactly as libstrata/sampling/choose.h does. The pointers are to device memory. */
typedef struct strata_pick {
  const float* logits;
  float* scores;                        /* scratch, as long as the logits */
  const uint32_t* mask;                 /* NULL, or as in strata_sampling.guide */
  const strata_adjustment* adjustments; /* at most one for each token */
  strata_token* result;                 /* in mapped memory: gets `id`, and the log-probabilities if wanted */
  uint64_t key;                         /* of the random draws: a hash of the seed and the position */
  uint32_t vocabulary, adjustment_count;
  float temperature, top_p, min_p, repetition_penalty;
  uint32_t top_k;
  int32_t logprobs;
} strata_pick;

typedef struct strata_backend {
  uint32_t size, abi_version;
  void* self;       /* the first argument of every function */
  const char* name; /* NULL, or the device's name for people; it lasts until `close` */
  uint32_t flags, reserved;

  /* Frees the backend, after all its runs and memory. */
  void (*close)(void* self);
  /* Whether the backend takes this op. Its views have no `data` yet, and its weights are the host's.
   * An op that is taken may be prepared several times, with other views; or never, if it shares its state
   * with one that is declined. */
  int32_t (*supports)(void* self, const strata_op* op);
  /* Readies consecutive ops as one run, to fuse or capture at will. `ops` outlives the run. */
  strata_status (*prepare)(void* self, const strata_op* ops, uint32_t count, void** run, strata_error* error);
  /* Computes a run, or queues it if the backend has its own memory. */
  strata_status (*launch)(void* self, void* run, const strata_batch* batch, strata_error* error);
  /* Frees a run. */
  void (*discard)(void* self, void* run);

  /* The rest are all NULL for a backend that computes on host memory before `launch` returns. */

  /* Bytes of device memory that can still be allocated. */
  uint64_t (*available)(void* self);
  /* Memory aligned to 64 bytes, with any contents, or NULL. */
  void* (*allocate)(void* self, uint32_t kind, uint64_t bytes);
  /* Frees memory that nothing queued uses. The only function that may be called while another runs. */
  void (*release)(void* self, uint32_t kind, void* memory);
  /* Queues a copy; mapped memory can stand in for the device's. Both ends stay valid until a later event of
   * that queue has been reached. */
  strata_status (*copy)(void* self, uint32_t queue, uint32_t direction, void* to, const void* from,
                        uint64_t bytes, strata_error* error);
  /* Names the point after everything queued so far. If it fails, nothing may be left on the queue. */
  strata_status (*record)(void* self, uint32_t queue, uint64_t* event, strata_error* error);
  /* Waits up to `timeout_us` for an event. Once `*reached` is set or queued work has failed, it is spent. */
  strata_status (*wait)(void* self, uint64_t event, uint32_t timeout_us, int32_t* reached,
                        strata_error* error);

  /* Optional. Allocates all that launching this would need. If there is no room, the engine makes some. */
  strata_status (*reserve)(void* self, void* run, const strata_batch* batch, strata_error* error);
  /* Optional, both or neither. Lets the device read some of the host's read-only memory, directly and in fast
   * copies, and returns its address for the device; or NULL, and the engine tries mapped memory instead. */
  const void* (*pin)(void* self, const void* memory, uint64_t bytes);
  void (*unpin)(void* self, const void* memory);

  /* Since 1.1, and optional. Fills `needs`, which is zeroed, for ops that will be one run, in steps of about
   * this many prompt rows and outputs. Their views have no `data` yet, and they may lack their `offload`.
   * With this, values that are never in use together share memory, whatever their buffers. The first op of
   * each fused group gets at least the `scratch` that it asked for, to use until the group has ended. */
  strata_status (*measure)(void* self, const strata_op* ops, uint32_t count, uint32_t rows, uint32_t outputs,
                           strata_op_needs* needs, strata_error* error);
  /* Since 1.1, and optional. Queues these picks, which lie in device memory, on the compute queue. Without
   * it, a sampler that needs more than the shortlist fetches all the logits. */
  strata_status (*pick)(void* self, const strata_pick* picks, uint32_t count, strata_error* error);
  /* Since 1.1, and only for reports. The device's memory, the part that was in use when it was opened, and
   * the part that is left free because it drives a display. */
  uint64_t total_bytes, used_bytes, display_bytes;
  /* Since 1.1. The most mapped memory that the system grants, for the plan; 0: no limit is known. */
  uint64_t pinnable_bytes;
} strata_backend;

/* What the engine lends to a backend that it loads. It outlives the backend. */
typedef struct strata_host {
  uint32_t size, abi_version;
  uint32_t threads;
  uint32_t device_index; /* these two are from strata_device */
  uint64_t memory_limit;
  void* pool;
  /* Calls `task` once for each index below `count`, on the engine's threads, numbered below `threads`.
   * Neighbouring indices tend to share a thread. Only for use inside `launch`, and not from a task. */
  void (*parallel)(void* pool, uint32_t count, void (*task)(void* context, uint32_t index, uint32_t thread),
                   void* context);
  /* strata_dequantize, for any thread. */
  strata_status (*dequantize)(uint32_t format, const void* blocks, uint64_t count, float* values,
                              strata_error* error);
  const char* options; /* NULL, or those of strata_device; valid until `strata_backend_open` returns */
} strata_host;

enum { STRATA_TABLE_ROOM = 1024 };

/* The one function that a backend's shared library exports. It fills `backend`, which points to
 * STRATA_TABLE_ROOM bytes of zeros: room for the table of any version. It is called once for each engine, and
 * also just to describe the device, so each call makes a backend that is independent of the others. */
STRATA_API strata_status strata_backend_open(const strata_host* host, strata_backend* backend,
                                             strata_error* error);

#ifdef __cplusplus
}
#endif
#endif
