/* Windows lacks memmem. */
#include <string.h>

static int contains(const void* data, size_t bytes, const char* part, size_t part_bytes) {
  for (const char* at = data; at + part_bytes <= (const char*)data + bytes; ++at) {
    if (*at == *part && !memcmp(at, part, part_bytes)) return 1;
  }
  return 0;
}
