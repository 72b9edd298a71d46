#include "bindings/resample.h"

namespace dcf {
namespace {

constexpr int kLongestPeriod = 1 << 24;

void run(py::handle queue, const Array& weights, int up, int down, int lead, const Array& input,
         int64_t start, const Array& head, const Array& output) {
  require(up >= 1 && down >= 1 && lead >= 0 && std::max({up, down, lead}) <= kLongestPeriod, "the period",
          "is out of range");
  require(weights.shape.size() == 3 && weights.size() > 0, "weights", "must be (bands, taps, outputs)");
  const int taps = weights.shape[1];
  const ResampleBands bands{weights.dense<float>("weights", int64_t{taps} * round_up(up, kBandOutputs)), up,
                            down, taps, lead};
  launch_resampling("resample_bands", queue, input, start, head, output,
                    [&](const Resampling& op, const Queue& on) { resample_bands(op, bands, on); });
}

const Binding binding([](py::module_& module) { module.def("resample_bands", run); });

}  // namespace
}  // namespace dcf
