/* Prints the bytes per second that N threads read from memory: bandwidth N. Build it with -fopenmp. */
#include <omp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

enum { WORDS = 1 << 27, STREAMS = 4, PASSES = 8 }; /* 1 GiB, far more than any cache holds */

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  omp_set_num_threads(atoi(argv[1]));
  const size_t bytes = WORDS * sizeof(uint64_t), stride = WORDS / STREAMS;
  uint64_t* words = aligned_alloc(2 << 20, bytes);
  if (!words) return 1;
  madvise(words, bytes, MADV_HUGEPAGE);
#pragma omp parallel for
  for (size_t i = 0; i < WORDS; ++i) words[i] = 1;

  uint64_t sum = 0;
  const double started = omp_get_wtime();
  for (int pass = 0; pass < PASSES; ++pass) {
    /* One stream leaves a core's prefetchers short of what memory can give. */
#pragma omp parallel for reduction(+ : sum)
    for (size_t i = 0; i < stride; ++i)
      for (size_t stream = 0; stream < STREAMS; ++stream) sum += words[stream * stride + i];
  }
  printf("%.0f\n", (double)PASSES * bytes / (omp_get_wtime() - started));
  return sum != (uint64_t)PASSES * WORDS;
}
