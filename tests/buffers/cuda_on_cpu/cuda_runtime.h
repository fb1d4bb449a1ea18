// Stands in for CUDA's header, so that the kernel and its host code run unchanged on the CPU.
#pragma once

#include <dlfcn.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <utility>

// Device code. threads.cpp runs it.

#define __host__
#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static  // One block runs at a time.

struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};
inline uint4 make_uint4(uint32_t x, uint32_t y, uint32_t z, uint32_t w) { return {x, y, z, w}; }

struct dim3 {
  explicit dim3(uint32_t x = 1) : x(x) {}
  uint32_t x;
};
extern dim3 threadIdx, blockIdx;

void __syncthreads();
uint32_t __shfl_sync(uint32_t mask, uint32_t value, uint32_t lane);
uint32_t __shfl_xor_sync(uint32_t mask, uint32_t value, uint32_t lane_mask);

template <class T>
T __ldg(const T* address) {
  return *address;
}

inline uint32_t __dp4a(uint32_t a, uint32_t b, uint32_t sum) {
  return sum + (a & 255) * (b & 255) + (a >> 8 & 255) * (b >> 8 & 255) +
         (a >> 16 & 255) * (b >> 16 & 255) + (a >> 24) * (b >> 24);
}

template <class T>
T atomicAdd(T* at, T value) {
  return std::exchange(*at, *at + value);
}

template <class T>
T atomicXor(T* at, T value) {
  return std::exchange(*at, *at ^ value);
}

void run_grid(uint32_t blocks, uint32_t threads, const std::function<void()>& kernel);

// The runtime. runtime.cpp implements it.

enum cudaError_t {
  cudaSuccess = 0,
  cudaErrorInvalidConfiguration = 9,
  cudaErrorNoKernelImageForDevice = 209,
  cudaErrorInvalidResourceHandle = 400,
  cudaErrorNotReady = 600,
  cudaErrorStreamCaptureImplicit = 906,
};
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone, cudaStreamCaptureStatusActive };
enum cudaStreamCaptureMode { cudaStreamCaptureModeRelaxed };
enum { cudaHostAllocMapped, cudaEventDisableTiming };

using cudaStream_t = struct Stream*;
using cudaEvent_t = struct Event*;

struct cudaLaunchConfig_t {
  dim3 gridDim = dim3(), blockDim = dim3();
  cudaStream_t stream;
};

extern "C" {
const char* cudaGetErrorString(cudaError_t status);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode);
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status);
cudaError_t cudaMemsetAsync(void* memory, int value, size_t size, cudaStream_t stream);
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags);
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream);
cudaError_t cudaEventQuery(cudaEvent_t event);
}

void* allocate_garbage(size_t size);
cudaError_t enqueue_kernel(const cudaLaunchConfig_t& config, std::function<void()> kernel);
void* driver_function(const char* name);

template <class T>
cudaError_t cudaMalloc(T** memory, size_t size) {
  *memory = static_cast<T*>(allocate_garbage(size));
  return cudaSuccess;
}

template <class T>
cudaError_t cudaHostAlloc(T** memory, size_t size, unsigned) {
  return cudaMalloc(memory, size);
}

template <class Argument>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Argument),
                               const Argument& argument) {
  static_assert(sizeof argument <= 4096, "CUDA limits a kernel's parameters to 4 KiB");
  return enqueue_kernel(*config, [=] { kernel(argument); });
}

#define dlopen(name, flags) dlopen(nullptr, flags)
#define dlsym(library, name) driver_function(name)
