// The log-mel kernel's functions of whole vectors, and the transposition between samples and frames.
#pragma once

#include <algorithm>
#include <limits>

#include "common/logmel.h"
#include "cpu/simd.h"

namespace dcf {

template <>
struct Math<Vec> {
  static DCF_INLINE Vec all(float value) { return broadcast(value); }

  static DCF_INLINE Vec sqrt(Vec x) {
    Vec root;
    for (int lane = 0; lane < kLanes; ++lane) root[lane] = __builtin_sqrtf(x[lane]);
    return root;
  }

  static Vec pow(Vec x, float exponent) {
    for (int lane = 0; lane < kLanes; ++lane) x[lane] = powf(x[lane], exponent);
    return x;
  }

  // For positive normal numbers; infinity and NaN stay as they are.
  static DCF_INLINE Vec log2(Vec x) {
    constexpr int32_t kRootOfHalf = 0x3f3504f3;
    const IntVec exponent = (reinterpret_cast<IntVec>(x) - kRootOfHalf) >> 23;
    const Vec mantissa = reinterpret_cast<Vec>(reinterpret_cast<IntVec>(x) - exponent * (1 << 23));
    // ln m = 2 (s + s^3 / 3 + s^5 / 5 + ...), and |s| < 0.172.
    const Vec s = (mantissa - 1) / (mantissa + 1), squared = s * s;
    constexpr float kFirst = 2.88539008178f;
    const Vec series = kFirst + squared * (kFirst / 3 + squared * (kFirst / 5 + squared * (kFirst / 7)));
    return x < std::numeric_limits<float>::infinity() ? s * series + __builtin_convertvector(exponent, Vec)
                                                      : x;
  }
};

// Lane i of the result is lane Source(i) of a and b, laid end to end.
template <auto Source>
DCF_INLINE Vec shuffled(Vec a, Vec b) {
  return [&]<int... Lane>(std::integer_sequence<int, Lane...>) __attribute__((always_inline)) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, Source(Lane)...);
#else
    return __builtin_shuffle(a, b, IntVec{Source(Lane)...});
#endif
  }(std::make_integer_sequence<int, kLanes>{});
}

namespace transpose_detail {

template <int Run, int Group, bool Upper>
constexpr int interleaving(int lane) {
  const int run = lane % Group / Run;
  return lane / Group * Group + Upper * Group / 2 + run / 2 * Run + lane % Run + run % 2 * kLanes;
}

// Takes runs of `Run` lanes from a and b in turn, within each group of `Group` lanes. The groups' first
// halves go to a, and their second halves to b.
template <int Run, int Group>
DCF_INLINE void interleave(Vec& a, Vec& b) {
  const Vec lower = shuffled<interleaving<Run, Group, false>>(a, b);
  b = shuffled<interleaving<Run, Group, true>>(a, b);
  a = lower;
}

template <int Run>
DCF_INLINE void swap_blocks(Vec (&rows)[kLanes]) {
  if constexpr (Run < kLanes) {
    DCF_UNROLL
    for (int row = 0; row < kLanes; ++row) {
      if (!(row & Run)) interleave<Run, 2 * Run>(rows[row], rows[row + Run]);
    }
    swap_blocks<2 * Run>(rows);
  }
}

}  // namespace transpose_detail

DCF_INLINE void transpose(Vec (&rows)[kLanes]) {
  using namespace transpose_detail;
  // Within 128 bits first, where every instruction set has a cheap shuffle.
  DCF_UNROLL
  for (int row = 0; row < kLanes; row += 4) {
    interleave<1, 4>(rows[row], rows[row + 1]);
    interleave<1, 4>(rows[row + 2], rows[row + 3]);
    interleave<2, 4>(rows[row], rows[row + 2]);
    interleave<2, 4>(rows[row + 1], rows[row + 3]);
    std::swap(rows[row + 1], rows[row + 2]);
  }
  swap_blocks<4>(rows);
}

// Lane i of the result is the sum of the lanes of rows[i]. It overwrites the rows.
template <int Run = 1>
DCF_INLINE Vec row_sums(Vec (&rows)[kLanes]) {
  if constexpr (Run == kLanes) {
    return rows[0];
  } else {
    DCF_UNROLL
    for (int row = 0; row < kLanes; row += 2 * Run) {
      transpose_detail::interleave<Run, std::max(4, 2 * Run)>(rows[row], rows[row + Run]);
      rows[row] += rows[row + Run];
    }
    return row_sums<2 * Run>(rows);
  }
}

}  // namespace dcf
