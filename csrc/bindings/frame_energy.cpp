#include "cpu/frame_energy.h"

#include "bindings/module.h"

namespace dcf {
namespace {

void energy(py::handle queue, const py::capsule& plan, const Array& waveform, int64_t start,
            const Array& out) {
  require(waveform.shape.size() == 1 && waveform.dtype == DType::float32, "waveform",
          "must be one float32 clip");
  const LogMel op{*plan.get_pointer<LogMelPlan>(),
                  waveform.data,
                  waveform.dtype,
                  1,
                  waveform.shape[0],
                  0,
                  waveform.strides[0],
                  nullptr,
                  start,
                  out.size()};
  require(op.preparation.enabled, "the plan", "must have a preparation");
  float* energies = out.dense<float>("out", op.frames);
  if (op.frames > 0) launch_kernel("frame_energy", queue, [&](auto&) { frame_energy(op, energies); });
}

const Binding binding([](py::module_& module) { module.def("frame_energy", energy); });

}  // namespace
}  // namespace dcf
