#include "bindings/module.h"

#include <pybind11/numpy.h>

#include <map>

#include "bindings/tensor_view.h"

namespace dcf {
namespace {

std::vector<void (*)(py::module_&)>& bindings() {
  static std::vector<void (*)(py::module_&)> all;
  return all;
}

std::map<std::string, int64_t, std::less<>> launch_counts;  // guarded by the GIL
bool skips_launches = false;                                // for timing the host's share of a call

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

// Laid out as DLPack's DLPackExchangeAPI, which torch.Tensor has since torch 2.10.
struct Exchange {
  uint32_t major_version, minor_version;
  const Exchange* earlier_version;
  void* unused_functions[3];
  int (*view)(PyObject* tensor, TensorView* view);
};

const Exchange* exchange_of(py::handle tensor) {
  const py::capsule capsule = tensor.attr("__dlpack_c_exchange_api__");
  const Exchange* exchange = capsule.get_pointer<Exchange>();
  while (exchange && exchange->major_version != 1) exchange = exchange->earlier_version;
  require(exchange && exchange->view, "this version of torch", "lacks version 1 of DLPack's C interface");
  return exchange;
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

// Here and below the GIL guards the statics: a lock of their own, held during an import, could deadlock.
const TorchClasses& TorchClasses::get() {
  static TorchClasses classes{};
  if (!classes.tensor) {
    const auto torch = py::module_::import("torch");
    const auto kind = [](py::object found) { return reinterpret_cast<PyTypeObject*>(found.release().ptr()); };
    classes = {kind(torch.attr("Tensor")), kind(torch.attr("nn").attr("Parameter"))};
  }
  return classes;
}

TensorView TensorView::of(py::handle tensor) {
  static const Exchange* exchange = nullptr;
  if (!PyObject_TypeCheck(tensor.ptr(), TorchClasses::get().tensor)) {
    throw py::type_error("a kernel takes NumPy arrays and torch tensors");
  }
  if (!exchange) exchange = exchange_of(tensor);
  TensorView view;
  if (exchange->view(tensor.ptr(), &view) != 0) throw py::error_already_set();
  return view;
}

DType TensorView::dtype() const {
  enum { kSigned = 0, kUnsigned = 1, kFloat = 2, kBrainFloat = 4 };
  if (number_kind == kFloat && bits == 32) return DType::float32;
  if (number_kind == kFloat && bits == 16) return DType::float16;
  if (number_kind == kFloat && bits == 64) return DType::float64;
  if (number_kind == kBrainFloat && bits == 16) return DType::bfloat16;
  if (number_kind == kSigned && bits == 16) return DType::int16;
  if (number_kind == kSigned && bits == 32) return DType::int32;
  if (number_kind == kSigned && bits == 64) return DType::int64;
  if (number_kind == kUnsigned && bits == 8) return DType::uint8;
  throw py::value_error("no kernel takes tensors of this dtype");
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
    const TensorView tensor = TensorView::of(object);
    view.data = tensor.data();
    view.dtype = tensor.dtype();
    view.shape.assign(tensor.shape, tensor.shape + tensor.axes);
    view.strides.assign(tensor.strides, tensor.strides + tensor.axes);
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
  std::vector<py::object> scratch;
  if (!description.is_none()) {
    const auto fields = description.cast<py::tuple>();
    queue.device = fields[0].cast<int>();
    queue.stream = reinterpret_cast<void*>(fields[1].cast<uintptr_t>());
    queue.allocate = [&scratch, allocate = py::handle(fields[2])](size_t bytes) {
      py::gil_scoped_acquire gil;
      return Array::from(scratch.emplace_back(allocate(bytes))).data;
    };
  }
  auto count = launch_counts.find(std::string_view(name));
  if (count == launch_counts.end()) count = launch_counts.emplace(name, 0).first;
  ++count->second;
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
