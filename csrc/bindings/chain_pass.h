// The tensors and launches of one pass over a training chain. Torch allocates every tensor.
#pragma once

#include <algorithm>
#include <array>
#include <span>

#include "bindings/tensor_view.h"
#include "cuda/training_chain.h"

namespace dcf {

// What a tensor is like: `Layout` in ops/conv/chain_plan.py.
struct Layout {
  py::object torch_shape, torch_strides, torch_dtype;
  std::vector<int64_t> shape, strides;
  DType dtype;

  explicit Layout(const py::object& layout)
      : torch_shape(layout.attr("shape")),
        torch_strides(layout.attr("strides")),
        torch_dtype(layout.attr("dtype")),
        shape(torch_shape.cast<std::vector<int64_t>>()),
        strides(torch_strides.cast<std::vector<int64_t>>()),
        dtype(dtype_named(py::str(torch_dtype))) {}

  static DType dtype_named(const std::string& name) {
    if (name == "torch.float16") return DType::float16;
    if (name == "torch.bfloat16") return DType::bfloat16;
    if (name == "torch.float64") return DType::float64;
    require(name == "torch.float32", name.c_str(), "is not a dtype of a chain");
    return DType::float32;
  }
};

// A tensor that is known to have its layout, or None.
struct Dense {
  py::object tensor = py::none();
  void* data = nullptr;

  float* floats() const { return static_cast<float*>(data); }
};

class Pass {
 public:
  // Tensors are made on `like`'s device. `workspace_bytes` grows to what the launches have wanted.
  Pass(const py::tuple& queue, py::handle like, size_t& workspace_bytes)
      : queue_(queue), like_(like), workspace_bytes_(workspace_bytes) {
    const TensorView view = TensorView::of(like);
    device_ = {view.device_kind, view.device_index};
    const size_t bytes = workspace_bytes;
    scratch_ = queue[2](bytes);
    workspace_ = {static_cast<unsigned char*>(TensorView::of(scratch_).data()), bytes};
  }

  Dense make(const Layout& layout) const {
    static const py::handle method = interned("new_empty_strided");
    static const py::handle keywords = py::make_tuple(interned("dtype")).release();
    PyObject* arguments[] = {like_.ptr(), layout.torch_shape.ptr(), layout.torch_strides.ptr(),
                             layout.torch_dtype.ptr()};
    Dense made{owned(PyObject_VectorcallMethod(method.ptr(), arguments, 3, keywords.ptr()))};
    made.data = TensorView::of(made.tensor).data();
    return made;
  }

  // A saved-tensor hook may give back anything, and a parameter's data may be replaced between the passes.
  TensorView checked(const char* name, py::handle tensor, const Layout& layout) const {
    const TensorView view = TensorView::of(tensor);
    require(
        view.dtype() == layout.dtype && std::ranges::equal(std::span(view.shape, view.axes), layout.shape),
        name, "has the wrong dtype or size");
    require(std::pair(view.device_kind, view.device_index) == device_, name, "is on another device");
    return view;
  }

  // The tensor itself, or a copy if it has other strides or does not start on a multiple of `alignment`.
  Dense take(const char* name, py::handle tensor, const Layout& layout, size_t alignment = 1) const {
    if (tensor.is_none()) return {};
    const TensorView view = checked(name, tensor, layout);
    bool fits = reinterpret_cast<uintptr_t>(view.data()) % alignment == 0;
    for (int axis = 0; axis < view.axes; ++axis) {
      fits = fits && (view.shape[axis] == 1 || view.strides[axis] == layout.strides[axis]);
    }
    if (fits) return {py::reinterpret_borrow<py::object>(tensor), view.data()};
    const Dense copy = make(layout);
    copy.tensor.attr("copy_")(tensor);
    return copy;
  }

  template <class Kernel>
  void launch(const char* name, const Kernel& kernel) {
    launch_kernel(name, queue_, [&](const Queue& on) { workspace_.lend(on, std::cref(kernel)); });
    workspace_bytes_ = std::max(workspace_bytes_, workspace_.wanted);
  }

 private:
  py::handle queue_, like_;
  std::pair<int32_t, int32_t> device_;
  py::object scratch_;
  Workspace workspace_;
  size_t& workspace_bytes_;
};

// Copies of filters into another dtype and order of axes, which are launched together.
class FilterCasts {
 public:
  explicit FilterCasts(Pass& pass) : pass_(pass) {}

  // `source` may have any strides. The tensor returned is filled by `launch`.
  py::object add(const char* name, const py::object& source, const Layout& from, const Layout& to) {
    const Dense target = pass_.make(to);
    const TensorView view = pass_.checked(name, source, from);
    require(to.shape[0] * to.strides[0] <= INT32_MAX, name, "has too many values");
    const bool is_channels_last = to.strides[1] == 1;
    const std::array<int, 4> axes = is_channels_last ? std::array{0, 2, 3, 1} : std::array{0, 1, 2, 3};
    FilterCopy& copy = copies_.emplace_back(FilterCopy{view.data(), target.data});
    for (int i = 0; i < 4; ++i) {
      copy.sizes[i] = view.shape[axes[i]];
      copy.strides[i] = view.strides[axes[i]];
    }
    sources_.push_back(source);
    from_ = from.dtype;
    to_ = to.dtype;
    return target.tensor;
  }

  void launch() {
    if (copies_.empty()) return;
    pass_.launch("copy_filters", [&](const Queue& on) { copy_filters(copies_, from_, to_, on); });
  }

 private:
  Pass& pass_;
  std::vector<FilterCopy> copies_;
  std::vector<py::object> sources_;  // alive until the launch
  DType from_ = DType::float32, to_ = DType::float32;
};

}  // namespace dcf
