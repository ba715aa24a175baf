/* Drives the ABI from C99, with a model that counts: after token t it predicts t + 1, modulo TOKENS. */
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "strata.h"
#include "strata_backend.h"

#define CHECK(condition) check(condition, #condition, __LINE__)
#define OK(call) CHECK((call) == STRATA_OK)
#define FAILS(call, status, cause) CHECK((call) == (status) && strstr(error.message, cause))

enum { TOKENS = 4, CONTEXT = 16, OPS = 4 };

static strata_error error;

static void check(int holds, const char* condition, int line) {
  if (holds) return;
  fprintf(stderr, "line %d: %s does not hold; the last error is \"%s\"\n", line, condition, error.message);
  exit(1);
}

/* A token's successor scores 1, and through the convolution's state, that of the token before it 0.5. */
static const float one_hot[TOKENS][TOKENS] = {{1, 0, 0, 0}, {0, 1, 0, 0}, {0, 0, 1, 0}, {0, 0, 0, 1}};
static const float taps[TOKENS][2] = {{0.5f, 1}, {0.5f, 1}, {0.5f, 1}, {0.5f, 1}};
static const float successor[TOKENS][TOKENS] = {{0, 0, 0, 1}, {1, 0, 0, 0}, {0, 1, 0, 0}, {0, 0, 1, 0}};

/* An op that reads the buffer before its own. */
static strata_op op(uint32_t kind, uint32_t buffer, const void* weights, uint32_t columns) {
  strata_op made = {.size = sizeof made, .kind = kind, .heads = 1, .step = 1, .scale = 1};
  made.out = (strata_view){.buffer = buffer, .width = TOKENS};
  if (buffer) made.in[0] = (strata_view){.buffer = buffer - 1, .width = TOKENS};
  if (weights) {
    made.weights[0] = (strata_weight){
        .format = STRATA_F32, .count = 1, .rows = TOKENS, .columns = columns, .data = weights};
  }
  return made;
}

static strata_status open_model(uint32_t columns, const strata_backend* backend, strata_engine** engine) {
  const uint32_t widths[OPS] = {TOKENS, TOKENS, TOKENS, TOKENS};
  const strata_op ops[OPS] = {op(STRATA_OP_EMBED, 0, one_hot, TOKENS), op(STRATA_OP_CONVOLVE, 1, taps, 2),
                              op(STRATA_OP_GATHER, 2, NULL, 0), op(STRATA_OP_PROJECT, 3, successor, columns)};
  const strata_device device = {.size = sizeof device, .backend = backend};
  const strata_config config = {.size = sizeof config,
                                .threads = 2,
                                .context = CONTEXT,
                                .max_rows = 2 * CONTEXT,
                                .max_outputs = 1,
                                .buffer_count = OPS,
                                .op_count = OPS,
                                .buffer_widths = widths,
                                .ops = ops,
                                .device_count = backend != NULL,
                                .devices = &device};
  return strata_engine_open(&config, engine, &error);
}

static strata_work rows(strata_sequence* sequence, const int32_t* tokens, uint32_t count) {
  return (strata_work){
      .size = sizeof(strata_work), .sequence = sequence, .tokens = tokens, .token_count = count};
}

/* Feeds a 0 to a fork, whose logits then show the token before it. */
static int remembers(strata_engine* engine, const strata_sequence* sequence, int last) {
  const int32_t zero = 0;
  float logits[TOKENS], expected[TOKENS] = {0, 1, 0, 0};
  strata_work work = rows(NULL, &zero, 1);
  work.logit_rows = 1;
  work.logits = logits;
  OK(strata_sequence_fork(sequence, &work.sequence, &error));
  OK(strata_step(engine, &work, 1, &error));
  strata_sequence_free(work.sequence);
  expected[(last + 1) % TOKENS] += 0.5f;
  int equal = 1;
  for (int i = 0; i < TOKENS; ++i) equal &= logits[i] == expected[i];
  return equal;
}

