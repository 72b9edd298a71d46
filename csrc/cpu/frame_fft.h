// The windowed real FFT of kLanes frames at once, and its adjoint.
#pragma once

#include <algorithm>

#include "cpu/lane_fft.h"
#include "cpu/vector_math.h"

namespace dcf {

// Memory that the next frames will be read from, in an order that the hardware cannot predict. Fetching it a
// little at a time, between pieces of arithmetic, hides the wait.
struct Upcoming {
  uintptr_t address = 0;
  int64_t lines = 0;
  static constexpr int kLineBytes = 64;

  void divide(int parts) { lines = ceil_div(lines, parts); }
  void fetch_part() {
    for (int i = 0; i < lines; ++i, address += kLineBytes)
      __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
  }
};

// An even size is a complex transform of half the length, with samples 2 m and 2 m + 1 as one value.
class FrameFft {
 public:
  explicit FrameFft(int size);

  int size() const { return size_; }
  int workspace() const { return complex_.workspace() + 2; }  // in vectors
  const Slot* bin_slots() const { return bin_slots_.data(); }
  // What the window must be multiplied by, for both directions.
  float window_scale() const { return is_even() ? 0.5f : 1.0f; }

  // Leaves bin k at bin_slots()[k], or with `Squared` its squared magnitude in the real part's place.
  // Up to kLanes - 1 floats past the end of each frame and of the window are read, and ignored.
  template <bool Squared>
  void forward(const float* const (&frames)[kLanes], const float* window, Vec* work, Upcoming upcoming) const;

  // Takes the conjugate of each bin's gradient at bin_slots() of `spectrum`. `sample` then reads the result.
  void adjoint(Vec* spectrum, Vec* work) const;

  DCF_INLINE Vec sample(Vec* work, int n) const {
    if (!is_even()) return at(work, complex_.output_slot(n)).re;
    const Complex<Vec>& pair = at(work, complex_.output_slot(n / 2));
    return n % 2 ? -pair.im : pair.re;
  }

 private:
  // Bins k and size / 2 - k, which come from the same two values of the complex transform.
  struct Mirror {
    Slot low, high;
    Complex<float> root;
  };

  bool is_even() const { return size_ % 2 == 0; }
  template <bool Squared>
  void split(Vec* work, int row) const;

  int size_;
  LaneFft complex_;
  std::vector<Slot> bin_slots_;
  std::vector<Complex<float>> roots_;
  // Entry r holds the mirrors between rows r and rows() - r of the complex transform.
  std::vector<std::vector<Mirror>> mirrors_;
};

}  // namespace dcf
