// Vectors of float or of double, for kernels that keep their input's precision, and their log and exp.
#pragma once

#include <cmath>
#include <limits>
#include <numbers>

#include "cpu/simd.h"

namespace dcf {

template <class T>
struct Pack {
  using Integer = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;
  typedef T Values __attribute__((vector_size(sizeof(Vec))));
  typedef Integer Bits __attribute__((vector_size(sizeof(Vec))));
  static constexpr int kSize = sizeof(Vec) / sizeof(T);

  static DCF_INLINE Values all(T value) { return value - Values{}; }
  static DCF_INLINE Values max(Values a, Values b) { return a > b ? a : b; }
  static DCF_INLINE Values min(Values a, Values b) { return a < b ? a : b; }

  static DCF_INLINE Values load(const T* source) {
    Values values;
    std::memcpy(&values, source, sizeof values);
    return values;
  }

  // The lanes from `count` on are zero.
  static DCF_INLINE Values load(const T* source, int64_t count) {
    if (count >= kSize) return load(source);
    Values values{};
    std::memcpy(&values, source, count * sizeof(T));
    return values;
  }

  static DCF_INLINE void store(T* target, Values values) { std::memcpy(target, &values, sizeof values); }

  static DCF_INLINE void store(T* target, Values values, int64_t count) {
    if (count >= kSize) return store(target, values);
    const Values copy = values;
    std::memcpy(target, &copy, count * sizeof(T));
  }

  static DCF_INLINE T sum(Values values) {
    T total = 0;
    for (int lane = 0; lane < kSize; ++lane) total += values[lane];
    return total;
  }

  static DCF_INLINE T largest(Values values) {
    T peak = values[0];
    for (int lane = 1; lane < kSize; ++lane) peak = values[lane] > peak ? values[lane] : peak;
    return peak;
  }

  // For positive normal numbers.
  static DCF_INLINE Values log(Values x) {
    const Bits exponent = (bits(x) - bits(all(std::numbers::sqrt2_v<T> / 2))) >> kMantissaBits;
    const Values mantissa = values(bits(x) - (exponent << kMantissaBits));
    // ln m = 2 (s + s^3 / 3 + s^5 / 5 + ...), and |s| < 0.172.
    const Values s = (mantissa - 1) / (mantissa + 1), squared = s * s;
    constexpr int kTerms = sizeof(T) == 4 ? 4 : 10;
    Values series = all(T{2} / (2 * kTerms - 1));
    DCF_UNROLL
    for (int term = kTerms - 1; term > 0; --term) series = series * squared + T{2} / (2 * term - 1);
    return s * series + (values(bits(all(kRounder)) + exponent) - kRounder) * std::numbers::ln2_v<T>;
  }

  // For x of at least 0.
  static DCF_INLINE Values log1p(Values x) {
    const Values rounded = x + 1;
    return log(rounded) + (x - (rounded - 1)) / rounded;
  }

  // These two saturate near the ends of the type's range.
  static DCF_INLINE Values exp(Values x) {
    const auto [scale, rest] = reduced(x);
    return scale * rest + scale;
  }

  static DCF_INLINE Values expm1(Values x) {
    const auto [scale, rest] = reduced(x);
    return scale * rest + (scale - 1);
  }

 private:
  static constexpr int kMantissaBits = std::numeric_limits<T>::digits - 1;
  // Adding this rounds to a whole number, and leaves that number in the lowest bits.
  static constexpr T kRounder = T(Integer{3} << (kMantissaBits - 1));

  static DCF_INLINE Bits bits(Values x) { return reinterpret_cast<Bits>(x); }
  static DCF_INLINE Values values(Bits x) { return reinterpret_cast<Values>(x); }

  // exp(x) = scale (1 + rest), where scale is a power of two.
  struct Reduced {
    Values scale, rest;
  };

  static DCF_INLINE Reduced reduced(Values x) {
    constexpr T kLimit = (std::numeric_limits<T>::max_exponent - 2) * std::numbers::ln2_v<T>;
    x = min(max(x, all(-kLimit)), all(kLimit));
    const Values shifted = x * std::numbers::log2e_v<T> + kRounder, whole = shifted - kRounder;
    // ln 2 in two parts, of which the first has few enough digits for an exact product.
    const Values r = x - whole * T(0.693359375) + whole * T(2.121944400546905827679e-4);
    constexpr int kTerms = sizeof(T) == 4 ? 7 : 13;
    Values series = all(1);
    DCF_UNROLL
    for (int term = kTerms; term > 1; --term) series = series * (r * (T{1} / term)) + 1;
    return {values((bits(shifted) << kMantissaBits) + bits(all(1))), series * r};
  }
};

}  // namespace dcf
