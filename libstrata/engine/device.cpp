#include "engine/device.h"

#include <algorithm>
#include <chrono>
#include <cstring>

#include "engine/failure.h"
#include "engine/os.h"

namespace strata {
namespace {

constexpr std::chrono::seconds kPatience{60};

// Calls a function of the table, whose last argument is the error.
void call(auto function, auto... arguments) {
  strata_error error{};
  if (const strata_status status = function(arguments..., &error); status != STRATA_OK) {
    error.message[sizeof error.message - 1] = 0;
    fail(status == STRATA_OUT_OF_MEMORY ? status : STRATA_BACKEND_FAILED, error.message);
  }
}

}  // namespace

Device::Device(const strata_backend& table) { adopt(table); }

Device::Device(const strata_device& device, const strata_host& host) : host_(host) {
  require(device.library, "a strata_device needs a library or a table");
  host_.device_index = device.index, host_.memory_limit = device.memory_limit;
  void* open = os::load_symbol(device.library, "strata_backend_open");
  strata_backend table{};
  call(reinterpret_cast<strata_backend_open_function*>(open), &host_, &table);
  adopt(table);
}

void Device::adopt(const strata_backend& table) {
  if (table.abi_version != STRATA_ABI_VERSION || table.size != sizeof table) {
    fail(STRATA_BACKEND_FAILED, "the backend has ABI version ", table.abi_version, " and a table of ",
         table.size, " bytes; this engine has version ", STRATA_ABI_VERSION, " and ", sizeof table);
  }
  table_ = table;
  const int for_memory =
      !!table.available + !!table.allocate + !!table.release + !!table.copy + !!table.record + !!table.wait;
  if (!table.close || !table.supports || !table.prepare || !table.launch || !table.discard ||
      for_memory % 6) {
    if (table.close) table.close(table.self);
    fail(STRATA_BACKEND_FAILED, "the backend's table lacks a function");
  }
}

Device::~Device() { table_.close(table_.self); }

void Device::describe(strata_device_info& info) const {
  info = {sizeof info, table_.flags, side() == kDevice ? available() : 0, {}};
  std::string(table_.name ? table_.name : "").copy(info.name, sizeof info.name - 1);
}

std::shared_ptr<void> Device::prepare(const strata_op* ops, size_t count) const {
  void* run = nullptr;
  call(table_.prepare, table_.self, ops, uint32_t(count), &run);
  return {run, [this](void* done) { table_.discard(table_.self, done); }};
}

void Device::launch(void* run, const strata_batch& batch) const {
  call(table_.launch, table_.self, run, &batch);
}

Memory Device::allocate(uint64_t bytes, uint32_t kind) const {
  if (bytes == 0) return {};
  const bool own = side() == kDevice;
  void* memory = own ? table_.allocate(table_.self, kind, bytes) : os::allocate(bytes);
  if (!memory)
    fail(STRATA_OUT_OF_MEMORY, "cannot allocate ", bytes, " bytes of ", own ? "device" : "host", " memory");
  return {static_cast<uint8_t*>(memory), [=, this](uint8_t* done) {
            own ? table_.release(table_.self, kind, done) : os::release(done, bytes);
          }};
}

Memory Device::zeros(uint64_t bytes) const {
  Memory memory = allocate(bytes);
  if (memory && side() == kDevice) {
    const std::vector<uint8_t> source(bytes);
    copy(STRATA_TO_DEVICE, memory.get(), source.data(), bytes);
    finish();
  }
  return memory;
}

void Device::copy(uint32_t direction, void* to, const void* from, uint64_t bytes, uint32_t queue) const {
  if (bytes == 0) return;
  if (side() == kHost) {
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

void Device::finish(uint32_t queue, const std::function<void()>& poll) const {
  if (side() == kHost) return;
  uint64_t event = 0;
  call(table_.record, table_.self, queue, &event);
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  for (int32_t reached = 0; !reached;) {
    if (std::chrono::steady_clock::now() > deadline) {
      fail(STRATA_BACKEND_FAILED, "the device did not finish its work in ", kPatience.count(), " seconds");
    }
    if (poll) poll();
    call(table_.wait, table_.self, event, poll ? 0u : 100'000u, &reached);
  }
}

void Device::drain(uint32_t queue) const {
  try {
    finish(queue);
  } catch (const Failure&) {
    // The caller has an earlier failure to report.
  }
}

Memory BlockPool::take() {
  if (budget_.used + bytes_ > budget_.limit) {
    fail(STRATA_OUT_OF_MEMORY, "the sequences' state would pass its limit of ", budget_.limit, " bytes");
  }
  Memory block;
  if (const std::lock_guard lock(mutex_); !spare_.empty()) {
    block = std::move(spare_.back());
    spare_.pop_back();
  }
  if (!block && !(block = device_.allocate(bytes_))) return {};
  budget_.used += bytes_;
  return {block.get(), [this, block](uint8_t*) mutable {
            budget_.used -= bytes_;
            const std::lock_guard lock(mutex_);
            if (spare_.size() < spare_limit_) spare_.push_back(std::move(block));
          }};
}

void BlockPool::keep_spare(size_t count) {
  const std::lock_guard lock(mutex_);
  spare_.reserve(count);  // so that dropping a block never allocates
  spare_.resize(std::min(spare_.size(), count));
  spare_limit_ = count;
}

}  // namespace strata
