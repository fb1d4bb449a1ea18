// Element-wise reductions whose bits depend only on the values and their order: not on the
// instruction set, the thread's floating-point mode, or how the input is cut into pieces.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

namespace commcheck::reduce {

// One operation on one dtype. It is a few pointers, so keep it rather than look it up again.
struct Kernel {
  using Combine = void (*)(void* out, const void* first, const void* second, size_t bytes);
  using Convert = void (*)(void* out, const void* in, size_t count);
  using Divide = void (*)(void* values, size_t bytes, size_t divisor);
  // Returns `crc` extended by `checked`. `bytes` is a multiple of 128.
  using AddChecked = uint32_t (*)(uint32_t crc, void* out, const void* other, const void* checked,
                                  size_t bytes);

  size_t itemsize;
  Combine combine;
  Divide divide = nullptr;  // for an average
  size_t narrow_size = 0;   // the bytes of a float that is combined as a float32
  Convert widen = nullptr, narrow = nullptr;
  AddChecked add_checked = nullptr;  // for the commonest sums, where the processor allows
};

// `dtype` is torch's and NumPy's name, and `op` is "sum", "avg", "prod", "min" or "max". Empty if
// either is unknown, or the operation makes no sense for the dtype.
std::optional<Kernel> find_kernel(std::string_view dtype, std::string_view op);

struct Source {
  const void* data;
  uint32_t* crc = nullptr;  // if set, is extended by the very bytes that are combined
};

struct Destination {
  void* data;
  uint32_t* crc = nullptr;  // if set, is extended by the result
  void* copy = nullptr;     // if set, gets the result too
};

// Combines `bytes` of each of `count` sources from left to right, in one pass over memory. There is
// at least one source, `bytes` is a multiple of the item size, and nothing needs to be aligned. The
// destination may be one of the sources, but must not overlap any in another way.
void fold(const Kernel& kernel, const Source* sources, size_t count, Destination destination,
          size_t bytes);

// The instruction sets that this processor can run, fastest first. The first is the default.
std::vector<std::string_view> variants();

// For kernels found from now on. Throws std::invalid_argument for a name not in variants().
void use_variant(std::string_view name);

}  // namespace commcheck::reduce
