// Runs a grid on one CPU thread, with a coroutine for each CUDA thread. Blocks and warps run in a
// shuffled order, and each warp as far ahead of the others as the barriers allow.
#include <ucontext.h>

#include <algorithm>
#include <cassert>
#include <numeric>
#include <random>
#include <vector>

#include "cuda_runtime.h"

dim3 threadIdx, blockIdx;

namespace {

constexpr uint32_t kLanes = 32, kMaxThreads = 256;

enum class Stop { kShuffle, kBarrier, kExit };

struct Thread {
  void* registers[5];
  Stop stop;
  uint32_t offered, partner, received;
  bool started;
  alignas(16) char stack[64 << 10];
};

Thread threads[kMaxThreads];
void* scheduler[5];
const std::function<void()>* current_kernel;

// swapcontext makes a system call at each switch, and AddressSanitizer does not support it.
#define RAW __attribute__((noinline, no_sanitize("address")))

RAW void jump(void** to) { __builtin_longjmp(to, 1); }

RAW void pause_at(Stop stop) {
  Thread& self = threads[threadIdx.x];
  self.stop = stop;
  if (!__builtin_setjmp(self.registers)) jump(scheduler);
}

void thread_main() {
  for (;;) {
    (*current_kernel)();
    pause_at(Stop::kExit);
  }
}

RAW void start(Thread& thread) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {thread.stack, 0, sizeof thread.stack};
  makecontext(&context, thread_main, 0);
  thread.started = true;
  setcontext(&context);
}

RAW void resume(uint32_t index) {
  threadIdx.x = index;
  if (__builtin_setjmp(scheduler)) return;
  if (!threads[index].started) start(threads[index]);
  jump(threads[index].registers);
}

// Runs a warp to the next barrier or to its end.
Stop run_warp(uint32_t warp) {
  Thread* lanes = threads + warp * kLanes;
  for (;;) {
    for (uint32_t lane = 0; lane < kLanes; ++lane) {
      resume(warp * kLanes + lane);
      assert(lanes[lane].stop == lanes[0].stop && "the warp diverged at a shuffle or a barrier");
    }
    if (lanes[0].stop != Stop::kShuffle) return lanes[0].stop;
    for (uint32_t lane = 0; lane < kLanes; ++lane) {
      lanes[lane].received = lanes[lanes[lane].partner].offered;
    }
  }
}

std::vector<uint32_t> shuffled(uint32_t count) {
  static std::minstd_rand random;
  std::vector<uint32_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random);
  return order;
}

}  // namespace

void __syncthreads() { pause_at(Stop::kBarrier); }

uint32_t __shfl_sync(uint32_t mask, uint32_t value, uint32_t lane) {
  assert(mask == 0xFFFFFFFF && lane < kLanes);
  Thread& self = threads[threadIdx.x];
  self.offered = value;
  self.partner = lane;
  pause_at(Stop::kShuffle);
  return self.received;
}

uint32_t __shfl_xor_sync(uint32_t mask, uint32_t value, uint32_t lane_mask) {
  return __shfl_sync(mask, value, threadIdx.x % kLanes ^ lane_mask);
}

void run_grid(uint32_t blocks, uint32_t block_size, const std::function<void()>& kernel) {
  assert(block_size <= kMaxThreads && block_size % kLanes == 0);
  current_kernel = &kernel;
  const uint32_t warps = block_size / kLanes;
  for (uint32_t block : shuffled(blocks)) {
    blockIdx.x = block;
    for (uint32_t waiting = warps; waiting != 0;) {
      waiting = 0;
      for (uint32_t warp : shuffled(warps)) waiting += run_warp(warp) == Stop::kBarrier;
      assert((waiting == 0 || waiting == warps) && "only some warps reached a barrier");
    }
  }
}
