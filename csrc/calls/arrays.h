// The memory of tensors and NumPy arrays. Tensors are asked through their Python methods, which are
// the same in every release of torch.
#pragma once

#include "calls/call.h"

namespace commcheck::calls {

// Each step returns false for all that is unusual, which _buffers/host.py then copies or refuses.
struct ArrayView {
  static constexpr size_t kMostDimensions = 16;

  // Finds the dtype and shape of a contiguous array in host memory.
  bool inspect(py::handle array);
  // Finds its bytes.
  bool open(const Kind& kind, bool writing);

  py::handle value;
  py::object dtype;
  size_t dimensions = 0;
  int64_t shape[kMostDimensions];
  char* data = nullptr;
  size_t size = 0;
};

// The memory of what `Kind::empty` has made, or null.
char* memory_of_new(py::handle array);

}  // namespace commcheck::calls
