#include "bindings/module.h"

#include <pybind11/numpy.h>

#include <map>

namespace dcf {
namespace {

std::vector<void (*)(py::module_&)>& bindings() {
  static std::vector<void (*)(py::module_&)> all;
  return all;
}

std::map<std::string, int64_t> launch_counts;  // guarded by the GIL
bool skips_launches = false;                   // for timing the host's share of a call

DType numpy_dtype(const py::dtype& type) {
  require(type.byteorder() == '=' || type.byteorder() == '|', "an array", "is not in native byte order");
  switch (type.char_()) {
    case 'f':
      return DType::float32;
    case 'e':
      return DType::float16;
    case 'd':
      return DType::float64;
    case 'h':
      return DType::int16;
    case 'i':
      return DType::int32;
    case 'l':
    case 'q':
      return DType::int64;
    case 'B':
      return DType::uint8;
  }
  throw py::value_error("no kernel takes arrays of " + std::string(py::str(type)));
}

DType torch_dtype(py::handle type) {
  // torch's dtypes are immortal singletons, so their addresses identify them.
  static const auto known = [] {
    const auto torch = py::module_::import("torch");
    const char* names[] = {"float32", "float16", "bfloat16", "float64", "int16", "int32", "int64", "uint8"};
    std::map<PyObject*, DType> types;
    for (int i = 0; i < 8; ++i) types[torch.attr(names[i]).ptr()] = static_cast<DType>(i);
    return types;
  }();
  const auto found = known.find(type.ptr());
  if (found == known.end()) throw py::value_error("no kernel takes tensors of " + std::string(py::str(type)));
  return found->second;
}

py::object call(py::handle object, py::handle method) {
  PyObject* result = PyObject_CallMethodNoArgs(object.ptr(), method.ptr());
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

std::vector<int64_t> integers(const py::tuple& tuple) {
  std::vector<int64_t> values(tuple.size());
  for (size_t i = 0; i < values.size(); ++i) values[i] = PyLong_AsLongLong(PyTuple_GET_ITEM(tuple.ptr(), i));
  if (PyErr_Occurred()) throw py::error_already_set();
  return values;
}

bool is_dense(const Array& array, const std::vector<int>& fastest_axis_first) {
  int64_t stride = 1;
  for (const int axis : fastest_axis_first) {
    if (array.shape[axis] != 1 && array.strides[axis] != stride) return array.size() == 0;
    stride *= array.shape[axis];
  }
  return true;
}

}  // namespace

void require(bool condition, const char* name, const char* expectation) {
  if (!condition) throw py::value_error(std::string(name) + " " + expectation);
}

Array Array::from(py::handle object) {
  Array view;
  if (object.is_none()) return view;
  view.given = true;
  if (py::isinstance<py::array>(object)) {
    const auto array = py::reinterpret_borrow<py::array>(object);
    view.data = const_cast<void*>(array.data());
    view.dtype = numpy_dtype(array.dtype());
    require(array.flags() & py::detail::npy_api::NPY_ARRAY_ALIGNED_, "an array", "is not aligned");
    for (int axis = 0; axis < array.ndim(); ++axis) {
      view.shape.push_back(array.shape(axis));
      view.strides.push_back(array.strides(axis) / array.itemsize());
    }
  } else {
    // Names made once: a step reads a few hundred tensors.
    static const py::handle data_ptr = PyUnicode_InternFromString("data_ptr"),
                            dtype = PyUnicode_InternFromString("dtype"),
                            shape = PyUnicode_InternFromString("shape"),
                            stride = PyUnicode_InternFromString("stride");
    view.data = PyLong_AsVoidPtr(call(object, data_ptr).ptr());
    view.dtype = torch_dtype(py::getattr(object, dtype));
    view.shape = integers(py::getattr(object, shape));
    view.strides = integers(call(object, stride));
  }
  return view;
}

int64_t Array::size() const {
  int64_t count = 1;
  for (const int64_t length : shape) count *= length;
  return count;
}

bool Array::is_contiguous() const {
  std::vector<int> axes;
  for (int axis = shape.size(); axis-- > 0;) axes.push_back(axis);
  return is_dense(*this, axes);
}

bool Array::is_channels_last() const { return shape.size() == 4 && is_dense(*this, {1, 3, 2, 0}); }

void* Array::map(const char* name, DType type, const std::vector<int64_t>& expected) const {
  require(given && dtype == type, name, "is missing or has the wrong dtype");
  require(shape == expected && is_channels_last(), name, "has the wrong shape or is not channels-last");
  return data;
}

void launch_kernel(const char* name, py::handle description,
                   const std::function<void(const Queue&)>& kernel) {
  Queue queue;
  py::list scratch;
  if (!description.is_none()) {
    const auto fields = description.cast<py::tuple>();
    queue.device = fields[0].cast<int>();
    queue.stream = reinterpret_cast<void*>(fields[1].cast<uintptr_t>());
    queue.allocate = [&scratch, allocate = py::object(fields[2])](size_t bytes) {
      py::gil_scoped_acquire gil;
      const py::object memory = allocate(bytes);
      scratch.append(memory);
      return Array::from(memory).data;
    };
  }
  ++launch_counts[name];
  py::gil_scoped_release released;
  if (!skips_launches) run_on(queue, [&] { kernel(queue); });
}

Binding::Binding(void (*bind)(py::module_&)) { bindings().push_back(bind); }

int fill_module(PyObject* object) {
  try {
    py::detail::get_internals();
    auto module = py::reinterpret_borrow<py::module_>(object);
    module.def("launch_counts", [] { return launch_counts; });
    module.def("skip_launches", [](bool skips) { skips_launches = skips; });
    for (const auto bind : bindings()) bind(module);
    return 0;
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_ImportError, error.what());
    return -1;
  }
}

}  // namespace dcf
