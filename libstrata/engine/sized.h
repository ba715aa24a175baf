// Structs that begin with their size, from callers built with an older or a newer header than ours.
#pragma once

#include <algorithm>
#include <cstring>

#include "base/failure.h"
#include "strata_backend.h"

namespace strata {

constexpr uint32_t kLargestStruct = STRATA_TABLE_ROOM;

uint32_t size_of(const auto* given, const char* name) {
  require(given, name, " is NULL");
  require(given->size >= 8 && given->size <= kLargestStruct && given->size % 4 == 0, name,
          " has the impossible size ", given->size);
  return given->size;
}

// Element `index` of an array, as this version knows it. Fields that the caller's version lacks are zero, and
// those that ours lacks must be.
template <class T>
T read_sized(const T* given, const char* name, size_t index = 0) {
  const uint32_t size = size_of(given, name), known = std::min<uint32_t>(size, sizeof(T));
  const char* bytes = reinterpret_cast<const char*>(given) + index * size;
  T copy{};
  std::memcpy(&copy, bytes, known);
  require(copy.size == size, name, " has size ", copy.size, " in an array of size ", size);
  require(std::all_of(bytes + known, bytes + size, [](char byte) { return byte == 0; }), name,
          " sets a field that is newer than this engine's ABI, ", abi_name(STRATA_ABI_VERSION));
  if constexpr (requires { copy.reserved == 0u; }) require(!copy.reserved, name, " sets a reserved field");
  return copy;
}

// `size` becomes the number of bytes that both versions know.
template <class T>
void write_sized(T* given, const char* name, T value) {
  value.size = std::min<uint32_t>(size_of(given, name), sizeof(T));
  std::memcpy(given, &value, value.size);
}

}  // namespace strata
