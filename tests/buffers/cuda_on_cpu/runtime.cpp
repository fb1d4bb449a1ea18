// The CUDA runtime on the CPU. Work stays queued until someone polls an event behind it, so code
// that reads a result too early, or uses the wrong stream or device, gets a wrong answer.
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <string>

#include "cuda_runtime.h"

// What tests set and read, through ctypes.
extern "C" {
intptr_t emulator_hung_stream = -1, emulator_capturing_stream = -1;
intptr_t emulator_launch_error = 0, emulator_skip_kernels = 0;
intptr_t emulator_launches = 0, emulator_allocations = 0, emulator_devices_used = 0;
}

namespace {

using Queue = std::deque<std::function<void()>>;

std::mutex mutex;
auto& queues = *new std::map<std::pair<intptr_t, cudaStream_t>, Queue>;
thread_local intptr_t context = 0;  // The current device plus one, or 0 for none.

// As in CUDA, a thread that never chose a device gets device 0.
intptr_t current_device() {
  if (context == 0) cudaSetDevice(0);
  return context - 1;
}

cudaError_t enqueue(cudaStream_t stream, std::function<void()> work) {
  std::lock_guard lock(mutex);
  queues[{current_device(), stream}].push_back(std::move(work));
  return cudaSuccess;
}

int get_context(void** result) {
  *result = reinterpret_cast<void*>(context);
  return 0;
}

int set_context(void* value) {
  context = reinterpret_cast<intptr_t>(value);
  return 0;
}

}  // namespace

struct Event {
  intptr_t device;
  cudaStream_t stream = nullptr;
  bool happened = true, polled = false;
};

void* driver_function(const char* name) {
  if (name == std::string("cuCtxGetCurrent")) return reinterpret_cast<void*>(get_context);
  if (name == std::string("cuCtxSetCurrent")) return reinterpret_cast<void*>(set_context);
  return nullptr;
}

void* allocate_garbage(size_t size) {
  ++emulator_allocations;
  return std::memset(new char[size], 0xA5, size);
}

cudaError_t enqueue_kernel(const cudaLaunchConfig_t& config, std::function<void()> kernel) {
  if (config.gridDim.x == 0) return cudaErrorInvalidConfiguration;
  if (emulator_launch_error) return static_cast<cudaError_t>(emulator_launch_error);
  ++emulator_launches;
  if (emulator_skip_kernels) return cudaSuccess;
  return enqueue(config.stream, [=] { run_grid(config.gridDim.x, config.blockDim.x, kernel); });
}

const char* cudaGetErrorString(cudaError_t) { return "emulated failure"; }

cudaError_t cudaSetDevice(int device) {
  context = device + 1;
  emulator_devices_used |= 1 << device;
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  const bool capturing = reinterpret_cast<intptr_t>(stream) == emulator_capturing_stream;
  *status = capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* memory, int value, size_t size, cudaStream_t stream) {
  return enqueue(stream, [=] { std::memset(memory, value, size); });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  *event = new Event{current_device()};
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  if (event->device != current_device()) return cudaErrorInvalidResourceHandle;
  *event = {event->device, stream, false, false};
  return enqueue(stream, [=] { event->happened = true; });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  std::lock_guard lock(mutex);
  if (event->happened) return cudaSuccess;
  const bool hung = reinterpret_cast<intptr_t>(event->stream) == emulator_hung_stream;
  if (!std::exchange(event->polled, true) || hung) return cudaErrorNotReady;
  for (Queue& queue = queues[{event->device, event->stream}]; !event->happened; queue.pop_front()) {
    queue.front()();
  }
  return cudaSuccess;
}

extern "C" intptr_t emulator_context() { return context; }
extern "C" void emulator_set_context(int value) { context = value; }

extern "C" void emulator_copy_async(void* to, const void* from, size_t size, cudaStream_t stream) {
  enqueue(stream, [=] { std::memcpy(to, from, size); });
}
