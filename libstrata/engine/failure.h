// Failures travel as exceptions inside the engine, and leave it as a status and a message.
#pragma once

#include <sstream>
#include <stdexcept>

#include "strata.h"

namespace strata {

struct Failure : std::runtime_error {
  Failure(strata_status status, const std::string& message) : std::runtime_error(message), status(status) {}
  strata_status status;
};

std::string text(const auto&... parts) {
  std::ostringstream stream;
  stream.imbue(std::locale::classic());
  (stream << ... << parts);
  return stream.str();
}

[[noreturn]] void fail(strata_status status, const auto&... parts) { throw Failure(status, text(parts...)); }

void require(bool holds, const auto&... parts) {
  if (!holds) fail(STRATA_BAD_ARGUMENT, parts...);
}

// A caller's struct, once it is known to be there and of a size that this version knows.
template <class T>
T& sized(T* given, const char* name) {
  require(given, name, " is NULL");
  require(given->size == sizeof(T), name, " has size ", given->size, ", and ABI version ", STRATA_ABI_VERSION,
          " has ", sizeof(T));
  return *given;
}

}  // namespace strata
