/* The C interface of the strata engine.
 *
 * The caller describes a model as a program of ops, and the engine runs it over sequences of tokens.
 *
 * - A call that can fail returns a status and, if `error` is not NULL, writes a UTF-8 message there.
 *   A failed call changes nothing and leaves nothing to release.
 * - A struct with a `size` field grows only at its end, by fields for which zero means what it did before.
 *   Zero it, then set `size` to its sizeof, which is also the stride of an array of them. The engine refuses
 *   one that sets a field that it does not know. In one that it fills, it lowers `size` to what it wrote.
 * - Other structs, and strata_op, keep their size. Fields named `reserved` are zero until they get a name.
 * - On Windows, paths are UTF-8.
 * - Arguments are borrowed for the length of the call unless their comment says otherwise.
 * - Calls on one engine may come from any thread and take turns, except those marked "never waits". */
#ifndef STRATA_H
#define STRATA_H

#include <stdint.h>

#if defined(_WIN32)
#define STRATA_API __declspec(dllexport)
#else
#define STRATA_API __attribute__((visibility("default")))
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* A minor version only adds, so whatever was built for one works with any other of the same major version. */
enum {
  STRATA_ABI_MAJOR = 1,
  STRATA_ABI_MINOR = 2,
  STRATA_ABI_VERSION = STRATA_ABI_MAJOR << 16 | STRATA_ABI_MINOR
};

enum {
  STRATA_PAGE_TOKENS = 64,  /* positions in one page of paged state */
  STRATA_WINDOW_ROWS = 8,   /* the most rows in a verification batch */
  STRATA_TOP_LOGPROBS = 20, /* the most alternatives reported with a token */
  STRATA_MOST_DEVICES = 2,
  STRATA_RUN_AHEAD = 32 /* the most tokens that a sampler holds unread */
};

typedef int32_t strata_status;
enum {
  STRATA_OK = 0,
  STRATA_BAD_ARGUMENT = 1,
  STRATA_BAD_MODEL = 2, /* the program, or a file that it names */
  STRATA_CONTEXT_FULL = 3,
  STRATA_OUT_OF_MEMORY = 4,
  STRATA_BACKEND_FAILED = 5,
  STRATA_ABORTED = 6
};

typedef struct strata_error {
  char message[512];
} strata_error;

/* The version that this library implements. */
STRATA_API uint32_t strata_abi_version(void);

/* ---- Formats. A format is a GGUF tensor type id; these are the ones that the interface names. ---- */

enum { STRATA_F32 = 0, STRATA_F16 = 1, STRATA_Q8_0 = 8, STRATA_I64 = 27 };

/* Widens `count` weights, a whole number of blocks, to floats. */
STRATA_API strata_status strata_dequantize(uint32_t format, const void* blocks, uint64_t count, float* values,
                                           strata_error* error);

/* Packs `count` finite values, a whole number of blocks, as Q8_0, Q4_K, Q6_K, IQ4_NL or Q2_0. */
STRATA_API strata_status strata_quantize(uint32_t format, const float* values, uint64_t count, void* blocks,
                                         strata_error* error);

/* ---- Programs ---- */

/* Columns of a buffer, which holds one row of floats for each row of a step. Absent if `width` is 0. */
typedef struct strata_view {
  uint32_t buffer, offset, width;
  uint32_t stride; /* set by the engine: floats from one row to the next */
  float* data;     /* set by the engine: the view's first float */
} strata_view;

/* `count` matrices of `rows` contiguous rows, each of `columns` weights. Absent if `count` is 0. */
typedef struct strata_weight {
  uint32_t format, count, rows, columns;
  uint64_t stride;    /* bytes from one matrix to the next */
  uint64_t offset;    /* in the file, if `data` is NULL */
  const void* data;   /* a constant, which the engine copies; a backend always finds the weights here */
  uint32_t file;      /* index into strata_config.files */
  uint32_t row_bytes; /* set by the engine */
} strata_weight;

