/* Preloaded into a test's process, this makes the files that describe the machine come from its working
 * folder. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

FILE* fopen64(const char* path, const char* mode) {
  FILE* (*next)(const char*, const char*);
  char moved[4096];
  *(void**)&next = dlsym(RTLD_NEXT, "fopen64");
  if (strncmp(path, "/sys/", 5) && strcmp(path, "/proc/self/cgroup")) return next(path, mode);
  snprintf(moved, sizeof moved, ".%s", path);
  return next(moved, mode);
}

/* Which of the two libstdc++ calls depends on how it was built. */
FILE* fopen(const char* path, const char* mode) { return fopen64(path, mode); }
