#include "simt.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <mutex>

#include "strata.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

extern "C" STRATA_API void strata_simt_break(int faults) { simt::faults = faults; }
extern "C" STRATA_API int64_t strata_simt_observed(int what) { return simt::observed[what].exchange(0); }

// On Windows, its callers save the further registers that the convention there keeps.
extern "C" [[gnu::sysv_abi]] void simt_swap(void** save, void* resume);
asm(".pushsection .text\nsimt_swap:\n"
    ".irp r,rbx,rbp,r12,r13,r14,r15\npush %\\r\n.endr\nmov %rsp,(%rdi)\nmov %rsi,%rsp\n"
    ".irp r,r15,r14,r13,r12,rbp,rbx\npop %\\r\n.endr\npop %rax\njmp *%rax\n.popsection");

namespace simt {
namespace {

enum State { kAtWave, kAtTeam, kAtBlock, kDone };

struct Lane {
  void* stack_pointer;
  State state;
  int turn, team_turn;
  alignas(64) char stack[32768 + 64];
};

std::mutex turn;
Lane lanes[1024];
void* scheduler;
const std::function<void()>* body;
bool backwards;
uint64_t first_look;  // at the clock, by the running kernel
constexpr size_t kGuard = 256;
alignas(64) uint8_t shared[(227 << 10) + kGuard];

void park(State state) {
  lanes[threadIdx.x].state = state;
  simt_swap(&lanes[threadIdx.x].stack_pointer, scheduler);
}

void entry() {
  (*body)();
  park(kDone);
}

// Runs a wave until it ends, or meets a barrier or a matrix instruction. Returns whether it has ended.
bool run_wave(Lane* wave) {
  auto count = [&](State state) {
    return std::count_if(wave, wave + 32, [&](Lane& lane) { return lane.state == state; });
  };
  do {
    for (int i = 0; i < 32; ++i) {
      threadIdx.x = wave - lanes + (backwards ? 31 - i : i);
      if (lanes[threadIdx.x].state != kDone) simt_swap(&scheduler, lanes[threadIdx.x].stack_pointer);
    }
    if (count(kAtWave) % 32 || count(kAtTeam) % 32 || count(kAtBlock) % 32)
      fail("lanes diverge at a shuffle or a barrier");
  } while (wave->state == kAtWave);
  return wave->state == kDone;
}

void run_block(size_t shared_bytes) {
  std::memset(shared, 0xff, shared_bytes + kGuard);
  for (Lane* lane = lanes; lane < lanes + blockDim.x; ++lane) {
    void** top = reinterpret_cast<void**>(lane->stack + sizeof lane->stack) - 4;  // Windows' shadow space
    top[-1] = nullptr;
    top[-2] = reinterpret_cast<void*>(entry);
    lane->stack_pointer = top - 8;
    lane->state = kAtBlock;
    lane->turn = lane->team_turn = 0;
  }
  backwards = !backwards;
  for (unsigned ended = 0; ended < blockDim.x;) {
    ended = 0;
    for (unsigned i = 0, teams = (blockDim.x + warpSize - 1) / warpSize; i < teams; ++i) {
      Lane *const team = lanes + (backwards ? teams - 1 - i : i) * warpSize, *const end =
                                                                                 std::min(team + warpSize,
                                                                                          lanes + blockDim.x);
      do {
        for (Lane* wave = team; wave < end; wave += 32) ended += 32 * run_wave(wave);
        if ((team->state == kAtTeam) != (team + warpSize == end && end[-1].state == kAtTeam))
          fail("half a wave meets a matrix instruction");
      } while (team->state == kAtTeam);
    }
    if (ended % blockDim.x) fail("a wave ended while others wait at a barrier");
  }
  if (std::count(shared + shared_bytes, shared + shared_bytes + kGuard, 0xff) != kGuard)
    fail("a write passed the end of shared memory");
}

}  // namespace

int faults = 0;
std::atomic<int64_t> observed[kObservations];

uint64_t clock() {
  constexpr uint64_t kSecond = 100'000'000;
  const uint64_t now = std::chrono::steady_clock::now().time_since_epoch() / std::chrono::nanoseconds(10);
  if (!first_look) first_look = now;
  observed[kLongestWaitMs] = std::max<int64_t>(observed[kLongestWaitMs], (now - first_look) * 1000 / kSecond);
  return now;
}

void fail(const char* why) {
  std::fprintf(stderr, "simt: %s, in block (%u, %u, %u)\n", why, blockIdx.x, blockIdx.y, blockIdx.z);
  std::abort();
}

uint8_t* shared_memory() { return shared; }

void barrier() { park(kAtBlock); }

// The slots alternate, so one stop is enough.
const uint32_t* exchange(uint32_t value) {
  static uint32_t slots[2][1024];
  uint32_t* row = slots[lanes[threadIdx.x].turn ^= 1];
  row[threadIdx.x] = value;
  park(kAtWave);
  return row + threadIdx.x / 32 * 32;
}

const Operands* exchange(const Operands& own) {
  static Operands slots[2][warpSize];
  Operands* row = slots[lanes[threadIdx.x].team_turn ^= 1];
  row[threadIdx.x % warpSize] = own;
  park(kAtTeam);
  return row;
}

void run(dim3 grid, dim3 block, size_t shared_bytes, const std::function<void()>& kernel) {
  if (block.x % 32 || block.x > 1024 || grid.y > 65535 || grid.z > 65535 ||
      shared_bytes > sizeof shared - kGuard)
    fail("a launch is out of bounds");
  const std::lock_guard lock(turn);
  body = &kernel;
  first_look = 0;
  gridDim = grid;
  blockDim = block;
  for (size_t i = 0; i < size_t(grid.x) * grid.y * grid.z; ++i) {
    blockIdx = dim3(i % grid.x, i / grid.x % grid.y, i / grid.x / grid.y);
    run_block(shared_bytes);
  }
}

}  // namespace simt
