/* Preloaded into a test's process, this makes the files that describe the machine come from its working
 * folder. If that has a file "cpus", their number, the process may run on so many, and what it asks for its
 * threads is written to "placements" and not done. */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>

static const char* moved(const char* path, char* room) {
  if (strncmp(path, "/sys/", 5) && strcmp(path, "/proc/self/cgroup")) return path;
  snprintf(room, 4096, ".%s", path);
  return room;
}

FILE* fopen64(const char* path, const char* mode) {
  FILE* (*next)(const char*, const char*);
  char room[4096];
  *(void**)&next = dlsym(RTLD_NEXT, "fopen64");
  return next(moved(path, room), mode);
}

/* Which of the two libstdc++ calls depends on how it was built. */
FILE* fopen(const char* path, const char* mode) { return fopen64(path, mode); }

DIR* opendir(const char* path) {
  DIR* (*next)(const char*);
  char room[4096];
  *(void**)&next = dlsym(RTLD_NEXT, "opendir");
  return next(moved(path, room));
}

static int number_in(const char* path) {
  int number = 0;
  FILE* file = fopen(path, "r");
  if (!file) return 0;
  if (fscanf(file, "%d", &number) != 1) number = 0;
  fclose(file);
  return number;
}

static int note(const char* what, unsigned long mask) {
  FILE* file = fopen("placements", "a");
  fprintf(file, "%s %lu\n", what, mask);
  return fclose(file);
}

int sched_getaffinity(pid_t process, size_t size, cpu_set_t* set) {
  int (*next)(pid_t, size_t, cpu_set_t*);
  const int count = number_in("cpus");
  *(void**)&next = dlsym(RTLD_NEXT, "sched_getaffinity");
  if (!count) return next(process, size, set);
  CPU_ZERO_S(size, set);
  for (int cpu = 0; cpu < count; ++cpu) CPU_SET_S(cpu, size, set);
  return 0;
}

int sched_setaffinity(pid_t process, size_t size, const cpu_set_t* set) {
  return note("cpus", *(const unsigned long*)set);
}

long syscall(long number, ...) {
  long (*next)(long, ...), a[6];
  va_list arguments;
  va_start(arguments, number);
  for (int i = 0; i < 6; ++i) a[i] = va_arg(arguments, long);
  va_end(arguments);
  if (number == SYS_set_mempolicy) return note("nodes", a[1] ? *(const unsigned long*)a[1] : 0);
  if (number == SYS_get_mempolicy) {
    *(int*)a[0] = number_in("policy");
    return 0;
  }
  *(void**)&next = dlsym(RTLD_NEXT, "syscall");
  return next(number, a[0], a[1], a[2], a[3], a[4], a[5]);
}
