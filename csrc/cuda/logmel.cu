// The general forward kernel: any FFT size and any option, in one launch.
#include "cuda/logmel_frames.cuh"
#include "cuda/logmel_preparation.h"
#include "cuda/logmel_registers.h"

namespace dcf {
namespace {

template <bool Overflow>
__global__ void __launch_bounds__(kFrameThreads, 2)
    forward_kernel(LogMel op, FrameLayout layout, FeatureView out) {
  for_each_frame<Overflow>(op, layout, [&](FrameRow& row) {
    const auto write = [&](int i, float value) {
      if (row.exists) out.frame(row.clip, row.frame)[i * out.value_stride] = value;
    };
    for_each_bin(op, row, layout.size, [&](int k, Complex<float> bin) {
      if (op.is_complex()) {
        write(2 * k, bin.re);
        write(2 * k + 1, bin.im);
      } else if (op.filters.bands) {
        row.spare.floats()[k] = raised(norm(bin), op.power);
      } else {
        write(k, compressed(raised(norm(bin), op.power), op.log));
      }
    });
    if (!op.filters.bands) return;
    close_for_filters(row.spare.floats(), op.bins());
    __syncthreads();
    row.share(op.filters.size,
              [&](int i) { write(i, compressed(filtered(op.filters, i, row.spare.floats()), op.log)); });
  });
}

}  // namespace

bool logmel_forward(const LogMel& op, const FeatureView& out, const Queue& queue) {
  if (op.preparation.enabled) return logmel_forward(on_prepared_frames(op, queue), out, queue);
  if (try_logmel_in_registers(op, out, queue)) return true;
  launch_frames(forward_kernel<false>, forward_kernel<true>, op, 0, queue, out);
  return true;
}

}  // namespace dcf
