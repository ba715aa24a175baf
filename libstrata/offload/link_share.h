// Which share of the decode rows' missing experts a device should read over its link, so that the link and
// the CPU finish together. It follows from what a byte has lately cost on either side.
#pragma once

#include <algorithm>
#include <cstdint>

namespace strata {

class LinkShare {
 public:
  // In bytes a second. Kernels read no faster than a plain copy.
  explicit LinkShare(double copy_rate) : copy_cost_(1 / copy_rate) {}

  float value() const { return std::min(kLargest, float(cpu_cost_ / (cpu_cost_ + link_cost_))); }

  // Each of these is about one layer's misses.
  void note_cpu(uint64_t bytes, double seconds) {
    if (bytes) follow(cpu_cost_, seconds / double(bytes));
    link_cost_ = std::max(link_cost_ * (1 - kForgetting), copy_cost_);
  }
  void note_link(uint64_t bytes, double seconds) { follow(link_cost_, seconds / double(bytes)); }
  // The host cannot look while it computes, so of a link that ends first it knows only this.
  void note_link_within(uint64_t bytes, double seconds) {
    follow(link_cost_, std::min(link_cost_, seconds / double(bytes)));
  }

 private:
  static constexpr float kLargest = 0.8f;      // the CPU keeps one of five misses, and so stays measured
  static constexpr double kStep = 0.02;        // about one token's layers make an estimate
  static constexpr double kLongestStall = 3;   // that counts, in times the estimate
  static constexpr double kForgetting = 5e-4;  // so that a link that was slow for a while is tried again

  static void follow(double& cost, double sample) {
    cost += kStep * (std::min(sample, kLongestStall * cost) - cost);
  }

  // In seconds a byte.
  double copy_cost_, link_cost_ = copy_cost_, cpu_cost_ = copy_cost_ / 2;
};

}  // namespace strata
