#include "cpu/frame_fft.h"

namespace dcf {
namespace {

// Samples [first, first + kLanes) of every frame, windowed, as one vector for each sample.
DCF_INLINE void load_block(const float* const (&frames)[kLanes], const float* window, int first,
                           Vec* target) {
  const Vec taps = load(window + first);
  Vec block[kLanes];
  DCF_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) block[lane] = load(frames[lane] + first) * taps;
  transpose(block);
  DCF_UNROLL
  for (int i = 0; i < kLanes; ++i) target[i] = block[i];
}

template <bool Squared>
DCF_INLINE void put(Complex<Vec>& target, const Complex<Vec>& bin) {
  target.re = Squared ? norm(bin) : bin.re;
  if (!Squared) target.im = bin.im;
}

}  // namespace

FrameFft::FrameFft(int size) : size_(size), complex_(is_even() ? size / 2 : size) {
  const int half = size / 2;
  for (int k = 0; k <= half; ++k) {
    // The highest bin of an even size is one more than the complex transform has room for.
    bin_slots_.push_back(is_even() && k == half ? complex_.workspace() * sizeof(Vec)
                                                : complex_.output_slot(k));
  }
  if (!is_even()) return;
  const int rows = complex_.is_matrix() ? complex_.rows() : 1;
  mirrors_.resize(rows / 2 + 1);
  for (int k = 0; k <= half / 2; ++k) {
    roots_.push_back(root_of_unity(k, size));
    mirrors_[std::min(k % rows, rows - k % rows)].push_back({bin_slots_[k], bin_slots_[half - k], roots_[k]});
  }
}

template <bool Squared>
void FrameFft::split(Vec* work, int row) const {
  if (row == 0) at(work, bin_slots_.back()) = at(work, bin_slots_[0]);
  for (const Mirror& mirror : mirrors_[row]) {
    Complex<Vec>&low_place = at(work, mirror.low), &high_place = at(work, mirror.high);
    Complex<Vec> low{low_place.re, low_place.im}, high{high_place.re, high_place.im};
    split_real(low, high, mirror.root);
    put<Squared>(low_place, low);
    put<Squared>(high_place, high);
  }
}

template <bool Squared>
void FrameFft::forward(const float* const (&frames)[kLanes], const float* window, Vec* work,
                       Upcoming upcoming) const {
  if (is_even() && complex_.is_matrix()) {
    const int rows = complex_.rows(), columns = complex_.columns(), pitch = complex_.pitch();
    upcoming.divide(ceil_div(columns, kLanes / 2) + rows);
    for (int column = 0; column < columns; column += kLanes / 2) {
      for (int row = 0; row < rows; ++row) {
        load_block(frames, window, 2 * (row * columns + column), work + row * pitch + 2 * column);
      }
      upcoming.fetch_part();
      complex_.transform_columns(work, column, std::min(column + kLanes / 2, columns));
    }
    const auto transform_row = [&](int row) {
      upcoming.fetch_part();
      complex_.transform_row(work, row);
    };
    for (int row = 0; row <= rows / 2; ++row) {
      transform_row(row);
      if (row != 0 && 2 * row != rows) transform_row(rows - row);
      split<Squared>(work, row);
    }
    return;
  }
  for (int first = 0; first < size_; first += kLanes) {
    Vec block[kLanes];
    load_block(frames, window, first, block);
    for (int n = first; n < std::min(first + kLanes, size_); n += 1 + is_even()) {
      at(work, complex_.input_slot(n >> is_even())) = {block[n - first],
                                                       is_even() ? block[n - first + 1] : Vec{}};
    }
  }
  complex_.run(work);
  if (is_even()) return split<Squared>(work, 0);
  for (const Slot slot : bin_slots_) put<Squared>(at(work, slot), at(work, slot));
}

template void FrameFft::forward<false>(const float* const (&)[kLanes], const float*, Vec*, Upcoming) const;
template void FrameFft::forward<true>(const float* const (&)[kLanes], const float*, Vec*, Upcoming) const;

void FrameFft::adjoint(Vec* spectrum, Vec* work) const {
  const int half = size_ / 2;
  if (is_even()) {
    for (int k = 0; k <= half / 2; ++k) {
      Complex<Vec> low = at(spectrum, bin_slots_[k]), high = at(spectrum, bin_slots_[half - k]);
      merge_real(low, high, roots_[k], k == 0);
      if (k != 0) at(work, complex_.input_slot(half - k)) = high;
      at(work, complex_.input_slot(k)) = low;
    }
  } else {
    for (int k = 0; k < size_; ++k) {
      at(work, complex_.input_slot(k)) = k <= half ? at(spectrum, bin_slots_[k]) : Complex<Vec>{};
    }
  }
  complex_.run(work);
}

}  // namespace dcf
