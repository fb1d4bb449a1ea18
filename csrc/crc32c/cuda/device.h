// Calling the CUDA runtime without disturbing the caller's thread.
#pragma once

#include <cuda_runtime.h>
#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace commcheck::crc32c::cuda {

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

inline bool has_happened(cudaEvent_t event) {
  const cudaError_t status = cudaEventQuery(event);
  if (status != cudaErrorNotReady) check(status);
  return status == cudaSuccess;
}

inline void refuse_capture(cudaStream_t stream) {
  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  const cudaError_t status = cudaStreamIsCapturing(stream, &capture);
  if (status == cudaErrorStreamCaptureImplicit || capture != cudaStreamCaptureStatusNone) {
    throw std::runtime_error("a checksum cannot be taken during CUDA graph capture");
  }
  check(status);
}

// Makes a device current, then puts back the thread's context. Going back with cudaSetDevice would
// create a context on GPU 0 in a thread that had none.
class OnDevice {
 public:
  explicit OnDevice(int device) {
    if (driver().get_context(&previous_) != 0) previous_ = nullptr;
    check(cudaSetDevice(device));
    // Otherwise an allocation or an event query here breaks another thread's graph capture.
    cudaThreadExchangeStreamCaptureMode(&capture_mode_);
  }
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;
  ~OnDevice() {
    cudaThreadExchangeStreamCaptureMode(&capture_mode_);
    driver().set_context(previous_);
  }

 private:
  struct Driver {
    int (*get_context)(void**);
    int (*set_context)(void*);
  };

  // Loaded at run time, so that the module builds and imports without a driver.
  static const Driver& driver() {
    static const Driver functions = [] {
      void* library = dlopen("libcuda.so.1", RTLD_NOW);
      if (!library) throw std::runtime_error("the NVIDIA driver (libcuda.so.1) is not installed");
      return Driver{reinterpret_cast<int (*)(void**)>(dlsym(library, "cuCtxGetCurrent")),
                    reinterpret_cast<int (*)(void*)>(dlsym(library, "cuCtxSetCurrent"))};
    }();
    return functions;
  }

  void* previous_ = nullptr;
  cudaStreamCaptureMode capture_mode_ = cudaStreamCaptureModeRelaxed;
};

}  // namespace commcheck::crc32c::cuda
