// The stand-in runtime's memory.
#if defined(__linux__)
#include <sys/mman.h>
#endif

#include <map>

#include "base/os.h"
#include "simt.h"
#include "strata.h"

namespace simt {
namespace {

constexpr size_t kVideoBytes = size_t(8) << 30;
constexpr std::align_val_t kAlignment{256};

struct Block {
  Place place;
  size_t bytes;
  void* on_gpu;
};

std::mutex mutex;
std::map<const void*, Block, std::greater<>> blocks;
size_t video_bytes, pinned_bytes, most_pinned = SIZE_MAX;

size_t& total_of(Place place) { return place == Place::kDevice ? video_bytes : pinned_bytes; }

hipError_t add(void* memory, Block block) {
  const std::lock_guard lock(mutex);
  if (total_of(block.place) + block.bytes > (block.place == Place::kDevice ? kVideoBytes : most_pinned))
    return hipErrorOutOfMemory;
  total_of(block.place) += block.bytes;
  blocks[memory] = block;
  return hipSuccess;
}

hipError_t allocate(void** memory, size_t bytes, Place place) {
  const auto inside = enter_driver();
  void* fresh = operator new(bytes, kAlignment, std::nothrow);
  if (!fresh || add(fresh, {place, bytes, fresh})) {
    operator delete(fresh, kAlignment);
    return hipErrorOutOfMemory;
  }
  *memory = std::memset(fresh, 0xff, std::min<size_t>(bytes, 4 << 20));
  return hipSuccess;
}

// Of the same pages. Null if there can be none.
void* second_view([[maybe_unused]] void* memory, [[maybe_unused]] size_t bytes) {
#if defined(__linux__)
  if (void* view = mremap(memory, 0, bytes, MREMAP_MAYMOVE); view != MAP_FAILED) return view;
#endif
  return nullptr;
}

}  // namespace

Place place_of(const void* memory) {
  const std::lock_guard lock(mutex);
  const auto found = blocks.lower_bound(memory);
  const bool inside =
      found != blocks.end() && uintptr_t(memory) - uintptr_t(found->first) < found->second.bytes;
  return inside ? found->second.place : Place::kPageable;
}

}  // namespace simt

using simt::Place;

// As on Windows and WSL2. 0 lifts it.
extern "C" STRATA_API void strata_simt_cap_pins(int bytes) {
  const std::lock_guard lock(simt::mutex);
  simt::most_pinned = bytes ? simt::pinned_bytes + bytes : SIZE_MAX;
}

// What another library in the process may do at any time.
extern "C" STRATA_API void strata_simt_allocate_and_free() {
  void* memory = nullptr;
  if (hipMalloc(&memory, 1) == hipSuccess) hipFree(memory);
}

hipError_t hipMalloc(void** memory, size_t bytes) { return simt::allocate(memory, bytes, Place::kDevice); }
hipError_t hipHostMalloc(void** memory, size_t bytes, int) {
  return simt::allocate(memory, bytes, Place::kMapped);
}

hipError_t hipFree(void* memory) {
  const auto alone = simt::take_driver();
  simt::await_idle_gpus();
  const std::lock_guard lock(simt::mutex);
  const simt::Block block = simt::blocks.at(memory);
  simt::blocks.erase(memory);
  simt::total_of(block.place) -= block.bytes;
  if (block.place != Place::kRegistered) operator delete(memory, simt::kAlignment);
  if (block.on_gpu != memory) strata::os::release(block.on_gpu, block.bytes);
  return hipSuccess;
}

hipError_t hipHostRegister(void* memory, size_t bytes, unsigned) {
  const auto inside = simt::enter_driver();
  if (simt::current_gpu() == 0)
    simt::fail("a Radeon was given a file's pages, which the system may take back");
  if (simt::faults & simt::kReadOnlyPins) return hipErrorNotSupported;
  void* on_gpu = memory;
  if (simt::faults & simt::kPinnedReads) {
    on_gpu = strata::os::allocate(bytes);
  } else if (simt::faults & simt::kOneAddress) {
    on_gpu = simt::second_view(memory, bytes);
  }
  if (!on_gpu) simt::fail("only a shared mapping can have a second address here");
  const hipError_t result = simt::add(memory, {Place::kRegistered, bytes, on_gpu});
  if (result != hipSuccess && on_gpu != memory) strata::os::release(on_gpu, bytes);
  return result;
}

hipError_t hipHostGetDevicePointer(void** on_gpu, void* memory, int) {
  const std::lock_guard lock(simt::mutex);
  *on_gpu = simt::blocks.at(memory).on_gpu;
  return hipSuccess;
}

hipError_t hipMemGetInfo(size_t* free, size_t* total) {
  const std::lock_guard lock(simt::mutex);
  *total = simt::kVideoBytes;
  *free = simt::kVideoBytes - simt::video_bytes;
  return hipSuccess;
}
