// Winograd's one-dimensional transforms on the points 0, some pairs +-a, and infinity, in that order.
//
// A correlation is project(expand_filter(g) * expand_overlapping(d)), and its filter's gradient is
// project_filter(expand(dy) * expand_overlapping(d)).
#pragma once

#include <array>

#include "cpu/simd.h"

namespace dcf {

template <int kPoints>
struct Winograd {
  static constexpr int kPairs = kPoints / 2 - 1;

  // Chosen for the least float32 error among numbers whose powers float32 holds exactly.
  static constexpr double point(int pair) {
    if (kPoints == 4) return 1;
    if (kPoints == 6) return pair == 0 ? 0.6875 : 1.5;
    return pair == 0 ? 0.5 : pair;
  }

  // The product of (z - a^2) over every pair but `skipped`, lowest power first.
  static constexpr std::array<double, kPairs + 1> vanishing(int skipped) {
    std::array<double, kPairs + 1> coefficients{1};
    for (int pair = 0; pair < kPairs; ++pair) {
      if (pair == skipped) continue;
      for (int i = kPairs; i >= 0; --i) {
        coefficients[i] = (i ? coefficients[i - 1] : 0) - point(pair) * point(pair) * coefficients[i];
      }
    }
    return coefficients;
  }

  struct Tables {
    float all[kPairs + 1], others[kPairs][kPairs], points[kPairs];
    // Indexed by whether they are for filters, which carry the interpolation's denominators.
    float at_zero[2], powers[2][kPairs][kPoints];
  };

  static constexpr Tables tabulate() {
    Tables tables{};
    for (int i = 0; i <= kPairs; ++i) tables.all[i] = vanishing(-1)[i];
    tables.at_zero[0] = 1;
    tables.at_zero[1] = 1 / vanishing(-1)[0];
    for (int pair = 0; pair < kPairs; ++pair) {
      const double a = point(pair);
      double denominator = 0, power = 1;
      for (int i = kPairs - 1; i >= 0; --i) {
        tables.others[pair][i] = vanishing(pair)[i];
        denominator = denominator * a * a + vanishing(pair)[i];
      }
      tables.points[pair] = a;
      for (int i = 0; i < kPoints; ++i, power *= a) {
        tables.powers[0][pair][i] = power;
        tables.powers[1][pair][i] = power / (2 * a * a * denominator);
      }
    }
    return tables;
  }

  static constexpr Tables kTables = tabulate();

  // The sum of coefficients[i] * values[2 i]. The last coefficient is one.
  template <int count>
  static DCF_INLINE Vec alternate_sum(const float (&coefficients)[count], const Vec* values) {
    Vec sum = values[2 * count - 2];
    DCF_UNROLL
    for (int i = count - 2; i >= 0; --i) sum += coefficients[i] * values[2 * i];
    return sum;
  }

  struct ExpandOverlapping {
    static constexpr int kIn = kPoints, kOut = kPoints;

    static DCF_INLINE void apply(const Vec* in, Vec* out) {
      out[0] = alternate_sum(kTables.all, in);
      out[kPoints - 1] = alternate_sum(kTables.all, in + 1);
      DCF_UNROLL
      for (int pair = 0; pair < kPairs; ++pair) {
        const Vec even = alternate_sum(kTables.others[pair], in + 2);
        const Vec odd = alternate_sum(kTables.others[pair], in + 1);
        out[2 * pair + 1] = even + kTables.points[pair] * odd;
        out[2 * pair + 2] = even - kTables.points[pair] * odd;
      }
    }
  };

  // A polynomial's values at the points.
  template <int count, bool is_filter>
  struct Expand {
    static constexpr int kIn = count, kOut = kPoints;

    static DCF_INLINE void apply(const Vec* in, Vec* out) {
      out[0] = kTables.at_zero[is_filter] * in[0];
      out[kPoints - 1] = in[count - 1];
      DCF_UNROLL
      for (int pair = 0; pair < kPairs; ++pair) {
        const float* powers = kTables.powers[is_filter][pair];
        Vec halves[2] = {powers[0] * in[0], powers[1] * in[1]};
        DCF_UNROLL
        for (int i = 2; i < count; ++i) halves[i % 2] += powers[i] * in[i];
        out[2 * pair + 1] = halves[0] + halves[1];
        out[2 * pair + 2] = halves[0] - halves[1];
      }
    }
  };

  // The transpose of Expand.
  template <int count, bool is_filter>
  struct Project {
    static constexpr int kIn = kPoints, kOut = count;

    static DCF_INLINE void apply(const Vec* in, Vec* out) {
      DCF_UNROLL
      for (int i = 0; i < count; ++i) out[i] = -Vec{};  // unlike +0, adding to -0 costs nothing
      out[0] = kTables.at_zero[is_filter] * in[0];
      out[count - 1] = in[kPoints - 1];
      DCF_UNROLL
      for (int pair = 0; pair < kPairs; ++pair) {
        const Vec halves[2] = {in[2 * pair + 1] + in[2 * pair + 2], in[2 * pair + 1] - in[2 * pair + 2]};
        DCF_UNROLL
        for (int i = 0; i < count; ++i) out[i] += kTables.powers[is_filter][pair][i] * halves[i % 2];
      }
    }
  };
};

}  // namespace dcf
