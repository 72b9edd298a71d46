#include "cpu/resample_fft.h"

#include "bindings/resample.h"

namespace dcf {
namespace {

constexpr int kLargestBlock = 1 << 20;

py::capsule make_plan(int inputs, int outputs, int input_hop, int output_hop, int lead,
                      const Array& response) {
  for (const int size : {inputs, outputs}) {
    require(size % kBlockMultiple == 0 && size >= kBlockMultiple * kBlockMultiple && size <= kLargestBlock,
            "a block", "has the wrong size");
  }
  require(input_hop >= 1 && input_hop <= inputs && output_hop >= 1 && output_hop <= outputs, "a hop",
          "is out of range");
  require(lead >= 0 && lead <= inputs && lead % kBlockMultiple == 0, "lead", "is out of range");
  const float* gains = response.dense<float>("response", std::min(inputs, outputs) / 2);
  return py::capsule(new FftResampler({inputs, outputs, input_hop, output_hop, lead}, gains),
                     [](void* made) { delete static_cast<FftResampler*>(made); });
}

void run(const py::capsule& plan, const Array& input, int64_t start, const Array& head, const Array& output) {
  const FftResampler& resampler = *plan.get_pointer<FftResampler>();
  launch_resampling("resample_fft", py::none(), input, start, head, output,
                    [&](const Resampling& op, const Queue&) { resampler.run(op); });
}

const Binding binding([](py::module_& module) {
  module.def("resample_fft_plan", make_plan);
  module.def("resample_fft", run);
});

}  // namespace
}  // namespace dcf
