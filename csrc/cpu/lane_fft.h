// Complex FFTs of any size, one transform in each vector lane, so that butterflies need no shuffles.
#pragma once

#include <memory>
#include <vector>

#include "common/fft.h"
#include "cpu/simd.h"

namespace dcf {

// Where a complex value lies in a workspace. In bytes, because no addressing mode scales by a vector's size.
using Slot = int32_t;

DCF_INLINE Complex<Vec>& at(Vec* work, Slot slot) {
  return *reinterpret_cast<Complex<Vec>*>(reinterpret_cast<char*>(work) + slot);
}

// exp(-2 pi i k / n)
Complex<float> root_of_unity(int64_t k, int64_t n);

// Works in place and never reorders: tables say where each input goes and where each output ends up.
//
// A size whose factors are 2, 3, 5 and 7 is laid out as a matrix, in row-major order. The first pass runs
// down its columns; then row r holds a transform of its own, which gives the outputs k with k % rows() == r.
// Any other size is a convolution with a chirp (Bluestein), done with two longer transforms.
class LaneFft {
 public:
  explicit LaneFft(int size);

  int workspace() const { return workspace_; }  // in vectors
  Slot input_slot(int n) const { return input_slots_[n]; }
  Slot output_slot(int k) const { return output_slots_[k]; }
  void run(Vec* work) const;

  // For callers that do their own work on each piece while it is in the L1 cache.
  bool is_matrix() const { return !longer_; }
  int rows() const { return passes_[0].radix; }
  int columns() const { return size_ / rows(); }
  int pitch() const { return pitch_; }  // in vectors; a row has room for whole blocks of kLanes
  void transform_columns(Vec* work, int begin, int end) const;
  void transform_row(Vec* work, int row) const;

 private:
  struct Pass {
    int radix;
    int butterflies;  // in each of its independent blocks
    void (*run)(Vec* data, int count, int64_t stride, const Complex<float>* twiddles);
    std::vector<Complex<float>> twiddles;
  };

  void plan_matrix();
  void plan_convolution();
  void transform_block(Vec* block, size_t pass) const;

  int size_, pitch_ = 0, workspace_ = 0;
  std::vector<Slot> input_slots_, output_slots_;
  std::vector<Pass> passes_;
  std::unique_ptr<LaneFft> longer_;
  std::vector<Complex<float>> chirp_, chirp_spectrum_;
};

}  // namespace dcf
