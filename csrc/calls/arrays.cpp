#include "calls/arrays.h"

#include <pybind11/numpy.h>

#include "host/process.h"

namespace commcheck::calls {
namespace {

struct Libraries {
  py::object ndarray = py::module_::import("numpy").attr("ndarray");
  py::object tensor = py::module_::import("torch").attr("Tensor");
  py::object parameter = py::module_::import("torch.nn").attr("Parameter");
  py::handle dtype = intern("dtype"), shape = intern("shape"), is_cpu = intern("is_cpu"),
             is_contiguous = intern("is_contiguous"), is_neg = intern("is_neg"),
             is_conj = intern("is_conj"), data_ptr = intern("data_ptr"),
             untyped_storage = intern("untyped_storage"), nbytes = intern("nbytes"),
             storage_offset = intern("storage_offset"), resizable = intern("resizable");
  bool has_resizable = py::hasattr(py::module_::import("torch").attr("UntypedStorage"), resizable);

  struct Writable {
    py::object storage;  // a weak reference
    char* data = nullptr;
  };
  std::array<Writable, 16> writable;
};

// Not a guarded static: an import may release the GIL.
Libraries& libraries() {
  static Libraries* all = nullptr;
  if (all == nullptr) all = new Libraries;
  return *all;
}

// Null if the tensor has no such thing, as a sparse or a nested one.
py::object answer(PyObject* result) {
  if (result == nullptr) {
    if (!PyErr_ExceptionMatches(PyExc_RuntimeError)) throw py::error_already_set();
    PyErr_Clear();
  }
  return py::reinterpret_steal<py::object>(result);
}

py::object property(py::handle object, py::handle name) {
  return answer(PyObject_GetAttr(object.ptr(), name.ptr()));
}

py::object ask(py::handle object, py::handle method) {
  return answer(PyObject_CallMethodNoArgs(object.ptr(), method.ptr()));
}

size_t number(const py::object& value) { return value ? PyLong_AsSize_t(value.ptr()) : 0; }

bool is_numpys(py::handle array) { return py::type::handle_of(array).is(libraries().ndarray); }

bool is_torchs(py::handle array) {
  const py::handle type = py::type::handle_of(array);
  return type.is(libraries().tensor) || type.is(libraries().parameter);
}

// torch has no read-only flag, and asking the kernel takes as long as a small call.
bool is_writable(py::handle storage, char* data) {
  Libraries& all = libraries();
  // Before torch 2.3 a storage does not tell, and a weak reference may outlive it.
  if (!all.has_resizable) return host::is_writable(reinterpret_cast<uintptr_t>(data));
  if (ask(storage, all.resizable).ptr() == Py_True) return true;  // torch allocated it
  const size_t hash = reinterpret_cast<uintptr_t>(data) * 0x9E3779B97F4A7C15 >> 32;
  Libraries::Writable& known = all.writable[hash % all.writable.size()];
  if (known.data == data && invoke(known.storage).is(storage)) return true;
  if (!host::is_writable(reinterpret_cast<uintptr_t>(data))) return false;
  known = {own(PyWeakref_NewRef(storage.ptr(), nullptr)), data};
  return true;
}

}  // namespace

bool ArrayView::inspect(py::handle array) {
  value = array;
  if (is_numpys(array)) {
    const auto numpys = py::reinterpret_borrow<py::array>(array);
    dimensions = numpys.ndim();
    if (!(numpys.flags() & py::array::c_style) || dimensions > kMostDimensions) return false;
    std::copy_n(numpys.shape(), dimensions, shape);
    dtype = numpys.dtype();
    return true;
  }
  const Libraries& name = libraries();
  if (!is_torchs(array) || property(array, name.is_cpu).ptr() != Py_True ||
      ask(array, name.is_contiguous).ptr() != Py_True) {
    return false;
  }
  const py::object sizes = property(array, name.shape);
  if (!sizes || !PyTuple_Check(sizes.ptr())) return false;
  dimensions = PyTuple_GET_SIZE(sizes.ptr());
  if (dimensions > kMostDimensions) return false;
  for (size_t axis = 0; axis < dimensions; ++axis) {
    PyObject* length = PyTuple_GET_ITEM(sizes.ptr(), axis);
    if (!PyLong_CheckExact(length)) return false;
    shape[axis] = PyLong_AsLongLong(length);
  }
  dtype = property(array, name.dtype);
  return bool(dtype);
}

bool ArrayView::open(const Kind& kind, bool writing) {
  size = kind.itemsize;
  for (size_t axis = 0; axis < dimensions; ++axis) size *= shape[axis];
  if (size == 0) return false;
  if (is_numpys(value)) {
    data = memory_of_new(value);
    return !writing || py::reinterpret_borrow<py::array>(value).writeable();
  }
  const Libraries& name = libraries();
  if (ask(value, name.is_neg).ptr() != Py_False) return false;
  if (kind.complex && ask(value, name.is_conj).ptr() != Py_False) return false;
  const py::object storage = ask(value, name.untyped_storage);
  if (!storage) return false;
  // The storage may have been freed or shrunk, as FSDP does.
  const size_t offset = number(ask(value, name.storage_offset)) * kind.itemsize;
  if (offset + size > number(ask(storage, name.nbytes))) return false;
  data = reinterpret_cast<char*>(number(ask(value, name.data_ptr)));
  return reinterpret_cast<uintptr_t>(data) > offset && (!writing || is_writable(storage, data));
}

char* memory_of_new(py::handle array) {
  if (is_numpys(array)) {
    return static_cast<char*>(const_cast<void*>(py::reinterpret_borrow<py::array>(array).data()));
  }
  if (!is_torchs(array)) return nullptr;
  return reinterpret_cast<char*>(number(ask(array, libraries().data_ptr)));
}

}  // namespace commcheck::calls