/* What each op computes for a row; [x] is optional. docs/ops.md has the shapes and the layout of state, and
 * strata/backends/_numpy.py is the exact definition. `out` may not overlap an input.
 * SELECT and ATTEND without `out` and in0 only store their keys and values. SELECT weighs its heads by
 * [in2]. ATTEND without in2 is latent attention: a value is the first part of its key.
 * Since 1.1, ATTEND takes sinks in [w0], and EXPERTS each expert's factors and biases in [w3].
 * Since 1.2, ANGLES takes each pair's axis in [w1], and a GATHER whose `out` is k times as wide as in0 joins
 * k rows into each output. */
enum {
  STRATA_OP_EMBED = 1,       /* out = scale * w0[token], repeated to fill out */
  STRATA_OP_NGRAM_EMBED = 2, /* out = the rows of w0 that hashes (w1, w2) of the last tokens pick */
  STRATA_OP_ANGLES = 3,      /* out = scale * (cos | sin)((position - step) * w0) */
  STRATA_OP_NORM = 4,        /* out = rms(in0) * w0, in `heads` groups */
  STRATA_OP_PROJECT = 5,     /* out = scale * (w0; [w1]; [w2]; [w3]) in0, for each of its `heads` parts */
  STRATA_OP_ADD = 6,         /* out += in0, or w0 */
  STRATA_OP_SILU = 7,        /* out = silu(in0) */
  STRATA_OP_ROTATE = 8,      /* out = each head of in0, [normed by w0 and] turned by the angles in1 */
  STRATA_OP_CONVOLVE = 9,    /* out = causal convolution of in0 with w0, taps `step` positions apart */
  STRATA_OP_SELECT = 10,     /* out = the blocks of `step` positions whose keys in1 best match in0 */
  STRATA_OP_ATTEND = 11,     /* out = attention of in0 on keys in1, values in2 [in blocks in3] [gate in4] */
  STRATA_OP_GATED_DELTA =
      12,                   /* out = the gated delta rule on (q | k | v) in0, (beta | alpha) in1, gate in2 */
  STRATA_OP_ROUTE = 13,     /* out = (ids | weights) of the experts with the largest scores in0 [+ w0] */
  STRATA_OP_EXPERTS = 14,   /* out = scale * [sigmoid(in2) *] SwiGLU (w0, w1, w2) of in0 [by routes in1] */
  STRATA_OP_HYPER_MIX = 15, /* out = mean over streams of in0 * sigmoid(in1) */
  STRATA_OP_HYPER_WRITE = 16, /* stream s of out += 2 sigmoid(in1[s]) * in0 */
  STRATA_OP_MATCH_GATE = 17,  /* stream s of out = in2, gated by how well in0 and in1 agree on s */
  STRATA_OP_GATHER = 18,      /* out = the rows of in0 whose logits are wanted; later ops see only those */
  STRATA_OP_JOIN = 19,        /* out = (in0 | part of in1) for each of `heads` parts, or columns w0 of that */
  STRATA_OP_MULTIPLY = 20,    /* since 1.1: out = in0 * in1, or in0 * w0 */
  STRATA_OP_SOFTCAP = 21,     /* since 1.1: out = limit * tanh(in0 / limit) */
  STRATA_OP_INPUT = 22,       /* since 1.2: out = the row's strata_work.values */
  STRATA_OP_REPLACE = 23,     /* since 1.2: each of out's `heads` parts = the row's values, if it has any */
  STRATA_OP_LAYER_NORM = 24,  /* since 1.2: out = rms(in0 - its mean) * w0 + w1 */
  STRATA_OP_GELU = 25,        /* since 1.2: out = gelu(in0 + w0), by erf */
  STRATA_OP_ATTEND_ALL = 26,  /* since 1.2: out = attention of in0 on all of its span's in1 and in2 */
  STRATA_OP_SHORTLIST = 255   /* only the engine adds it: see strata_backend.h */
};

