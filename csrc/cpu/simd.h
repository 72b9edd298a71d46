// The compiler's vector types at this module's width. Their operators are a float's.
#pragma once

#include <cstring>

#include "common/portable.h"

namespace dcf {

constexpr int kLanes = DCF_LANES;

using Vec = float __attribute__((vector_size(kLanes * sizeof(float))));
using IntVec = int32_t __attribute__((vector_size(kLanes * sizeof(int32_t))));
using UnalignedVec = float __attribute__((vector_size(kLanes * sizeof(float)), aligned(alignof(float))));

DCF_INLINE Vec broadcast(float value) { return value - Vec{}; }
DCF_INLINE Vec load(const float* source) { return *reinterpret_cast<const UnalignedVec*>(source); }
DCF_INLINE void store(float* target, Vec value) { *reinterpret_cast<UnalignedVec*>(target) = value; }

// The first `count` lanes; the rest are zero.
DCF_INLINE Vec load_first(const float* source, int count) {
  if (count == kLanes) return load(source);
  Vec value{};
  std::memcpy(&value, source, count * sizeof(float));
  return value;
}

DCF_INLINE void store_first(float* target, Vec value, int count) {
  if (count == kLanes) return store(target, value);
  std::memcpy(target, &value, count * sizeof(float));
}

}  // namespace dcf
