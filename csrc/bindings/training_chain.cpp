// The launches of ops/conv/training_chain.py, which has checked the layers once and gives dense tensors.
// Reading a tensor's shape and strides costs more than a launch, so only its dtype and size are checked here.
// Each function returns the bytes of workspace that it wanted.
#include "cuda/training_chain.h"

#include "bindings/batch_norm.h"
#include "common/bn_relu_pool.h"
#include "cuda/conv_tensor_core.h"

namespace dcf {
namespace {

// (dtype's name, y's batch, channels, height and width, x's channels, eps, momentum, relu, pool, the place of
// its mean among the chain's moments, that of its variance, their number)
using Sizes = std::tuple<std::string, int64_t, int64_t, int64_t, int64_t, int64_t, float, float, bool,
                         std::string, int64_t, int64_t, int64_t>;
using Tensor = py::handle;

struct Element {
  DType dtype;
  size_t bytes;
  py::handle torch_dtype;  // an immortal singleton
};

const Element& element_named(const std::string& name) {
  static const auto known = [] {
    const auto torch = py::module_::import("torch");
    const auto of = [&](const char* name) { return py::handle(torch.attr(name).ptr()); };
    return std::array<std::pair<std::string, Element>, 4>{{{"float32", {DType::float32, 4, of("float32")}},
                                                           {"bfloat16", {DType::bfloat16, 2, of("bfloat16")}},
                                                           {"float16", {DType::float16, 2, of("float16")}},
                                                           {"int64", {DType::int64, 8, of("int64")}}}};
  }();
  for (const auto& [its_name, element] : known) {
    if (its_name == name) return element;
  }
  throw py::value_error("no kernel takes tensors of " + name);
}

size_t size_of(Tensor tensor) {
  static const py::handle nbytes = PyUnicode_InternFromString("nbytes");
  return py::getattr(tensor, nbytes).cast<size_t>();
}

void* address_of(Tensor tensor) {
  static const py::handle data_ptr = PyUnicode_InternFromString("data_ptr");
  const auto address =
      py::reinterpret_steal<py::object>(PyObject_CallMethodNoArgs(tensor.ptr(), data_ptr.ptr()));
  if (!address) throw py::error_already_set();
  return PyLong_AsVoidPtr(address.ptr());
}

void* memory_of(const char* name, Tensor tensor, const Element& element, int64_t count) {
  static const py::handle dtype = PyUnicode_InternFromString("dtype");
  require(py::getattr(tensor, dtype).is(element.torch_dtype) && size_of(tensor) == count * element.bytes,
          name, "has the wrong dtype or size");
  return address_of(tensor);
}

float* floats(const char* name, Tensor tensor, int64_t count) {
  static const Element& element = element_named("float32");
  return static_cast<float*>(memory_of(name, tensor, element, count));
}

struct Unit {
  const Element* element;
  MapShape shape;  // of y
  int64_t in_channels, mean_at, variance_at, moment_count;
  float eps, momentum;
  bool relu;
  Pool pool;

  explicit Unit(const Sizes& sizes) {
    std::string dtype, pool_name;
    std::tie(dtype, shape.batch, shape.channels, shape.height, shape.width, in_channels, eps, momentum, relu,
             pool_name, mean_at, variance_at, moment_count) = sizes;
    element = &element_named(dtype);
    pool = pool_named(pool_name);
  }

  void* map(const char* name, Tensor tensor, Pool pooling = Pool::none) const {
    return memory_of(name, tensor, *element, shape.pooled(pooling).pixels() * shape.channels);
  }

  void* residual_map(const char* name, Tensor tensor) const {
    require(tensor.is_none() || pool == Pool::none, "a residual", "cannot be combined with pooling");
    return tensor.is_none() ? nullptr : map(name, tensor);
  }

  float* filters(const char* name, Tensor tensor) const {
    return floats(name, tensor, shape.channels * in_channels * 3 * 3);
  }

  BnReluPool ending(const void* y, const float* moments, Tensor weight, Tensor bias) const {
    const Normalisation norm{moments + mean_at, moments + variance_at,
                             floats("weight", weight, shape.channels), floats("bias", bias, shape.channels),
                             eps};
    return {shape, element->dtype, y, norm, relu, pool};
  }

  // From x to y on the tensor cores, or if `mirrored`, from y's gradient to x's.
  TensorCoreConv convolution(Tensor source, bool mirrored = false) const {
    require(
        element->bytes == 2 && shape.channels % kConvChannelStep == 0 && in_channels % kConvChannelStep == 0,
        "x", "must be in 16 bits, with channels in multiples of 64");
    require(shape.pixels() <= INT32_MAX / 2, "x", "has too many pixels");
    TensorCoreConv conv{shape, in_channels, element->dtype, nullptr};
    if (mirrored) std::swap(conv.shape.channels, conv.in_channels);
    conv.x = memory_of("x", source, *element, shape.pixels() * conv.in_channels);
    return conv;
  }
};

struct Launcher {
  py::handle queue;
  Workspace workspace;