enum {
  STRATA_ACCUMULATE = 1,  /* add to out: ADD and HYPER_WRITE must; PROJECT, CONVOLVE and EXPERTS may */
  STRATA_SILU = 2,        /* CONVOLVE: apply silu. GATED_DELTA: gate by silu rather than sigmoid */
  STRATA_ADJACENT = 4,    /* ROTATE: pair neighbours rather than halves */
  STRATA_SIGMOID = 8,     /* ROUTE: scores pass through a sigmoid rather than a softmax */
  STRATA_GROUPED = 16,    /* PROJECT: each part has its own rows of w0. GATED_DELTA: heads lie by key head */
  STRATA_GELU = 32,       /* since 1.1. SILU and EXPERTS: gelu, in its tanh form, takes the place of silu */
  STRATA_CLAMPED = 64,    /* since 1.1. EXPERTS: gpt-oss's SwiGLU, whose two factors stop at `limit` */
  STRATA_IN_GROUPS = 128, /* since 1.1. ROUTE: only the best `key_heads` of `heads` groups compete */
  STRATA_TANH = 256,      /* since 1.2. GELU: in its tanh form */
  STRATA_ON_OUTPUTS = 65536,     /* set by the engine, on GATHER and after: `out` has a row for each output */
  STRATA_IN_DRAFT_HEAD = 131072, /* set by the engine */
  STRATA_FLEETING =
      262144, /* set by the engine: only the next op reads `out`, so fused they need not write it */
  STRATA_LAST_READ = 524288 /* since 1.2, set by the engine. HYPER_MIX: no later op reads in0's buffer */
};

typedef struct strata_op {
  uint32_t size, kind, flags;
  uint32_t heads;     /* heads, groups or streams */
  uint32_t key_heads; /* ATTEND, GATED_DELTA */
  uint32_t step;      /* a distance in positions: see the op */
  uint32_t boundary;  /* NGRAM_EMBED: the token that n-grams do not reach across. REPLACE: the placeholder */
  uint32_t cache;     /* the format of paged state: Q8_0 or F16 for ATTEND, F16 or F32 for SELECT */
  uint32_t state;     /* 0, or a name: ops of one name have one state */
  uint32_t index;     /* set by the engine: its place in strata_config.ops */
  float scale, epsilon;
  strata_view out, in[5];
  strata_weight weights[4];
  uint64_t state_offset, state_bytes; /* set by the engine: this op's part of a page or of recurrent state */
  const struct strata_offload* offload; /* set by the engine: see strata_backend.h */
  void* scratch;                        /* set by the engine: see `measure` in strata_backend.h */
  uint64_t scratch_bytes;

  /* Since 1.1 */
  uint32_t window; /* ATTEND: 0, or how many last positions a row sees. ANGLES: see `growth` */
  float limit;     /* EXPERTS with STRATA_CLAMPED; SOFTCAP */
  float growth;    /* ANGLES: `scale` is multiplied by 1 + growth * log(1 + floor(position / window)) */
  uint32_t reserved;
} strata_op;

/* ---- Engines ---- */

typedef struct strata_engine strata_engine;

/* A backend that is offered ops before the CPU is: a library to load, or else a table. */
typedef struct strata_device {
  uint32_t size;
  uint32_t index;        /* which of the library's devices */
  uint64_t memory_limit; /* bytes of the device's memory that the process may take; 0: all that is free */
  const char* library;   /* "cuda" or "hip" for those beside libstrata, or a path. It is never unloaded */
  /* The table is copied. The engine closes the backend when it closes, or when it fails to open, unless the
   * table is of a version that it cannot read. */
  const struct strata_backend* backend;
  uint64_t page_limit;   /* bytes of paged state past which pages go to mapped memory; 0: no limit */
  uint64_t expert_limit; /* bytes of routed experts that it may hold; 0: as many as fit */
  uint32_t first_op;     /* it is offered the ops from here up to the next device's first */
  uint32_t reserved;
  const char* options; /* NULL, or words that only the library interprets */
} strata_device;

typedef struct strata_device_info {
  uint32_t size, flags; /* as in strata_backend */
  uint64_t available;   /* bytes of its own memory that are free, within the limit */
  char name[128];
  uint64_t total_bytes, used_bytes, display_bytes, pinnable_bytes; /* since 1.1, and as in strata_backend */
} strata_device_info;

/* Opens a device, describes it and closes it. */
STRATA_API strata_status strata_device_describe(const strata_device* device, strata_device_info* info,
                                                strata_error* error);

