#include "cpu/levels.h"

#include "bindings/precision.h"

namespace dcf {
namespace {

TimeAxis time_axis(const Array& values) {
  require(values.shape.size() == 3 && values.size() > 0, "values", "must be (outer, frames, inner)");
  return {values.shape[0], values.shape[1], values.shape[2]};
}

bool run_decibels(const Array& values, bool of_amplitudes, double floor, double reference, double range,
                  const Array& out) {
  require(values.shape.size() == 2, "values", "must be (groups, size)");
  return in_precision_of(values, [&]<class T>(T) {
    const T* given = values.dense<T>("values", values.size());
    T* levels = out.dense<T>("out", values.size());
    const Decibels op{of_amplitudes, floor, reference, range};
    return launch_for_result(
        "decibels", [&] { return to_decibels(op, given, values.shape[0], values.shape[1], levels); });
  });
}

void run_delta(const Array& values, const Array& weights, const Array& out) {
  const TimeAxis shape = time_axis(values);
  const int64_t width = weights.shape.empty() ? 0 : weights.shape[0];
  require(width % 2 == 1 && width <= shape.frames, "weights", "must be odd in size, and fit the frames");
  in_precision_of(values, [&]<class T>(T) {
    const T *given = values.dense<T>("values", values.size()),
            *rows = weights.dense<T>("weights", width * width);
    T* slopes = out.dense<T>("out", values.size());
    launch_kernel("delta", py::none(), [&](auto&) { delta(shape, given, rows, width, slopes); });
  });
}

void run_median(const Array& values, int width, const Array& out) {
  const TimeAxis shape = time_axis(values);
  require(width >= 1, "width", "must be positive");
  in_precision_of(values, [&]<class T>(T) {
    const T* given = values.dense<T>("values", values.size());
    T* medians = out.dense<T>("out", values.size());
    launch_kernel("running_median", py::none(), [&](auto&) { running_median(shape, given, width, medians); });
  });
}

bool run_pcen(const Array& values, double smoothing, double gain, double bias, double power, double eps,
              const Array& state, const Array& out) {
  const TimeAxis shape = time_axis(values);
  double* carried = state.dense<double>("state", shape.outer * shape.inner);
  return in_precision_of(values, [&]<class T>(T) {
    const T* given = values.dense<T>("values", values.size());
    T* levels = out.dense<T>("out", values.size());
    const Pcen op{smoothing, gain, bias, power, eps};
    return launch_for_result("pcen", [&] { return pcen(op, shape, given, carried, levels); });
  });
}

const Binding binding([](py::module_& module) {
  module.def("decibels", run_decibels);
  module.def("delta", run_delta);
  module.def("running_median", run_median);
  module.def("pcen", run_pcen);
});

}  // namespace
}  // namespace dcf
