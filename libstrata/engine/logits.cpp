#include "engine/logits.h"

#include <algorithm>
#include <bit>

#include "base/failure.h"

namespace strata {
namespace {

void require_finite(std::span<const float> values) {
  uint32_t carries = 0;  // an exponent of all ones carries into the sign bit; written so as to vectorise
  for (float value : values) carries |= (std::bit_cast<uint32_t>(value) & 0x7f800000) + 0x00800000;
  if (carries >> 31)
    fail(STRATA_BACKEND_FAILED,
         "the model computed a logit that is not a finite number; its weights may be damaged");
}

}  // namespace

const float* Logits::all() const {
  if (device) {
    device->copy(STRATA_TO_HOST, on_host, on_device, width * sizeof(float));
    device->finish();
  }
  return on_host;
}

LogitCollector::LogitCollector(const Placement& placement, const Binding& binding, Pass pass,
                               std::span<const Slice> slices, std::vector<float>& kept)
    : result_(binding.results[pass]),
      device_(placement.sides[result_.side]),
      host_(binding.host),
      by_shortlist_(result_.shortlist.width && slices.size() == 1) {
  if (slices.size() == 1) return;
  size_t outputs = 0;
  for (const Slice& slice : slices) outputs += slice[kHost].outputs;
  kept.resize(outputs * result_.logits.width);
  kept_ = kept.data();
}

void LogitCollector::add(const Slice& slice) {
  const auto& [side, all, shortlist] = result_;
  for (size_t i = 0; i < slice[kHost].outputs; ++i) {
    Logits row{host_[all.buffer] + i * all.stride + all.offset, all.width};
    if (by_shortlist_) {
      row.device = device_;
      row.on_device = all.data + i * all.stride;
      row.shortlist = host_[shortlist.buffer] + i * shortlist.stride;
      require_finite({row.shortlist, shortlist.width});
    } else {
      require_finite({row.on_host, row.width});
    }
    if (kept_) {
      float* const copy = kept_ + rows.size() * row.width;
      std::copy_n(row.on_host, row.width, copy);
      row.on_host = copy;
    }
    rows.push_back(row);
  }
}

}  // namespace strata
