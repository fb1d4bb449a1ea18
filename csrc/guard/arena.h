// Small objects that outlive many steps must stay out of malloc's heap. There each would split a
// block that a tensor has just freed, and the next tensor of that size would need new memory.
#pragma once

#include <Python.h>

#include <memory>
#include <new>

namespace commcheck::guard {

// Python keeps its small objects in arenas of their own. Needs the GIL.
template <typename T>
struct Arena {
  using value_type = T;

  Arena() = default;
  template <typename Other>
  Arena(const Arena<Other>&) {}

  T* allocate(size_t count) {
    if (void* memory = PyObject_Malloc(count * sizeof(T))) return static_cast<T*>(memory);
    throw std::bad_alloc();
  }
  void deallocate(T* memory, size_t) { PyObject_Free(memory); }

  friend bool operator==(Arena, Arena) { return true; }
  friend bool operator!=(Arena, Arena) { return false; }
};

template <typename T>
std::shared_ptr<T> share(T value) {
  return std::allocate_shared<T>(Arena<T>(), std::move(value));
}

}  // namespace commcheck::guard
