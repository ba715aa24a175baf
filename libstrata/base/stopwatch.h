#pragma once

#include <algorithm>
#include <chrono>

namespace strata {

class Stopwatch {
 public:
  double seconds() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

// A running average of timings, which starts at 0 and which one stall does not throw far.
template <class T>
void blend(T& average, double sample) {
  average = T(average > 0 ? 0.8 * average + 0.2 * std::min(sample, 3.0 * average) : sample);
}

}  // namespace strata
