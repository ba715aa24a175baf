/* Preloaded into a test's process, this makes one read of a mapped file slow. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stddef.h>
#include <unistd.h>

enum { POPULATE_READ = 22 };

static int delay_ms;

void delay_next_read(int milliseconds) { __atomic_store_n(&delay_ms, milliseconds, __ATOMIC_SEQ_CST); }

int madvise(void* begin, size_t bytes, int advice) {
  int (*next)(void*, size_t, int);
  *(void**)&next = dlsym(RTLD_NEXT, "madvise");
  if (advice == POPULATE_READ) usleep(1000 * __atomic_exchange_n(&delay_ms, 0, __ATOMIC_SEQ_CST));
  return next(begin, bytes, advice);
}
