/* replay SCRIPT WEIGHTS LOGITS: runs a program and steps that test_emulated.py wrote, and names the CPU
 * build.
 *
 * A script is 32-bit words: the counts of buffers, ops and steps; the buffers' widths; the ops as they lie in
 * memory; and for each step its count of works, each a Rows and its tokens. */
#include <stdio.h>
#include <stdlib.h>

#include "strata.h"

enum { SEQUENCES = 3, MOST_ROWS = 256 };

typedef struct Rows {
  uint32_t sequence, count, flags, dropped;
} Rows;

static strata_error error;

static void need(int holds, const char* what) {
  if (holds) return;
  fprintf(stderr, "cannot %s: %s\n", what, error.message);
  exit(1);
}

static void* take(FILE* script, size_t count, size_t size) {
  void* items = malloc(count * size);
  need(items && fread(items, size, count, script) == count, "read the script");
  return items;
}

static void step(strata_engine* engine, strata_sequence** sequences, uint32_t width, FILE* script,
                 FILE* out) {
  uint32_t* count = take(script, 1, sizeof *count);
  strata_work work[SEQUENCES] = {{0}};
  uint32_t dropped[SEQUENCES];
  for (uint32_t i = 0; i < *count; ++i) {
    Rows* rows = take(script, 1, sizeof *rows);
    work[i] = (strata_work){.size = sizeof(strata_work),
                            .flags = rows->flags,
                            .sequence = sequences[rows->sequence],
                            .tokens = take(script, rows->count, sizeof(int32_t)),
                            .token_count = rows->count,
                            .logit_rows = rows->count,
                            .logits = calloc(rows->count, width * sizeof(float))};
    dropped[i] = rows->dropped;
    free(rows);
  }
  need(!strata_step(engine, work, *count, &error), "step");
  for (uint32_t i = 0; i < *count; ++i) {
    const uint32_t length = strata_sequence_tokens(work[i].sequence, NULL, 0);
    need(!strata_sequence_keep(work[i].sequence, length - dropped[i], &error), "keep");
    fwrite(work[i].logits, width * sizeof(float), work[i].logit_rows, out);
    free(work[i].logits);
    free((void*)work[i].tokens);
  }
  free(count);
}

int main(int argc, char** argv) {
  need(argc == 4, "run without SCRIPT WEIGHTS LOGITS");
  FILE *script = fopen(argv[1], "rb"), *out = fopen(argv[3], "wb");
  need(script && out, "open the files");

  const uint32_t* counts = take(script, 3, sizeof *counts);
  strata_config config = {.size = sizeof config,
                          .threads = 2,
                          .context = 2 * MOST_ROWS,
                          .max_rows = MOST_ROWS,
                          .max_outputs = MOST_ROWS,
                          .file_count = 1,
                          .files = (const char* const*)argv + 2,
                          .buffer_count = counts[0],
                          .op_count = counts[1]};
  config.buffer_widths = take(script, config.buffer_count, sizeof(uint32_t));
  config.ops = take(script, config.op_count, sizeof(strata_op));

  strata_engine* engine;
  strata_engine_info info = {.size = sizeof info};
  strata_sequence* sequences[SEQUENCES];
  need(!strata_engine_open(&config, &engine, &error), "open the engine");
  need(!strata_engine_describe(engine, &info, &error), "describe the engine");
  for (int i = 0; i < SEQUENCES; ++i) need(!strata_sequence_create(engine, sequences + i, &error), "create");
  for (uint32_t i = 0; i < counts[2]; ++i) step(engine, sequences, info.vocabulary, script, out);
  puts(info.cpu);
  strata_engine_close(engine);
  return fclose(out);
}
