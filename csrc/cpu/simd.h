// The compiler's vector types at this module's width. Their operators are a float's.
#pragma once

#include <cstring>

#ifdef __AVX512F__
#include <immintrin.h>
#endif

#include "common/portable.h"

namespace dcf {

constexpr int kLanes = DCF_LANES;

using Vec = float __attribute__((vector_size(kLanes * sizeof(float))));
using IntVec = int32_t __attribute__((vector_size(kLanes * sizeof(int32_t))));
// A typedef, because clang ignores `aligned` in a `using` alias.
typedef float UnalignedVec __attribute__((vector_size(kLanes * sizeof(float)), aligned(alignof(float))));

DCF_INLINE Vec broadcast(float value) { return value - Vec{}; }
DCF_INLINE Vec load(const float* source) { return *reinterpret_cast<const UnalignedVec*>(source); }
DCF_INLINE void store(float* target, Vec value) { *reinterpret_cast<UnalignedVec*>(target) = value; }

// The first `count` lanes; the rest are zero.
DCF_INLINE Vec load_first(const float* source, int count) {
#if defined(__AVX512F__) && DCF_LANES == 16
  return _mm512_maskz_loadu_ps((1u << count) - 1, source);
#else
  if (__builtin_expect(count == kLanes, 1)) return load(source);
  float lanes[kLanes];
  DCF_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane < count ? source[lane] : 0.0f;
  return load(lanes);
#endif
}

DCF_INLINE void store_first(float* target, Vec value, int count) {
#if defined(__AVX512F__) && DCF_LANES == 16
  _mm512_mask_storeu_ps(target, (1u << count) - 1, value);
#else
  if (__builtin_expect(count == kLanes, 1)) return store(target, value);
  float lanes[kLanes];
  store(lanes, value);
  DCF_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) {
    if (lane < count) target[lane] = lanes[lane];
  }
#endif
}

}  // namespace dcf
