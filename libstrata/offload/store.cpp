#include "offload/store.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "base/failure.h"
#include "base/machine.h"
#include "base/os.h"
#include "base/pool.h"
#include "program/ops.h"

namespace strata {
namespace {

// Where pinned memory is capped, as on Windows and WSL2, this much is left for the steps' own buffers.
constexpr uint64_t kPinHeadroom = 256 << 20;
// The pinned copies leave an eighth of RAM to the system's cache of files, through which all others come.
constexpr uint64_t kFileShare = 8;

uint64_t slot_bytes_of(const strata_op& op) {
  uint64_t bytes = 0;
  for (int i = 0; i < kMatrices; ++i) bytes += aligned(matrix_bytes(op.weights[i]));
  return bytes;
}

std::vector<uint64_t> slot_sizes(std::span<strata_op* const> ops) {
  std::vector<uint64_t> sizes;
  for (const strata_op* op : ops) sizes.insert(sizes.end(), op->weights[0].count, slot_bytes_of(*op));
  return sizes;
}

}  // namespace

ExpertStore::ExpertStore(std::span<strata_op* const> ops, const Program& program, Room room,
                         const Device& device, const strata_host& host)
    : program_(program), host_(host), cache_(slot_sizes(ops)), ram_(room.ram) {
  for (const strata_op* op : ops) {
    Layer& layer =
        layers_.emplace_back(Layer{*op, count(), op->weights[0].count, {}, slot_bytes_of(*op), {}});
    layer.op.weights[kMatrices] = program.ops()[op->index].weights[kMatrices];  // the host's copy
    for (int i = 0; i < kMatrices; ++i) layer.bytes[i] = matrix_bytes(op->weights[i]);
    layer_numbers_.insert(layer_numbers_.end(), layer.count, uint32_t(layers_.size() - 1));
    bytes_ += layer.count * layer.slot_bytes;
  }
  states_.resize(count());
  listed_.resize(count());
  table_.resize(kMatrices * count());
  if (device.can_pin() && bytes_ > room.device) pin(device, room);
}

Uploader::Source ExpertStore::source(uint32_t expert, int matrix) const {
  const Layer& layer = layer_of(expert);
  if (const uint8_t* slot = slot_of(expert)) return {slot + layer.offset_in_slot(matrix), nullptr, true};
  return {layer.matrix(expert, matrix), program_.file_of(layer.op.weights[matrix]), is_pinned()};
}

// In order, and apart. There are none unless every matrix can be pinned.
std::vector<FileRange> ExpertStore::ranges_to_pin() const {
  std::vector<FileRange> tensors, merged;
  for (const Layer& layer : layers_) {
    for (int i = 0; i < kMatrices; ++i) {
      const strata_weight& weight = layer.op.weights[i];
      const uint8_t* begin = layer.matrix(layer.first, i);
      // Constants lie in the heap, among memory that is not ours to pin.
      if (weight.file == kNoFile) return {};
      // A GPU expects each matrix to be as aligned as one in a packed tensor.
      if (reinterpret_cast<uintptr_t>(begin) % 16 || (weight.stride - layer.bytes[i]) % 16) return {};
      const auto pages =
          os::whole_pages(begin, layer.matrix(layer.first + layer.count - 1, i) + layer.bytes[i]);
      tensors.push_back({pages.first, pages.second, program_.file_of(weight)});
    }
  }
  std::ranges::sort(tensors, {}, &FileRange::begin);
  for (const FileRange& range : tensors) {
    if (merged.empty() || range.begin >= merged.back().end) merged.push_back(range);
    merged.back().end = std::max(merged.back().end, range.end);
  }
  return merged;
}

void ExpertStore::pin(const Device& device, const Room& room) {
  const std::vector<FileRange> ranges = ranges_to_pin();
  if (ranges.empty()) return;
  const Memory headroom = device.try_allocate(std::min(kPinHeadroom, bytes_), STRATA_MAPPED_MEMORY);
  if (bytes_ <= std::min(room.ram, room.pinned)) {
    if (!headroom || !pin_all(ranges, device)) pinning_ = STRATA_PIN_REFUSED;
    return;
  }
  if (!headroom) return;
  const uint64_t ram = std::min(room.ram, os::free_memory());
  cache_.allocate(device, std::min({ram - ram / kFileShare, room.pinned, bytes_ - room.device}));
  ram_ -= cache_.bytes();
  if (cache_.bytes()) pinning_ = STRATA_PINNED_IN_PART;
}

bool ExpertStore::pin_all(std::span<const FileRange> ranges, const Device& device) {
  pins_ = pin_in_place(ranges, device, host_);
  const bool copies = pins_.empty();
  if (copies) pins_ = pin_as_copy(ranges, device, host_);
  if (pins_.empty()) return false;
  pinning_ = copies ? STRATA_PINNED_AS_COPY : STRATA_PINNED_IN_PLACE;
  for (Layer& layer : layers_) {
    for (int i = 0; i < kMatrices; ++i) {
      const uint8_t* begin = layer.matrix(layer.first, i);
      const size_t range =
          std::ranges::upper_bound(ranges, begin, {}, &FileRange::begin) - ranges.begin() - 1;
      layer.pinned[i] = pins_[range].get() + (begin - ranges[range].begin);
      if (copies) layer.op.weights[i].data = layer.pinned[i];  // so that RAM need not hold the file as well
    }
  }
  return true;
}

void ExpertStore::fill_slots(std::span<const uint32_t> experts) {
  std::atomic<bool> readable = true;
  parallel(host_, uint32_t(kMatrices * experts.size()), [&](uint32_t task) {
    const uint32_t expert = experts[task / kMatrices];
    const int i = task % kMatrices;
    const Layer& layer = layer_of(expert);
    const os::MappedFile& file = *program_.file_of(layer.op.weights[i]);
    uint8_t* const to = cache_.find(expert) + layer.offset_in_slot(i);
    if (file.read(layer.matrix(expert, i) - file.data.get(), layer.bytes[i], to)) readable = false;
  });
  for (uint32_t expert : experts) readable ? unmap(expert) : cache_.forget(expert);
  if (!readable) fail(STRATA_BAD_MODEL, "an expert cannot be read from its file");
}

void ExpertStore::use(std::span<const uint32_t> experts) {
  if (!cache_.bytes()) return;
  std::vector<uint32_t> admitted;
  admitted.reserve(experts.size());  // so that no failure leaves a slot unfilled
  for (uint32_t expert : experts) {
    if (cache_.use(expert)) admitted.push_back(expert);
  }
  fill_slots(admitted);
}

void ExpertStore::set_on_device(uint32_t expert, bool on_device) {
  cache_.set_on_device(expert, on_device);
  if (on_device) unmap(expert);
}

void ExpertStore::load(uint32_t expert) {
  for (int i = 0; i < kMatrices; ++i) table_[kMatrices * expert + i] = source(expert, i).data;
  if (!is_pinned() && !slot_of(expert)) map(expert);
}

void ExpertStore::map(uint32_t expert) {
  if (states_[expert] == kPreloaded) {  // that may be long ago, so it is checked again
    states_[expert] = kAbsent;
    loaded_bytes_ -= layer_of(expert).slot_bytes;
  }
  if (states_[expert] != kAbsent) {
    states_[expert] = kUsedAgain;
    return;
  }
  const Layer& layer = layer_of(expert);
  while (loaded_bytes_ + layer.slot_bytes > ram_ && !loaded_.empty()) {  // a second chance for those in use
    const uint32_t oldest = loaded_.front();
    loaded_.pop_front();
    if (states_[oldest] == kUsedAgain) {
      states_[oldest] = kLoaded;
      loaded_.push_back(oldest);
    } else {
      unmap(oldest);
      listed_[oldest] = false;
    }
  }
  if (!read(expert)) fail(STRATA_BAD_MODEL, "an expert cannot be read from its file");
  note_loaded(expert, kLoaded);
}

void ExpertStore::preload(std::vector<uint32_t> experts) {
  if (is_pinned()) return;
  std::vector<uint32_t> admitted;
  for (uint32_t expert : experts) {
    if (cache_.take_free_slot(expert)) admitted.push_back(expert);
  }
  fill_slots(admitted);
  std::erase_if(experts, [&](uint32_t expert) { return slot_of(expert); });
  uint64_t bytes = loaded_bytes_;
  std::erase_if(experts, [&](uint32_t expert) { return (bytes += layer_of(expert).slot_bytes) > ram_; });
  std::atomic<bool> readable = true;
  parallel(host_, uint32_t(experts.size()), [&](uint32_t i) {
    if (!read(experts[i])) readable = false;
  });
  if (!readable) fail(STRATA_BAD_MODEL, "an expert cannot be read from its file");
  for (uint32_t expert : experts) note_loaded(expert, kPreloaded);
}

bool ExpertStore::read(uint32_t expert) const {
  const Layer& layer = layer_of(expert);
  for (int i = 0; i < kMatrices; ++i) os::expect_pages(layer.matrix(expert, i), layer.bytes[i]);
  for (int i = 0; i < kMatrices; ++i) {
    if (!os::load_pages(layer.matrix(expert, i), layer.bytes[i])) return false;
  }
  return true;
}

void ExpertStore::note_loaded(uint32_t expert, State state) {
  if (!std::exchange(listed_[expert], true)) loaded_.push_back(expert);
  states_[expert] = state;
  loaded_bytes_ += layer_of(expert).slot_bytes;
}

void ExpertStore::unmap(uint32_t expert) {
  if (std::exchange(states_[expert], kAbsent) == kAbsent) return;
  const Layer& layer = layer_of(expert);
  loaded_bytes_ -= layer.slot_bytes;
  for (int i = 0; i < kMatrices; ++i) {
    if (layer.op.weights[i].file != kNoFile) os::drop_pages(layer.matrix(expert, i), layer.bytes[i]);
  }
}

}  // namespace strata
