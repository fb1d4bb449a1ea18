// The memory and the event that a launch needs. Workspaces are reused and never freed, because
// freeing CUDA memory waits for every kernel on the device, a hung one too.
#pragma once

#include <cstddef>
#include <list>

#include "crc32c/cuda/kernel.h"

namespace commcheck::crc32c::cuda {

struct Workspace {
  int device;
  size_t capacity;       // in chunks
  ChunkSum* sums;        // device memory
  uint32_t* remainders;  // pinned host memory, which the device writes at the same address
  cudaEvent_t finished;
  bool zeroed = false;
  bool in_flight = false;  // The device may be using it until `finished` happens.
};

// Holds a workspace and gives it back, even while it is in flight.
class Lease {
 public:
  // `device` must be current.
  Lease(int device, size_t chunks);
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease();

  Workspace* operator->() { return &held_.front(); }

  // Whether the device has finished with it. It never waits.
  bool done();

  // After a failed launch nothing says when the device is done with it, so it is never reused.
  void discard() { held_.clear(); }

 private:
  std::list<Workspace> held_;
};

}  // namespace commcheck::crc32c::cuda
