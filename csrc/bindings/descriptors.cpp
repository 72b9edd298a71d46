#include "cpu/descriptors.h"

#include <array>

#include "bindings/precision.h"

namespace dcf {
namespace {

template <class T>
Spectra<T> spectra_of(const Array& array) {
  require(array.dtype == dtype_of<T>() && array.shape.size() == 3 && array.size() > 0, "spectra",
          "must be floating-point (clips, bins, frames)");
  const auto &shape = array.shape, &strides = array.strides;
  return {
      static_cast<const T*>(array.data), shape[0], shape[1], shape[2], strides[0], strides[1], strides[2]};
}

// Runs kernel(spectra, out), which gives `width` values for each frame.
template <class Kernel>
bool describe(const char* name, const Array& array, int64_t width, const Array& out, const Kernel& kernel) {
  return in_precision_of(array, [&]<class T>(T) {
    const Spectra<T> spectra = spectra_of<T>(array);
    T* values = out.dense<T>("out", spectra.clips * width * spectra.frames);
    return launch_for_result(name, [&] { return kernel(spectra, values); });
  });
}

bool moments(const Array& array, const Array& out) {
  return describe("spectral_moments", array, 3, out,
                  [](auto& spectra, auto* values) { return spectral_moments(spectra, values); });
}

bool rolloff(const Array& array, const Array& out, double share) {
  return describe("spectral_rolloff", array, 1, out,
                  [&](auto& spectra, auto* values) { return spectral_rolloff(spectra, share, values); });
}

bool flatness(const Array& array, const Array& out, double floor, double power) {
  return describe("spectral_flatness", array, 1, out, [&](auto& spectra, auto* values) {
    return spectral_flatness(spectra, floor, power, values);
  });
}

bool extremes(const Array& array, const Array& out, const std::vector<std::array<int64_t, 3>>& ranges) {
  std::vector<ContrastBand> bands;
  for (const auto& [begin, end, count] : ranges) {
    require(
        array.shape.size() == 3 && begin >= 0 && end <= array.shape[1] && count >= 1 && count <= end - begin,
        "a band", "does not fit the bins");
    bands.push_back({begin, end, count});
  }
  return describe("spectral_extremes", array, 2 * bands.size(), out,
                  [&](auto& spectra, auto* values) { return spectral_extremes(spectra, bands, values); });
}

// `out` is (2, room): frequencies, then heights.
int64_t peaks(const Array& array, int64_t begin, int64_t end, double share, double hz_per_bin,
              const Array& out) {
  return in_precision_of(array, [&]<class T>(T) {
    const Spectra<T> spectra = spectra_of<T>(array);
    require(spectra.bin_stride == 1 && 0 < begin && begin < end && end < spectra.bins, "the bins",
            "must be contiguous, and reach past the range");
    const int64_t room = spectra.clips * spectra.frames * ceil_div(end - begin, 2);
    T* hz = out.dense<T>("out", 2 * room);
    return launch_for_result("spectral_peaks", [&] {
      return spectral_peaks(spectra, begin, end, share, hz_per_bin, hz, hz + room);
    });
  });
}

// Runs kernel(framing, samples, out) on (clips, samples) and (clips, frames).
template <class Kernel>
void measure(const char* name, const Array& samples, int64_t start, int64_t length, int64_t hop,
             const Array& out, const Kernel& kernel) {
  require(samples.shape.size() == 2 && out.shape.size() == 2 && length >= 1 && hop >= 1, "the frames",
          "have the wrong axes or sizes");
  const Framing framing{samples.shape[0], samples.shape[1], start, length, hop, out.shape[1]};
  in_precision_of(samples, [&]<class T>(T) {
    const T* given = samples.dense<T>("samples", samples.size());
    T* values = out.dense<T>("out", framing.clips * framing.frames);
    launch_kernel(name, py::none(), [&](auto&) { kernel(framing, given, values); });
  });
}

void mean_squares(const Array& samples, int64_t start, int64_t length, int64_t hop, const Array& out) {
  measure("frame_mean_squares", samples, start, length, hop, out,
          [](auto& framing, auto* given, auto* values) { frame_mean_squares(framing, given, values); });
}

void crossings(const Array& samples, int64_t start, int64_t length, int64_t hop, const Array& out,
               double threshold) {
  measure("frame_crossings", samples, start, length, hop, out, [&](auto& framing, auto* given, auto* values) {
    frame_crossings(framing, given, threshold, values);
  });
}

const Binding binding([](py::module_& module) {
  module.def("spectral_moments", moments);
  module.def("spectral_rolloff", rolloff);
  module.def("spectral_flatness", flatness);
  module.def("spectral_extremes", extremes);
  module.def("spectral_peaks", peaks);
  module.def("frame_mean_squares", mean_squares);
  module.def("frame_crossings", crossings);
});

}  // namespace
}  // namespace dcf
