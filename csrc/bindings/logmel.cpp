#include "common/logmel.h"

#include <array>

#include "bindings/module.h"
#include "common/logmel_finish.h"

namespace dcf {
namespace {

using BankArrays = std::optional<std::pair<Array, Array>>;

FilterBank filter_bank(const BankArrays& arrays) {
  if (!arrays) return {};
  const auto& [bands, weights] = *arrays;
  const int size = bands.size() / 4, weight_count = weights.size();
  return {reinterpret_cast<const Band*>(bands.dense<int32_t>("bands", size * 4)),
          weights.dense<float>("weights", weight_count), size, weight_count};
}

// Checks the tables once, so that a launch need not. The caller keeps them alive as long as the capsule.
py::capsule make_plan(const Array& window, const Array& twiddles, int64_t hop, int64_t padding, int pad_mode,
                      float power, const BankArrays& filters, const BankArrays& transposed,
                      const std::optional<std::array<float, 6>>& log,
                      const std::optional<std::tuple<int, bool, float>>& preparation) {
  require(window.size() >= 1 && window.size() <= kMaxFftSize && hop >= 1, "n_fft or hop", "is out of range");
  const int n_fft = window.size();
  const auto* roots = reinterpret_cast<const Complex<float>*>(twiddles.dense<float>("twiddles", 2 * n_fft));
  LogMelPlan plan{n_fft,
                  hop,
                  padding,
                  static_cast<PadMode>(pad_mode),
                  window.dense<float>("window", n_fft),
                  roots,
                  power,
                  filter_bank(filters),
                  filter_bank(transposed),
                  {},
                  n_fft,
                  {}};
  if (preparation) {
    const auto [frame_length, removes_dc, preemphasis] = *preparation;
    require(frame_length >= 1 && frame_length <= n_fft, "the frame's length", "is out of range");
    plan.frame_length = frame_length;
    plan.preparation = {true, removes_dc, preemphasis};
  }
  if (log) plan.log = {true, (*log)[0], (*log)[1], (*log)[2], (*log)[3], (*log)[4], (*log)[5]};
  require(!plan.is_complex() || !(filters || log), "a complex spectrum", "takes no filters or logarithm");
  require(!filters || plan.transposed.size == plan.bins(), "filters", "do not match n_fft");
  return py::capsule(new LogMelPlan(plan), [](void* made) { delete static_cast<LogMelPlan*>(made); });
}

// The axes before the last `trailing` as one: its length and stride.
std::pair<int64_t, int64_t> clips_of(const char* name, const Array& array, int trailing) {
  require(array.given && std::ssize(array.shape) >= trailing, name, "has too few axes");
  int64_t count = 1, stride = 0;
  for (int axis = array.shape.size() - trailing; axis-- > 0;) {
    if (array.shape[axis] == 1) continue;
    if (count == 1) stride = array.strides[axis];
    require(array.strides[axis] == stride * count || array.size() == 0, name, "has unevenly spaced clips");
    count *= array.shape[axis];
  }
  return {count, stride};
}

std::pair<LogMel, FeatureView> describe(const py::capsule& plan, const Array& waveform, const Array& lengths,
                                        int64_t start, const Array& features, bool bins_first) {
  const DType dtype = waveform.dtype;
  require(dtype == DType::float32 || dtype == DType::float64 || dtype == DType::int16, "waveform",
          "must be float32, float64 or int16");
  const auto [clips, clip_stride] = clips_of("waveform", waveform, 1);
  const auto [feature_clips, feature_stride] = clips_of("features", features, 2);
  const size_t frame_axis = features.shape.size() - (bins_first ? 1 : 2);
  const size_t value_axis = features.shape.size() - (bins_first ? 2 : 1);
  const LogMel op{*plan.get_pointer<LogMelPlan>(),
                  waveform.data,
                  dtype,
                  clips,
                  waveform.shape.back(),
                  clip_stride,
                  waveform.strides.back(),
                  lengths.dense_or_null<int64_t>("lengths", clips),
                  start,
                  features.shape[frame_axis]};
  require(
      features.dtype == DType::float32 && feature_clips == clips && features.shape[value_axis] == op.width(),
      "features", "have the wrong shape or dtype");
  return {op,
          {static_cast<float*>(features.data), feature_stride, features.strides[frame_axis],
           features.strides[value_axis]}};
}

bool forward(py::handle queue, const py::capsule& plan, const Array& waveform, const Array& lengths,
             int64_t start, const Array& out, bool bins_first) {
  const auto call = describe(plan, waveform, lengths, start, out, bins_first);
  bool finite = true;
  if (out.size() == 0) return finite;
  launch_kernel("logmel_forward", queue,
                [&](auto& on) { finite = logmel_forward(call.first, call.second, on); });
  return finite;
}

void backward(py::handle queue, const py::capsule& plan, const Array& waveform, const Array& lengths,
              int64_t start, const Array& grad_out, bool bins_first, const Array& grad_waveform) {
  const auto call = describe(plan, waveform, lengths, start, grad_out, bins_first);
  float* target = grad_waveform.dense<float>("grad_waveform", waveform.size());
  require(waveform.size() > 0 && grad_out.size() > 0 && start <= 0, "the gradient",
          "needs samples and frames");
  launch_kernel("logmel_backward", queue,
                [&](auto& on) { logmel_backward(call.first, call.second, target, on); });
}

void finish(py::handle queue, const Array& features, const Array& frame_counts, float range, int reach) {
  const auto& shape = features.shape;
  require(shape.size() == 4 && reach >= 1, "features", "must be (clips, channels, frames, mels)");
  const LogMelFinish op{features.dense<float>("features", features.size()),
                        shape[0],
                        shape[1],
                        shape[2],
                        shape[3],
                        frame_counts.dense_or_null<int64_t>("frame_counts", shape[0]),
                        range,
                        reach};
  if (features.size() > 0) launch_kernel("logmel_finish", queue, [&](auto& on) { logmel_finish(op, on); });
}

const Binding binding([](py::module_& module) {
  module.def("logmel_plan", make_plan);
  module.def("logmel_forward", forward);
  module.def("logmel_backward", backward);
  module.def("logmel_finish", finish);
});

}  // namespace
}  // namespace dcf