static void test_state(strata_engine* engine) {
  const int32_t tokens[] = {3, 1, 2};
  const uint32_t cut = 2;
  strata_sequence *sequence, *snapshot, *imported;
  OK(strata_sequence_create(engine, &sequence, &error));
  strata_work work = rows(sequence, tokens, 3);
  work.snapshot_count = 1;
  work.snapshot_rows = &cut;
  work.snapshots = &snapshot;
  OK(strata_step(engine, &work, 1, &error));
  CHECK(remembers(engine, sequence, 2) && remembers(engine, snapshot, 1));

  work = rows(sequence, tokens, 3);
  work.flags = STRATA_DECODE | STRATA_TENTATIVE;
  OK(strata_step(engine, &work, 1, &error));
  CHECK(strata_sequence_floor(sequence) == 3);
  FAILS(strata_sequence_keep(sequence, 2, &error), STRATA_BAD_ARGUMENT, "can keep 3 to 6");
  OK(strata_sequence_keep(sequence, 4, &error));

  unsigned char bytes[1024];
  uint64_t size;
  int32_t held[CONTEXT];
  OK(strata_sequence_export(sequence, bytes, sizeof bytes, &size, &error));
  CHECK(size <= sizeof bytes);
  FAILS(strata_sequence_import(engine, bytes, size - 1, &imported, &error), STRATA_BAD_ARGUMENT, "damaged");
  OK(strata_sequence_import(engine, bytes, size, &imported, &error));
  CHECK(strata_sequence_tokens(imported, held, CONTEXT) == 4 && held[3] == 3);
  CHECK(remembers(engine, imported, 3));
  strata_sequence_free(sequence); /* the others go with the engine */
}

static void test_sampling(strata_engine* engine) {
  const int32_t first = 0, stop = 3;
  const strata_sampling greedy = {.size = sizeof greedy,
                                  .max_tokens = 10,
                                  .top_p = 1,
                                  .repetition_penalty = 1,
                                  .logprobs = 2,
                                  .stop_count = 1,
                                  .stop_tokens = &stop};
  strata_work work = rows(NULL, &first, 1);
  OK(strata_sequence_create(engine, &work.sequence, &error));
  OK(strata_sampler_create(engine, &greedy, &work.sampler, &error));
  OK(strata_step(engine, &work, 1, &error));
  OK(strata_decode(engine, &work.sequence, &work.sampler, 1, &error));

  strata_token tokens[STRATA_RUN_AHEAD];
  uint32_t count = STRATA_RUN_AHEAD;
  CHECK(strata_sampler_read(work.sampler, tokens, &count, 0) == STRATA_STOPPED && count == 3);
  CHECK(tokens[0].id == 1 && tokens[1].id == 2 && strata_sampler_last(work.sampler) == 3);
  CHECK(tokens[2].top_ids[0] == 3 && tokens[2].top_ids[1] == 2);
  CHECK(tokens[0].logprob > -0.744f && tokens[0].logprob < -0.743f); /* log(e / (e + 3)) */
  strata_sampler_free(work.sampler);
}

static void test_errors(strata_engine* engine) {
  const int32_t zeros[CONTEXT + 1] = {0}, unknown = TOKENS;
  strata_sequence* sequence;
  OK(strata_sequence_create(engine, &sequence, &error));
  strata_work work = rows(sequence, &unknown, 1);
  FAILS(strata_step(engine, &work, 1, &error), STRATA_BAD_ARGUMENT, "token id 4");
  CHECK(strata_step(engine, &work, 1, NULL) == STRATA_BAD_ARGUMENT);
  FAILS(strata_step(engine, NULL, 1, &error), STRATA_BAD_ARGUMENT, "NULL");
  work = rows(sequence, zeros, CONTEXT + 1);
  FAILS(strata_step(engine, &work, 1, &error), STRATA_CONTEXT_FULL, "holds 16");
  work.token_count = 1;
  strata_engine_abort(engine);
  FAILS(strata_step(engine, &work, 1, &error), STRATA_ABORTED, "aborted");
  work.size = 0;
  FAILS(strata_step(engine, &work, 1, &error), STRATA_BAD_ARGUMENT, "strata_work");
  CHECK(strata_sequence_tokens(sequence, NULL, 0) == 0);

  strata_engine* none = NULL;
  FAILS(open_model(TOKENS - 1, NULL, &none), STRATA_BAD_MODEL, "op 3");
  CHECK(!none);
  strata_engine_close(none);
}

/* Arrays go by their elements' `size`, which is all that the engine reads or writes of a struct. */
static void test_sizes(strata_engine* engine) {
  const int32_t tokens[] = {1, 2};
  struct {
    strata_work work;
    uint64_t perhaps_known[16], unknown;
  } longer[2] = {{rows(NULL, tokens, 1), {0}, 0}, {rows(NULL, tokens, 2), {0}, 0}};
  strata_work both[2];
  for (int i = 0; i < 2; ++i) {
    OK(strata_sequence_create(engine, &longer[i].work.sequence, &error));
    both[i] = longer[i].work;
    longer[i].work.size = sizeof longer[i];
  }
  OK(strata_step(engine, both, 2, &error));
  OK(strata_step(engine, &longer[0].work, 2, &error));
  CHECK(strata_sequence_tokens(both[0].sequence, NULL, 0) == 2 && remembers(engine, both[1].sequence, 2));
  longer[1].unknown = 1;
  FAILS(strata_step(engine, &longer[0].work, 2, &error), STRATA_BAD_ARGUMENT, "newer than this engine");

  strata_engine_info info = {.size = offsetof(strata_engine_info, page_bytes), .page_bytes = 77};
  OK(strata_engine_describe(engine, &info, &error));
  CHECK(info.vocabulary == TOKENS && info.page_bytes == 77);
}