/* How the host holds the routed experts that a device lacks. */
enum {
  STRATA_NOT_PINNED = 0,      /* the device lacks none, or there is no room */
  STRATA_PINNED_IN_PLACE = 1, /* the device reads them from their file's pages */
  STRATA_PINNED_AS_COPY = 2,  /* it cannot, so they were copied into mapped memory */
  STRATA_PIN_REFUSED = 3,     /* nor is there that much of it, so they cross through a small buffer */
  STRATA_PINNED_IN_PART = 4   /* since 1.2: there is room for copies of some, which follow their use */
};

typedef struct strata_link {
  uint32_t size, reserved;
  double to_device, to_host; /* bytes a second, from and to mapped memory */
} strata_link;

/* Since 1.1. Opens a device with its own memory, times a few large copies and closes it. */
STRATA_API strata_status strata_device_measure_link(const strata_device* device, strata_link* link,
                                                    strata_error* error);

enum {
  /* A device computes every expert, wherever it is kept, so that no result depends on the cache or on timing.
   */
  STRATA_REPEATABLE = 1,
  /* Since 1.2. The program's result is not logits. It takes no sampler, and its rows are fetched whole. */
  STRATA_NO_LOGITS = 2
};

typedef struct strata_config {
  uint32_t size;
  uint32_t threads;     /* 0: one for each performance core that affinity and cgroups allow */
  uint32_t context;     /* the most tokens in a sequence */
  uint32_t max_rows;    /* the most rows in a step */
  uint32_t max_outputs; /* the most rows of logits in a step */
  uint32_t file_count, buffer_count, op_count;
  /* Further ops, after those: a second program, the draft head. From a token that has not been added yet, it
   * gives the logits of the next. It reads state that the first program keeps, and what it writes there lasts
   * only for the drafts that follow. */
  uint32_t draft_op_count;
  uint32_t device_count;
  uint64_t state_limit;          /* bytes of all sequences' state, past which a step fails; 0: no limit */
  const char* const* files;      /* mapped until the engine closes */
  const uint32_t* buffer_widths; /* floats in a row of each buffer */
  const strata_op* ops;          /* a program has one GATHER, and its last `out` is the logits */
  const char* cpu;               /* a name from strata_machine.cpu_builds, or NULL for the fastest */
  const strata_device* devices;
  uint32_t flags;
  uint32_t slice_rows; /* a longer step is cut into slices, of which two devices take one each; 0: max_rows */
  uint64_t expert_ram; /* bytes of the devices' experts that may stay in the host's memory; 0: no limit */
  const float* expert_scores; /* NULL, or what strata_engine_expert_scores gave for the same program */
  uint64_t expert_score_count;
  uint64_t expert_pinned; /* since 1.2: bytes of `expert_ram` that may be pinned; 0: no limit */
} strata_config;

typedef struct strata_engine_info {
  uint32_t size, threads, vocabulary;
  uint32_t declined_ops;    /* ops that the devices left to the CPU */
  uint64_t page_bytes;      /* paged state for STRATA_PAGE_TOKENS positions */
  uint64_t recurrent_bytes; /* the state of a sequence that does not grow, with a full sliding window */
  uint64_t state_bytes;     /* what all sequences hold now */
  const char* cpu;          /* the build in use; owned by the engine */

  /* Of the routed experts on devices with their own memory. A route is one row's use of one expert. */
  uint64_t experts, resident_experts;
  uint64_t routes, missed_routes,
      cpu_routes;                          /* so far; the misses that the CPU did not take crossed the link */
  uint64_t bytes_to_device;                /* copied so far */
  double cpu_expert_seconds, link_seconds; /* computing misses, and waiting for a prompt's copies */

  double prompt_seconds, decode_seconds, draft_seconds; /* in steps with prompt rows, in others, and before */

  /* Since 1.1 */
  uint32_t interleaves;    /* 1 if STRATA_INTERLEAVED works decode between the layers of a long step */
  uint32_t pinning;        /* STRATA_NOT_PINNED or one after it; of two devices, the higher */
  uint64_t repeated_steps; /* that ran again because a device stopped waiting for the CPU */
} strata_engine_info;