  Launcher(py::handle queue, Tensor memory)
      : queue(queue), workspace{static_cast<unsigned char*>(address_of(memory)), size_of(memory)} {}

  template <class Kernel>
  size_t operator()(const char* name, const Kernel& kernel) {
    launch_kernel(name, queue, [&](const Queue& on) { workspace.lend(on, std::cref(kernel)); });
    return workspace.wanted;
  }
};

// y = conv(x), unless `x` is None and y is given; then y's statistics, and `out`.
size_t forward(py::handle queue, Tensor workspace, const Sizes& sizes, Tensor x, Tensor weights, Tensor y,
               Tensor moments, Tensor weight, Tensor bias, Tensor running_mean, Tensor running_variance,
               Tensor batches_tracked, Tensor residual, Tensor out) {
  const Unit unit(sizes);
  Launcher launch(queue, workspace);
  float* results = floats("moments", moments, unit.moment_count);
  const Statistics statistics{
      results + unit.mean_at,
      results + unit.variance_at,
      floats("running_mean", running_mean, unit.shape.channels),
      floats("running_variance", running_variance, unit.shape.channels),
      static_cast<int64_t*>(memory_of("batches_tracked", batches_tracked, element_named("int64"), 1)),
      unit.momentum};
  void *convolved = unit.map("y", y), *target = unit.map("out", out, unit.pool);
  const void* added = unit.residual_map("residual", residual);
  const BnReluPool op = unit.ending(convolved, results, weight, bias);
  if (x.is_none()) {
    launch("bn_statistics",
           [&](const Queue& on) { bn_statistics(op.shape, op.dtype, op.y, statistics, on); });
  } else {
    const TensorCoreConv conv = unit.convolution(x);
    const Filters filters{unit.filters("filters", weights), false};
    launch("conv_tensor_core",
           [&](const Queue& on) { conv_tensor_core(conv, filters, convolved, &statistics, on); });
  }
  return launch("bn_relu_pool_forward",
                [&](const Queue& on) { bn_relu_pool_forward(op, added, target, on); });
}

size_t backward(py::handle queue, Tensor workspace, const Sizes& sizes, Tensor y, Tensor moments,
                Tensor weight, Tensor bias, Tensor out, Tensor grad_out, Tensor grad_y, Tensor grad_residual,
                Tensor grad_weight, Tensor grad_bias) {
  const Unit unit(sizes);
  require(out.is_none() == grad_residual.is_none(), "out and grad_residual", "go together");
  const BnReluPool op =
      unit.ending(unit.map("y", y), floats("moments", moments, unit.moment_count), weight, bias);
  const BnReluPoolGradients gradients{unit.map("grad_out", grad_out, unit.pool),
                                      unit.residual_map("out", out),
                                      true,
                                      unit.map("grad_y", grad_y),
                                      unit.residual_map("grad_residual", grad_residual),
                                      floats("grad_weight", grad_weight, unit.shape.channels),
                                      floats("grad_bias", grad_bias, unit.shape.channels)};
  return Launcher(queue, workspace)("bn_relu_pool_backward",
                                    [&](const Queue& on) { bn_relu_pool_backward(op, gradients, on); });
}

size_t filter_gradient(py::handle queue, Tensor workspace, const Sizes& sizes, Tensor x, Tensor grad_y,
                       Tensor grad_filters) {
  const Unit unit(sizes);
  const TensorCoreConv conv = unit.convolution(x);
  const void* upstream = unit.map("grad_y", grad_y);
  float* target = unit.filters("grad_filters", grad_filters);
  return Launcher(queue, workspace)(
      "conv_filter_gradient", [&](const Queue& on) { conv_filter_gradient(conv, upstream, target, on); });
}

size_t input_gradient(py::handle queue, Tensor workspace, const Sizes& sizes, Tensor weights, Tensor grad_y,
                      Tensor grad_x) {
  const Unit unit(sizes);
  const TensorCoreConv conv = unit.convolution(grad_y, true);
  const Filters filters{unit.filters("filters", weights), true};
  void* target = memory_of("grad_x", grad_x, *unit.element, unit.shape.pixels() * unit.in_channels);
  return Launcher(queue, workspace)(
      "conv_tensor_core", [&](const Queue& on) { conv_tensor_core(conv, filters, target, nullptr, on); });
}

const Binding binding([](py::module_& module) {
  module.def("unit_forward", forward);
  module.def("unit_backward", backward);
  module.def("unit_filter_gradient", filter_gradient);
  module.def("unit_input_gradient", input_gradient);
});

}  // namespace
}  // namespace dcf
