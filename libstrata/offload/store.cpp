#include "offload/store.h"

#include <algorithm>
#include <atomic>

#include "base/failure.h"
#include "base/os.h"
#include "base/pool.h"
#include "program/ops.h"

namespace strata {

ExpertStore::ExpertStore(std::span<strata_op* const> ops, const Program& program, uint64_t ram)
    : program_(program), ram_(ram) {
  for (const strata_op* op : ops) {
    Layer& layer = layers_.emplace_back(Layer{*op, count(), op->weights[0].count, {}, 0, {}});
    for (int i = 0; i < kMatrices; ++i)
      layer.slot_bytes += aligned(layer.bytes[i] = matrix_bytes(op->weights[i]));
    layer_numbers_.insert(layer_numbers_.end(), layer.count, uint32_t(layers_.size() - 1));
    bytes_ += layer.count * layer.slot_bytes;
  }
}

Uploader::Source ExpertStore::source(uint32_t expert, int matrix) const {
  const Layer& layer = layer_of(expert);
  return {layer.matrix(expert, matrix), program_.file_of(layer.op.weights[matrix]), is_pinned()};
}

void ExpertStore::pin(const Device& device, const strata_host& host) {
  if (bytes_ > ram_) return;
  using Range = std::pair<const uint8_t*, const uint8_t*>;
  std::vector<Range> tensors, merged;
  for (const Layer& layer : layers_) {
    for (int i = 0; i < kMatrices; ++i) {
      const uint8_t* begin = layer.matrix(layer.first, i);
      // Constants lie in the heap, among memory that is not ours to pin.
      if (layer.op.weights[i].file == kNoFile) return;
      // A GPU expects each matrix to be as aligned as one in a packed tensor.
      if (reinterpret_cast<uintptr_t>(begin) % 16 || (layer.op.weights[i].stride - layer.bytes[i]) % 16)
        return;
      tensors.push_back(
          os::whole_pages(begin, layer.matrix(layer.first + layer.count - 1, i) + layer.bytes[i]));
    }
  }
  std::ranges::sort(tensors);
  for (const Range& range : tensors) {
    if (merged.empty() || range.first >= merged.back().second) merged.push_back(range);
    merged.back().second = std::max(merged.back().second, range.second);
  }
  std::atomic<bool> readable = true;
  parallel(host, uint32_t(tensors.size()), [&](uint32_t i) {
    if (!os::load_pages(tensors[i].first, tensors[i].second - tensors[i].first)) readable = false;
  });
  if (!readable) fail(STRATA_BAD_MODEL, "an expert cannot be read from its file");
  for (const auto& [begin, end] : merged) {
    if (!pins_.emplace_back(device.pin(begin, end - begin))) return pins_.clear();
  }
  for (Layer& layer : layers_) {
    for (int i = 0; i < kMatrices; ++i) {
      const uint8_t* begin = layer.matrix(layer.first, i);
      const size_t range = std::ranges::upper_bound(merged, begin, {}, &Range::first) - merged.begin() - 1;
      layer.pinned[i] = pins_[range].get() + (begin - merged[range].first);
    }
  }
}

bool ExpertStore::read(uint32_t expert) const {
  const Layer& layer = layer_of(expert);
  for (int i = 0; i < kMatrices; ++i) os::expect_pages(layer.matrix(expert, i), layer.bytes[i]);
  return map(expert);
}

bool ExpertStore::map(uint32_t expert) const {
  const Layer& layer = layer_of(expert);
  for (int i = 0; i < kMatrices; ++i) {
    if (!os::load_pages(layer.matrix(expert, i), layer.bytes[i])) return false;
  }
  return true;
}

void ExpertStore::drop(uint32_t expert) const {
  for (int i = 0; i < kMatrices; ++i) {
    const Uploader::Source from = source(expert, i);
    if (from.file) from.file->drop(from.data - from.file->data.get(), layer_of(expert).bytes[i]);
  }
}

}  // namespace strata
