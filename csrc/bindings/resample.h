// The checks that both resampling kernels share.
#pragma once

#include "bindings/module.h"
#include "common/resample.h"

namespace dcf {

// Launches kernel(op, queue) on (rows, samples) arrays, and then adds the head if there is one.
template <class Kernel>
void launch_resampling(const char* name, py::handle queue, const Array& input, int64_t start,
                       const Array& head, const Array& output, const Kernel& kernel) {
  for (const Array* rows : {&input, &output}) {
    require(rows->dtype == DType::float32 && rows->shape.size() == 2, "input and output",
            "must be float32 of shape (rows, samples)");
    require(rows->strides[1] == 1 || rows->shape[1] <= 1 || rows->size() == 0, "a row", "is not contiguous");
  }
  require(input.shape[0] == output.shape[0], "input and output", "differ in rows");
  const Resampling op{static_cast<const float*>(input.data),
                      static_cast<float*>(output.data),
                      input.shape[0],
                      input.shape[1],
                      output.shape[1],
                      input.strides[0],
                      output.strides[0],
                      start};
  ResampleHead table{};
  if (head.given) {
    require(head.shape.size() == 2 && head.size() > 0 && start == 0, "head",
            "must be a matrix, at the start");
    table = {head.dense<float>("head", head.size()), static_cast<int>(head.shape[0]),
             static_cast<int>(head.shape[1])};
  }
  if (output.size() == 0) return;
  launch_kernel(name, queue, [&](const Queue& on) {
    kernel(op, on);
    if (table.weights) add_resample_head(op, table, on);
  });
}

}  // namespace dcf
