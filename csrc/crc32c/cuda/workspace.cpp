#include "crc32c/cuda/workspace.h"

#include <algorithm>
#include <mutex>

#include "crc32c/cuda/device.h"

namespace commcheck::crc32c::cuda {
namespace {

// Allocating is slow and may wait for the device, so one slab serves many launches.
constexpr size_t kMinCapacity = 4096, kSlabChunks = 32 * kMinCapacity;

struct Pool {
  std::mutex mutex;
  std::list<Workspace> spare;
};

Pool& pool() {
  static Pool* const instance = new Pool;  // A lease may outlive static destructors.
  return *instance;
}

std::list<Workspace> allocate(int device, size_t chunks) {
  size_t capacity = kMinCapacity;
  while (capacity < chunks) capacity *= 2;
  const size_t total = std::max(capacity, kSlabChunks);
  ChunkSum* sums;
  uint32_t* remainders;
  check(cudaMalloc(&sums, total * sizeof *sums));
  check(cudaHostAlloc(&remainders, total * sizeof *remainders, cudaHostAllocMapped));

  std::list<Workspace> slab;
  for (size_t at = 0; at < total; at += capacity) {
    cudaEvent_t event;
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    slab.push_back({device, capacity, sums + at, remainders + at, event});
  }
  return slab;
}

}  // namespace

Lease::Lease(int device, size_t chunks) {
  auto& [mutex, spare] = pool();
  std::unique_lock lock(mutex);
  auto found = std::find_if(spare.begin(), spare.end(), [&](const Workspace& candidate) {
    return candidate.device == device && candidate.capacity >= chunks &&
           (!candidate.in_flight || has_happened(candidate.finished));
  });
  if (found == spare.end()) {
    lock.unlock();
    std::list<Workspace> slab = allocate(device, chunks);
    lock.lock();
    found = slab.begin();
    spare.splice(spare.begin(), slab);
  }
  held_.splice(held_.begin(), spare, found);
}

bool Lease::done() {
  Lease& workspace = *this;
  if (workspace->in_flight) {
    OnDevice scope(workspace->device);
    workspace->in_flight = !has_happened(workspace->finished);
  }
  return !workspace->in_flight;
}

Lease::~Lease() {
  auto& [mutex, spare] = pool();
  std::lock_guard lock(mutex);
  spare.splice(spare.begin(), held_);
}

}  // namespace commcheck::crc32c::cuda
