// One pass of a tiled convolution over a map, forwards or backwards.
//
// The input's gradient is a convolution of the output's. The filters' gradient multiplies those same
// transformed tiles by the input's, so a backward pass makes both while its tiles are in cache.
#pragma once

#include <functional>

#include "cpu/winograd_plan.h"

namespace dcf {

struct WinogradPass {
  const Source& source;
  // Takes each patch of the result. Without it, the convolution itself is skipped.
  std::function<void(const Patch&, View, int part)> take;
  const Source* destination = nullptr;  // memory that `take` touches, to be fetched ahead
  // For the filters' gradient: the forward convolution's input, and where to write.
  const Source* forward_input = nullptr;
  float* grad_filters = nullptr;
};

void run(const WinogradPlan& plan, const WinogradPass& pass, const Queue& queue);

}  // namespace dcf
