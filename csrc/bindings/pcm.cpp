#include "cpu/pcm.h"

#include "bindings/module.h"

namespace dcf {
namespace {

// `samples` is (channels, samples) with any strides. `out` has as many rows, or one for their mean.
void to_floats(const Array& samples, const Array& out) {
  const DType dtype = samples.dtype;
  require(
      dtype == DType::int16 || dtype == DType::int32 || dtype == DType::float32 || dtype == DType::float64,
      "samples", "must be int16, int32, float32 or float64");
  require(samples.shape.size() == 2 && out.shape.size() == 2 && out.dtype == DType::float32, "out",
          "must be float32, with two axes like the samples");
  const Pcm pcm{samples.data,      dtype, samples.shape[0], samples.shape[1], samples.strides[0],
                samples.strides[1]};
  const bool mix = out.shape[0] == 1 && pcm.channels > 1;
  require((mix || out.shape[0] == pcm.channels) && out.shape[1] == pcm.samples, "out", "has the wrong shape");
  if (out.size() == 0) return;
  require(out.strides[1] == 1 || pcm.samples == 1, "a row", "is not contiguous");
  launch_kernel("pcm_to_floats", py::none(),
                [&](auto&) { pcm_to_floats(pcm, mix, static_cast<float*>(out.data), out.strides[0]); });
}

void unpack(const Array& bytes, const Array& out) {
  const uint8_t* source = bytes.dense<uint8_t>("bytes", 3 * out.size());
  int32_t* target = out.dense<int32_t>("out", out.size());
  launch_kernel("unpack_24_bit", py::none(), [&](auto&) { unpack_24_bit(source, out.size(), target); });
}

const Binding binding([](py::module_& module) {
  module.def("pcm_to_floats", to_floats);
  module.def("unpack_24_bit", unpack);
});

}  // namespace
}  // namespace dcf
