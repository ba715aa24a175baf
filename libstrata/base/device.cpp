#include "base/device.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <utility>

#include "base/failure.h"
#include "base/os.h"

namespace strata {
namespace {

constexpr std::chrono::seconds kPatience{60};
constexpr int kPollsBetweenWaits = 32;  // asking the driver takes far longer than a look at memory

// Calls a function of the table, whose last argument is the error.
void call(auto function, auto... arguments) {
  strata_error error{};
  if (const strata_status status = function(arguments..., &error); status != STRATA_OK) {
    error.message[sizeof error.message - 1] = 0;
    fail(status == STRATA_OUT_OF_MEMORY ? status : STRATA_BACKEND_FAILED, error.message);
  }
}

}  // namespace

Device::Device(const strata_backend& table, bool closes) : closes_(closes) { adopt(table); }

Device::Device(const strata_device& device, const strata_host& host) : host_(host) {
  require(device.library, "a strata_device needs a library or a table");
  host_.device_index = device.index;
  host_.memory_limit = device.memory_limit;
  host_.dequantize = strata_dequantize;
  host_.options = device.options;
  void* open = os::load_symbol(device.library, "strata_backend_open");
  static_assert(sizeof(strata_backend) <= STRATA_TABLE_ROOM);
  struct {
    strata_backend table;
    char room[STRATA_TABLE_ROOM - sizeof(strata_backend)];
  } filled{};
  call(reinterpret_cast<decltype(&strata_backend_open)>(open), &host_, &filled.table);
  adopt(filled.table);
}

void Device::adopt(const strata_backend& given) {
  if (given.abi_version >> 16 != STRATA_ABI_MAJOR) {
    fail(STRATA_BACKEND_FAILED, "the backend was built for ABI version ", abi_name(given.abi_version),
         ", and this engine has version ", abi_name(STRATA_ABI_VERSION));
  }
  std::memcpy(&table_, &given, std::min<size_t>(given.size / 8 * 8, sizeof table_));
  const strata_backend& table = table_;
  const int for_memory =
      !!table.available + !!table.allocate + !!table.release + !!table.copy + !!table.record + !!table.wait;
  if (!table.close || !table.supports || !table.prepare || !table.launch || !table.discard ||
      for_memory % 6 || !table.pin != !table.unpin) {
    if (table.close && closes_) table.close(table.self);
    fail(STRATA_BACKEND_FAILED, "the backend's table lacks a function");
  }
}

Device::~Device() {
  if (closes_) table_.close(table_.self);
}

strata_device_info Device::describe() const {
  strata_device_info info{
      sizeof info,        table_.flags,      has_memory() ? available() : 0, {},
      table_.total_bytes, table_.used_bytes, table_.display_bytes,           table_.pinnable_bytes};
  std::string(table_.name ? table_.name : "").copy(info.name, sizeof info.name - 1);
  return info;
}

// A backend does not say how much it lacks, so each further attempt frees twice as much.
void Device::with_room(auto attempt) const {
  for (uint64_t bytes = 1;; bytes = std::max<uint64_t>(2 * bytes, 1 << 16)) {
    try {
      return attempt();
    } catch (const Failure& failure) {
      if (failure.status != STRATA_OUT_OF_MEMORY || !reclaim || !reclaim(bytes)) throw;
    }
  }
}

std::shared_ptr<void> Device::prepare(const strata_op* ops, size_t count) const {
  void* run = nullptr;
  with_room([&] { call(table_.prepare, table_.self, ops, uint32_t(count), &run); });
  return {run, [this](void* done) { table_.discard(table_.self, done); }};
}

std::vector<strata_op_needs> Device::measure(std::span<const strata_op> ops, uint32_t rows,
                                             uint32_t outputs) const {
  if (!has_memory() || !table_.measure) return {};
  std::vector<strata_op_needs> needs(ops.size());
  call(table_.measure, table_.self, ops.data(), uint32_t(ops.size()), rows, outputs, needs.data());
  return needs;
}

void Device::pick(const strata_pick* picks, uint32_t count) const {
  call(table_.pick, table_.self, picks, count);
}

void Device::reserve(void* run, const strata_batch& batch) const {
  if (table_.reserve) with_room([&] { call(table_.reserve, table_.self, run, &batch); });
}

void Device::launch(void* run, const strata_batch& batch) const {
  const std::lock_guard lock(launching_);
  call(table_.launch, table_.self, run, &batch);
}

Memory Device::try_allocate(uint64_t bytes, uint32_t kind) const {
  const bool own = has_memory();
  void* memory = bytes == 0 ? nullptr : own ? table_.allocate(table_.self, kind, bytes) : os::allocate(bytes);
  if (!memory) return {};
  return {static_cast<uint8_t*>(memory), [=, this](uint8_t* done) {
            own ? table_.release(table_.self, kind, done) : os::release(done, bytes);
          }};
}

Memory Device::allocate(uint64_t bytes, uint32_t kind) const {
  const bool on_device = has_memory() && kind == STRATA_DEVICE_MEMORY;
  Memory memory;
  while (bytes && !(memory = try_allocate(bytes, kind))) {
    if (!on_device || !reclaim || !reclaim(bytes - std::min(bytes - 1, available()))) {
      fail(STRATA_OUT_OF_MEMORY, "cannot allocate ", bytes, " bytes of ", on_device ? "device" : "host",
           " memory");
    }
  }
  return memory;
}

std::shared_ptr<const uint8_t> Device::pin(const uint8_t* memory, uint64_t bytes) const {
  const void* pinned = table_.pin ? table_.pin(table_.self, memory, bytes) : nullptr;
  if (!pinned) return {};
  return {static_cast<const uint8_t*>(pinned),
          [=, this](const uint8_t*) { table_.unpin(table_.self, memory); }};
}

Memory Device::zeros(uint64_t bytes) const {
  Memory memory = allocate(bytes);
  if (memory && has_memory()) {
    const std::vector<uint8_t> source(bytes);
    copy(STRATA_TO_DEVICE, memory.get(), source.data(), bytes);
    finish();
  }
  return memory;
}

void Device::copy(uint32_t direction, void* to, const void* from, uint64_t bytes, uint32_t queue) const {
  if (bytes == 0) return;
  if (!has_memory()) {
    std::memcpy(to, from, bytes);
  } else {
    try {
      call(table_.copy, table_.self, queue, direction, to, from, bytes);
    } catch (const Failure&) {
      drain(queue);  // the caller is about to free what earlier copies use
      throw;
    }
  }
}

void Device::finish(uint32_t queue, const Poll& poll) const {
  if (has_memory()) Event(*this, queue).wait(poll);
}

void Device::drain(uint32_t queue) const {
  try {
    finish(queue);
  } catch (const Failure&) {
    // The caller has an earlier failure to report.
  }
}

Event::Event(const Device& device, uint32_t queue) : table_(device.table_) {
  call(table_.record, table_.self, queue, &id_);
}

Event::~Event() {
  try {
    wait();
  } catch (const Failure&) {
    // Nobody asked for the outcome.
  }
}

bool Event::reached(uint32_t timeout_us) {
  if (std::exchange(spent_, true)) return true;
  int32_t reached = 0;
  call(table_.wait, table_.self, id_, timeout_us, &reached);
  return spent_ = reached;
}

void Event::wait(const Poll& poll) {
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  while (!reached(poll ? 0 : 100'000)) {
    if (std::chrono::steady_clock::now() > deadline) {
      spent_ = true;
      fail(STRATA_BACKEND_FAILED, "the device did not finish its work in ", kPatience.count(), " seconds");
    }
    for (int turn = 0; poll && turn < kPollsBetweenWaits; ++turn) {
      poll();
      os::relax();
    }
  }
}

}  // namespace strata
