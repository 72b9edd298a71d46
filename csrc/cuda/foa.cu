// One row of a block takes a frame's four channels in turn. No spectrum reaches device memory.
#include "common/foa.h"
#include "cuda/logmel_frames.cuh"

namespace dcf {
namespace {

// A frame keeps W's bins, the summed power and each axis's intensity, in rows that filters can read.
constexpr int kFieldRows = 3 + kFoaAxes;
DCF_INLINE int field_pitch(const LogMel& op) { return (op.bins() + 6) / 4 * 4; }

template <bool Overflow>
__global__ void __launch_bounds__(kFrameThreads, 2)
    foa_kernel(LogMel op, FrameLayout layout, FeatureView out) {
  for_each_frame<Overflow>(op, layout, [&](FrameRow& row) {
    const int pitch = field_pitch(op);
    float *w_re = row.extra, *w_im = w_re + pitch, *power = w_im + pitch, *intensity = power + pitch;
    const int64_t recording = row.clip;
    const auto write = [&](int map, int i, float value) {
      if (row.exists) out.frame(recording * kFoaMaps + map, row.frame)[i * out.value_stride] = value;
    };
    for (int channel = 0; channel < kFoaChannels; ++channel) {
      row.clip = recording * kFoaChannels + channel;
      for_each_bin(op, row, layout.size, [&](int k, Complex<float> bin) {
        const float squared = norm(bin);
        row.spare.floats()[k] = raised(squared, op.power);
        if (channel == 0) {
          w_re[k] = bin.re, w_im[k] = bin.im, power[k] = squared;
        } else {
          intensity[foa_axis(channel) * pitch + k] = active_intensity(Complex<float>{w_re[k], w_im[k]}, bin);
          power[k] += squared;
        }
      });
      close_for_filters(row.spare.floats(), op.bins());
      __syncthreads();
      row.share(op.filters.size, [&](int i) {
        write(channel, i, compressed(filtered(op.filters, i, row.spare.floats()), op.log));
      });
    }
    row.share(op.bins(), [&](int k) {
      const float scale = intensity_scale(power[k]);
      for (int axis = 0; axis < kFoaAxes; ++axis) intensity[axis * pitch + k] *= scale;
    });
    for (int axis = 0; axis < kFoaAxes; ++axis) close_for_filters(intensity + axis * pitch, op.bins());
    __syncthreads();
    for (int axis = 0; axis < kFoaAxes; ++axis) {
      row.share(op.filters.size, [&](int i) {
        write(kFoaChannels + axis, i, filtered(op.filters, i, intensity + axis * pitch));
      });
    }
  });
}

}  // namespace

void foa_features(const LogMel& op, const FeatureView& out, const Queue& queue) {
  launch_frames(foa_kernel<false>, foa_kernel<true>, op, kFieldRows * field_pitch(op), queue, out);
}

}  // namespace dcf