static void test_formats(void) {
  float values[32], widened[32];
  unsigned char block[34];
  for (int i = 0; i < 32; ++i) values[i] = (float)(127 - 8 * i);
  OK(strata_quantize(STRATA_Q8_0, values, 32, block, &error));
  OK(strata_dequantize(STRATA_Q8_0, block, 32, widened, &error));
  CHECK(!memcmp(values, widened, sizeof values));
  FAILS(strata_dequantize(STRATA_Q8_0, block, 31, widened, &error), STRATA_BAD_ARGUMENT, "blocks of 32");
}

/* A backend that takes GATHER alone, and leaves steps of one row to the CPU. `self` counts how often it was
 * closed. */

static void backend_close(void* self) { ++*(int*)self; }

static int32_t backend_supports(void* self, const strata_op* offered) {
  return self && offered->kind == STRATA_OP_GATHER;
}

static strata_status backend_prepare(void* self, const strata_op* ops, uint32_t count, void** run,
                                     strata_error* failure) {
  CHECK(self && count == 1 && failure);
  *run = (void*)ops;
  return STRATA_OK;
}

static strata_status backend_launch(void* self, void* run, const strata_batch* batch, strata_error* failure) {
  const strata_op* gather = run;
  CHECK(self && batch->run_on_cpu(batch, 1, NULL) == STRATA_BAD_ARGUMENT);
  CHECK(batch->serve_mailbox(batch, NULL) == STRATA_BAD_ARGUMENT);
  if (batch->rows == 1) return batch->run_on_cpu(batch, 0, failure);
  for (uint32_t i = 0; i < batch->outputs; ++i) {
    memcpy(gather->out.data + i * gather->out.stride,
           gather->in[0].data + batch->output_rows[i] * gather->in[0].stride, TOKENS * sizeof(float));
  }
  return STRATA_OK;
}

static void backend_discard(void* self, void* run) { CHECK(self && run); }

static void test_backend(void) {
  int closed = 0;
  strata_backend table = {.size = sizeof table,
                          .abi_version = STRATA_ABI_VERSION,
                          .self = &closed,
                          .close = backend_close,
                          .supports = backend_supports,
                          .prepare = backend_prepare,
                          .launch = backend_launch,
                          .discard = backend_discard};
  strata_engine* engine;
  strata_engine_info info = {.size = sizeof info};
  OK(open_model(TOKENS, &table, &engine));
  OK(strata_engine_describe(engine, &info, &error));
  CHECK(info.declined_ops == OPS - 1 && info.vocabulary == TOKENS && info.threads == 2);
  uint32_t places[OPS];
  FAILS(strata_engine_placement(engine, places, OPS - 1, &error), STRATA_BAD_ARGUMENT, "4 ops");
  OK(strata_engine_placement(engine, places, OPS, &error));
  CHECK(!places[0] && !places[1] && places[2] == 1 && !places[3]);
  test_state(engine);
  test_sampling(engine);
  strata_engine_close(engine);
  CHECK(closed == 1);

  FAILS(open_model(TOKENS - 1, &table, &engine), STRATA_BAD_MODEL, "op 3");
  CHECK(closed == 2);
  table.launch = NULL;
  FAILS(open_model(TOKENS, &table, &engine), STRATA_BACKEND_FAILED, "lacks a function");
  CHECK(closed == 3);
  table.abi_version = 99 << 16 | 3;
  FAILS(open_model(TOKENS, &table, &engine), STRATA_BACKEND_FAILED, "ABI version 99.3");
  CHECK(closed == 3);
}

int main(void) {
  strata_engine* engine;
  CHECK(strata_abi_version() >> 16 == STRATA_ABI_MAJOR);
  OK(open_model(TOKENS, NULL, &engine));
  test_state(engine);
  test_errors(engine);
  test_sizes(engine);
  test_sampling(engine);
  strata_engine_close(engine);
  test_formats();
  test_backend();
  return 0;
}
