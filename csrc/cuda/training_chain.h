// Scratch memory that the launches of one pass over a chain share. They are on one stream, so they take
// turns.
#pragma once

#include "common/portable.h"

namespace dcf {

struct Workspace {
  unsigned char* memory;
  size_t size;
  size_t wanted = 0;  // the size that would have served every launch so far

  // Runs `launch` on a queue whose scratch comes from here, or from `queue` where that does not fit.
  void lend(const Queue& queue, const std::function<void(const Queue&)>& launch);
};

}  // namespace dcf
