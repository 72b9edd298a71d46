// Reads a torch tensor through DLPack's C interface, which takes a twentieth of the time of its attributes.
#pragma once

#include "bindings/module.h"

namespace dcf {

struct TorchClasses {
  PyTypeObject *tensor, *parameter;

  static const TorchClasses& get();
};

// Laid out as DLPack's DLTensor. The sizes are the tensor's own, so a view is used at once and not kept.
struct TensorView {
  unsigned char* memory;
  int32_t device_kind, device_index;
  int32_t axes;
  uint8_t number_kind, bits;
  uint16_t lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;

  static TensorView of(py::handle tensor);
  void* data() const { return memory + byte_offset; }
  DType dtype() const;
};

// A name for looking up attributes, which is made once and never freed.
inline py::handle interned(const char* name) { return PyUnicode_InternFromString(name); }

// The result of a function of Python's C interface that returns a new reference.
inline py::object owned(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

}  // namespace dcf
