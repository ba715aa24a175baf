// Failures travel as exceptions inside a library, and leave it as a status and a message.
#pragma once

#include <cstdio>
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

inline uint32_t in_range(uint32_t value, uint32_t most, const char* name) {
  require(value >= 1 && value <= most, name, " must be from 1 to ", most, ", not ", value);
  return value;
}

inline std::string abi_name(uint32_t version) { return text(version >> 16, ".", version & 0xffff); }

strata_status guard(strata_error* error, auto body) {
  auto report = [&](strata_status status, const char* message) {
    if (error) std::snprintf(error->message, sizeof error->message, "%s", message);
    return status;
  };
  try {
    body();
    return STRATA_OK;
  } catch (const Failure& failure) {
    return report(failure.status, failure.what());
  } catch (const std::bad_alloc&) {
    return report(STRATA_OUT_OF_MEMORY, "the engine ran out of host memory");
  } catch (const std::exception& other) {
    return report(STRATA_BACKEND_FAILED, other.what());
  }
}

}  // namespace strata
