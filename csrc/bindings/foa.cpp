#include "common/foa.h"

#include "bindings/module.h"

namespace dcf {
namespace {

// `channels` is (recordings * 4, samples), and `out` is (recordings, 7, frames, mels).
void features(py::handle queue, const py::capsule& plan, const Array& channels, int64_t start,
              const Array& out) {
  const LogMelPlan& tables = *plan.get_pointer<LogMelPlan>();
  const DType dtype = channels.dtype;
  require(tables.filters.bands, "the plan", "has no filters");
  require(dtype == DType::float32 || dtype == DType::float64 || dtype == DType::int16, "channels",
          "must be float32, float64 or int16");
  require(channels.shape.size() == 2 && out.shape.size() == 4, "channels or out", "has the wrong axes");
  const int64_t recordings = out.shape[0], frames = out.shape[2], width = tables.width();
  require(channels.shape[0] == recordings * kFoaChannels, "channels", "must be four for each recording");
  const FeatureView view{out.dense<float>("out", recordings * kFoaMaps * frames * width), frames * width,
                         width, 1};
  const LogMel op{
      tables,  channels.data, dtype, recordings, channels.shape[1], channels.strides[0], channels.strides[1],
      nullptr, start,         frames};
  if (out.size() > 0) launch_kernel("foa_features", queue, [&](auto& on) { foa_features(op, view, on); });
}

const Binding binding([](py::module_& module) { module.def("foa_features", features); });

}  // namespace
}  // namespace dcf