typedef struct strata_machine {
  uint32_t size;
  uint32_t threads;     /* the default of strata_config.threads */
  uint64_t memory;      /* bytes of RAM, within the limits of a cgroup or a job */
  uint64_t free_memory; /* the part of that which other processes leave now */
  char cpu_builds[64];  /* those that this CPU can run, fastest first, separated by spaces */
  /* Since 1.1. What Windows will still let the process allocate, of private and video memory; 0: no limit */
  uint64_t free_commit;
} strata_machine;

/* Describes the machine as this process may use it. */
STRATA_API strata_status strata_machine_describe(strata_machine* machine, strata_error* error);

/* Checks the program, and writes for each of its ops, the draft head's included, the bytes that it adds to a
 * page and to the state that does not grow. Only the files, buffers and ops of `config` are used, and no
 * weight is read.
 */
STRATA_API strata_status strata_program_measure(const strata_config* config, uint64_t* page_bytes,
                                                uint64_t* recurrent_bytes, strata_error* error);

/* The buffers of a step of strata_config.max_rows prompt rows, of which max_outputs give logits. */
typedef struct strata_step_memory {
  uint32_t size, reserved;
  uint64_t device_bytes; /* with the backend's scratch; of two devices, the larger figure */
  uint64_t host_bytes;
  uint64_t lasting_bytes; /* since 1.2: what the backends derive from weights, whatever the step */
} strata_step_memory;

/* Since 1.1. Fills `memory` as the devices of `config` would need it. No weight is read, and a device that is
 * given as a table is left open. */
STRATA_API strata_status strata_program_measure_step(const strata_config* config, strata_step_memory* memory,
                                                     strata_error* error);

/* Checks the program, maps its files, and places each op on a backend. */
STRATA_API strata_status strata_engine_open(const strata_config* config, strata_engine** engine,
                                            strata_error* error);

/* Frees the engine and all its sequences. No other call on them may be running. NULL is allowed. */
STRATA_API void strata_engine_close(strata_engine* engine);

/* Fills `info`. Never waits. */
STRATA_API strata_status strata_engine_describe(const strata_engine* engine, strata_engine_info* info,
                                                strata_error* error);

/* Writes where each op runs, the draft head's included: 0 on the CPU, or 1 + its device's index in
 * strata_config.devices. Never waits. */
STRATA_API strata_status strata_engine_placement(const strata_engine* engine, uint32_t* places,
                                                 uint32_t capacity, strata_error* error);

/* Writes how much each of strata_engine_info.experts has been used of late. */
STRATA_API strata_status strata_engine_expert_scores(strata_engine* engine, float* scores, uint64_t capacity,
                                                     strata_error* error);

/* Makes the running strata_decode, or else the next one, return after its step. Never waits. */
STRATA_API void strata_engine_yield(strata_engine* engine);

/* Makes the running step, or else the next one, stop between ops with STRATA_ABORTED. Never waits. */
STRATA_API void strata_engine_abort(strata_engine* engine);

/* ---- Sequences: tokens, and all the state that they produced ---- */

typedef struct strata_sequence strata_sequence;

/* Makes an empty sequence. Never waits. */
STRATA_API strata_status strata_sequence_create(strata_engine* engine, strata_sequence** sequence,
                                                strata_error* error);

/* Makes a sequence equal to `source`. They share all state until one writes, so a fork is also a snapshot.
 * Never waits; `source` may not be part of a running step. */
STRATA_API strata_status strata_sequence_fork(const strata_sequence* source, strata_sequence** fork,
                                              strata_error* error);

/* Frees a sequence that is not part of a running step. NULL is allowed. Never waits. */
STRATA_API void strata_sequence_free(strata_sequence* sequence);

/* Returns the number of tokens, and copies the first `capacity` of them. Never waits. */
STRATA_API uint32_t strata_sequence_tokens(const strata_sequence* sequence, int32_t* tokens,
                                           uint32_t capacity);

