// What a pass over a chain needs besides its units' kernels.
#pragma once

#include <vector>

#include "common/portable.h"

namespace dcf {

// Scratch memory that the launches of one pass share. They are on one stream, so they take turns.
struct Workspace {
  unsigned char* memory;
  size_t size;
  size_t wanted = 0;  // the size that would have served every launch so far

  // Runs `launch` on a queue whose scratch comes from here, or from `queue` where that does not fit.
  void lend(const Queue& queue, const std::function<void(const Queue&)>& launch);
};

// A convolution's filters, or their gradient, of fewer than 2^31 values. The target is dense.
struct FilterCopy {
  const void* source;
  void* target;
  uint32_t sizes[4];   // in the target's order, the fastest axis last
  int64_t strides[4];  // the source's, along those axes
};

// One of the two dtypes is float32. Many copies share a launch.
void copy_filters(const std::vector<FilterCopy>& copies, DType from, DType to, const Queue& queue);

}  // namespace dcf
