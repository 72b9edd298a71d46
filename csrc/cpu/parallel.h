// Work sharing. A fixed thread count gives a fixed split, so sums repeat bit for bit.
#pragma once

#include <algorithm>
#include <cstdint>

#ifdef _OPENMP
#include <omp.h>
#endif

#include "cpu/runtime.h"

namespace dcf {

// How many parts to split `count` items into, so that none has fewer than `grain`.
inline int part_count(int64_t count, int64_t grain = 1) {
  return static_cast<int>(std::clamp<int64_t>(count / std::max<int64_t>(grain, 1), 1, thread_count()));
}

// Calls body(part, begin, end) once for each of `parts` even ranges of [0, count). It must not throw.
template <class Body>
void parallel_for(int64_t count, int parts, const Body& body) {
  if (parts == 1) return body(0, int64_t{0}, count);
  // The whole team, even for fewer parts: GNU OpenMP ends and restarts threads when the team's size changes.
#pragma omp parallel for schedule(static, 1)
  for (int part = 0; part < parts; ++part) body(part, count * part / parts, count * (part + 1) / parts);
}

}  // namespace dcf