/* The least length that strata_sequence_keep takes: 0 if the program has no recurrent state, else the
 * start of the last verification batch if that was tentative, else the present length. With a sliding window,
 * it is also no less than the first length whose window is still held. Never waits. */
STRATA_API uint32_t strata_sequence_floor(const strata_sequence* sequence);

/* Drops all but the first `length` tokens. Never waits. */
STRATA_API strata_status strata_sequence_keep(strata_sequence* sequence, uint32_t length,
                                              strata_error* error);

/* Sets `*needed` to the size of the sequence as bytes, and writes them if `capacity` is enough. */
STRATA_API strata_status strata_sequence_export(const strata_sequence* sequence, void* bytes,
                                                uint64_t capacity, uint64_t* needed, strata_error* error);

/* Makes a sequence from exported bytes. Another layout of state is refused; other weights are not noticed. */
STRATA_API strata_status strata_sequence_import(strata_engine* engine, const void* bytes, uint64_t count,
                                                strata_sequence** sequence, strata_error* error);

/* ---- Samplers: each picks the tokens of one reply, and queues them for a reader on any thread ---- */

typedef struct strata_sampler strata_sampler;

/* Where drafts come from. They change how fast tokens are picked, and never which. */
enum {
  STRATA_FROM_HEAD = 1,   /* the engine's draft head */
  STRATA_FROM_LOOKUP = 2, /* what followed the last tokens earlier in the sequence */
  STRATA_FROM_CALLER = 4  /* strata_sampling.propose */
};

/* Applied in this order: repetition penalty, the other penalties, bias, temperature, top-k, top-p, min-p. */
typedef struct strata_sampling {
  uint32_t size;
  uint32_t max_tokens;
  uint64_t seed;                             /* a draw depends on the seed and the position alone */
  float temperature;                         /* 0: the most likely token */
  uint32_t top_k;                            /* 0: off */
  float top_p;                               /* 1: off */
  float min_p;                               /* 0: off */
  float presence_penalty, frequency_penalty; /* on this sampler's own tokens */
  float repetition_penalty;                  /* on the whole sequence; 1: off */
  int32_t logprobs;                          /* alternatives to report; -1: no log-probabilities at all */
  uint32_t bias_count, stop_count;
  const int32_t* bias_tokens;
  const float* bias_values;
  const int32_t* stop_tokens;

  uint32_t drafters;    /* STRATA_FROM_ flags */
  uint32_t draft_count; /* drafts in each verification batch, below STRATA_WINDOW_ROWS; 0: as many as pay */

  /* Callbacks run inside a step, on its thread. They and `context` must outlive the sampler. */
  void* context;
  /* Writes up to `limit` tokens that may follow `tokens`, and returns their number; or -1, to be asked no
   * more. */
  int32_t (*propose)(void* context, const int32_t* tokens, uint32_t count, int32_t* drafts, uint32_t limit);
  /* NULL, or called before each pick with the token picked before it (at first -1). It may point `*mask` at
   * the tokens that are allowed: bit id % 32 of word id / 32. It returns 1; or 0, to be asked no more; or -1,
   * to cancel the sampler. */
  int32_t (*guide)(void* context, int32_t last, const uint32_t** mask);
} strata_sampling;

/* Log-probabilities are the model's own, before penalties, bias and temperature. */
typedef struct strata_token {
  int32_t id;
  uint32_t drafted;  /* drafts in the verification batch that this token ends */
  uint32_t accepted; /* 1 if a draft foresaw it */
  float logprob;
  int32_t top_ids[STRATA_TOP_LOGPROBS];
  float top_logprobs[STRATA_TOP_LOGPROBS];
} strata_token;

enum {
  STRATA_SAMPLING = 0,
  STRATA_PAUSED = 1,  /* STRATA_RUN_AHEAD tokens wait to be read */
  STRATA_STOPPED = 2, /* the last token is a stop token */
  STRATA_AT_LIMIT = 3,
  STRATA_CANCELLED = 4
};

/* Makes a sampler for the engine's vocabulary. It may outlive the engine. Never waits. */
STRATA_API strata_status strata_sampler_create(const strata_engine* engine, const strata_sampling* sampling,
                                               strata_sampler** sampler, strata_error* error);

