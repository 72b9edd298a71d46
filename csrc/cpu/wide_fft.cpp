#include "cpu/wide_fft.h"

#include "cpu/vector_math.h"

namespace dcf {
namespace {

// Which of kLanes complex values a lane holds. This order needs no shuffle across 128 bits.
constexpr int value_in(int lane) { return lane / 4 * 2 + lane % 2 + lane % 4 / 2 * kLanes / 2; }

constexpr int real_part_in(int lane) { return 2 * value_in(lane); }
constexpr int imaginary_part_in(int lane) { return 2 * value_in(lane) + 1; }
constexpr int opposite(int lane) { return kLanes - 1 - lane; }

DCF_INLINE Vec reversed(Vec values) { return shuffled<opposite>(values, values); }

template <class Root>
Complex<Vec> in_lanes(const Root& root) {
  Complex<Vec> roots{};
  for (int lane = 0; lane < kLanes; ++lane) {
    const Complex<float> value = root(lane);
    roots.re[lane] = value.re;
    roots.im[lane] = value.im;
  }
  return roots;
}

}  // namespace

bool WideFft::suits(int size) {
  // Below this size FrameFft is a third faster on long clips.
  constexpr int kSmallest = 4096;
  return size >= kSmallest && size % (2 * kLanes * kLanes) == 0;
}

WideFft::WideFft(int size) : size_(size), vectors_(size / 2 / kLanes), strands_(vectors_) {
  for (int k = 0; k < vectors_; ++k) {
    twiddles_.push_back(in_lanes([&](int lane) { return root_of_unity(k * value_in(lane), size / 2); }));
  }
  for (int i = 0; i < vectors_ / 2; ++i) {
    roots_.push_back(in_lanes([&](int lane) { return root_of_unity(i * kLanes + lane, size); }));
  }
}

void WideFft::join_lanes(Vec* strands, Vec* real, Vec* imaginary) const {
  const int blocks = vectors_ / kLanes;
  for (int block = 0; block < blocks; ++block) {
    Vec re[kLanes], im[kLanes];
    DCF_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      const int k = block * kLanes + i;
      const Complex<Vec> value = at(strands, strands_.output_slot(k)) * twiddles_[k];
      re[i] = value.re;
      im[i] = value.im;
    }
    transpose(re);
    transpose(im);
    Complex<Vec> x[kLanes];
    DCF_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) x[value_in(lane)] = {re[lane], im[lane]};
    fft(x);
    DCF_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      real[i * blocks + block] = x[i].re;
      imaginary[i * blocks + block] = x[i].im;
    }
  }
}

float* WideFft::squared_bins(const float* frame, const float* window, Vec* work) const {
  const int vectors = vectors_, half = size_ / 2;
  for (int i = 0; i < vectors; ++i, frame += 2 * kLanes, window += 2 * kLanes) {
    const Vec first = load(frame) * load(window), second = load(frame + kLanes) * load(window + kLanes);
    at(work, strands_.input_slot(i)) = {shuffled<real_part_in>(first, second),
                                        shuffled<imaginary_part_in>(first, second)};
  }
  strands_.run(work);
  Vec *real = work + strands_.workspace(), *imaginary = real + vectors + 1;
  join_lanes(work, real, imaginary);
  real[vectors] = real[0];
  imaginary[vectors] = imaginary[0];

  float *re = reinterpret_cast<float*>(real), *im = reinterpret_cast<float*>(imaginary);
  float* bins = reinterpret_cast<float*>(work);
  const Complex<Vec>* roots = roots_.data();
  for (int i = 0; i < vectors / 2; ++i) {
    const int mirror = half - (i + 1) * kLanes + 1;
    Complex<Vec> low{real[i], imaginary[i]}, high{reversed(load(re + mirror)), reversed(load(im + mirror))};
    split_real(low, high, roots[i]);
    work[i] = norm(low);
    store(bins + mirror, reversed(norm(high)));
  }
  // The middle bin is its own mirror.
  bins[half / 2] = 4 * norm(Complex<float>{re[half / 2], im[half / 2]});
  return bins;
}

}  // namespace dcf
