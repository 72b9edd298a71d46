// The power spectrum of one frame, spread over the vector lanes.
//
// It takes more shuffles than FrameFft, but a long frame stays in the L1 cache, and a few frames cost no more
// than their share.
#pragma once

#include "cpu/lane_fft.h"

namespace dcf {

// Samples 2 m and 2 m + 1 are one complex value, and lane l transforms the values with m % kLanes == l.
// A transposition and a transform of length kLanes then join the lanes.
class WideFft {
 public:
  static bool suits(int size);
  explicit WideFft(int size);

  int size() const { return size_; }
  int workspace() const { return strands_.workspace() + 2 * (vectors_ + 1); }  // in vectors
  float window_scale() const { return 0.5f; }

  // The squared magnitude of each bin, somewhere in `work`. A whole vector may be read from any bin.
  float* squared_bins(const float* frame, const float* window, Vec* work) const;

 private:
  void join_lanes(Vec* strands, Vec* real, Vec* imaginary) const;

  int size_, vectors_;  // vectors_ * kLanes complex values
  LaneFft strands_;
  std::vector<Complex<Vec>> twiddles_, roots_;
};

}  // namespace dcf