/* Frees a sampler that no call is using. NULL is allowed. */
STRATA_API void strata_sampler_free(strata_sampler* sampler);

/* Waits up to `timeout_ms` for a token or the end, moves up to `*count` tokens out, and sets `*count` to
 * their number. Soon after another read, it may wait a few milliseconds for more.
 * Returns the state, which is STRATA_SAMPLING for as long as tokens are left to read. */
STRATA_API uint32_t strata_sampler_read(strata_sampler* sampler, strata_token* tokens, uint32_t* count,
                                        uint32_t timeout_ms);

/* The state as the engine sees it, whatever is left to read. */
STRATA_API uint32_t strata_sampler_state(const strata_sampler* sampler);

/* The token picked last, or -1. Only for the thread that runs the steps. */
STRATA_API int32_t strata_sampler_last(const strata_sampler* sampler);

/* Ends a sampler that has not ended, and wakes its reader. */
STRATA_API void strata_sampler_cancel(strata_sampler* sampler);

/* ---- Steps ---- */

enum {
  STRATA_DECODE = 1,    /* decode rows, whose results do not depend on the rest of the step */
  STRATA_TENTATIVE = 2, /* a verification batch: strata_sequence_keep can take any of these rows back */
  STRATA_DRAFT =
      4, /* alone in its step: run the draft head on `tokens` in turn, and leave the sequence as it was */
  /* Since 1.1. Only with STRATA_DECODE and a sampler, and with nothing else set. It decodes in steps of its
   * own: one before the other works, and more between their layers. Those steps stand even if the call fails.
   */
  STRATA_INTERLEAVED = 8
};

/* Since 1.2. In a program with a REPLACE, a negative id is a row that carries an embedding, as those of a
 * picture do. Ops, samplers and drafters see the placeholder token there. The sequence keeps the id, so a
 * caller can choose its upper bits to tell embeddings apart. Its lowest two bits place the row on three axes,
 * given the place (a, b, c) of the row before. Tokens are placed as by STRATA_NEXT, and the first row is at
 * 0. */
enum {
  STRATA_NEXT = 0,        /* 1 + max(a, b, c) on all three */
  STRATA_NEXT_COLUMN = 1, /* (a, b, c + 1) */
  STRATA_NEXT_LINE = 2    /* (a, b + 1, a) */
};

/* The rows that one sequence adds to a step. */
typedef struct strata_work {
  uint32_t size, flags;
  strata_sequence* sequence;
  const int32_t*
      tokens; /* NULL: the token that `sampler` picked last, and those of its drafts that it picks too */
  uint32_t token_count;
  uint32_t logit_rows;     /* the logits of this many last rows... */
  float* logits;           /* ...are written here */
  strata_sampler* sampler; /* NULL, or it picks the token that follows the last row */

  uint32_t snapshot_count;
  const uint32_t* snapshot_rows; /* ascending, each from 1 to token_count; not with STRATA_TENTATIVE */
  strata_sequence** snapshots;   /* receives a new sequence as it stood after each of those counts of rows */

  uint32_t upcoming; /* `tokens` goes on with this many, whose rows on disk are fetched for a later step */

  /* Since 1.2, and only for prompt rows. With an INPUT, each row has values, and with a REPLACE, each
   * negative id. A row of them is as wide as the INPUT, or as a part of the REPLACE. */
  uint32_t value_rows;
  const float* values;
} strata_work;

/* Extends several sequences in one pass over the weights. If it fails or is aborted, none has changed. */
STRATA_API strata_status strata_step(strata_engine* engine, const strata_work* work, uint32_t count,
                                     strata_error* error);

/* Feeds each sequence its sampler's last token, step after step, until a sampler leaves STRATA_SAMPLING or
 * strata_engine_yield is called. If a step fails, the steps before it stand. */
STRATA_API strata_status strata_decode(strata_engine* engine, strata_sequence* const* sequences,
                                       strata_sampler* const* samplers, uint32_t count, strata_error* error);

#ifdef __cplusplus
}
#endif
#endif
