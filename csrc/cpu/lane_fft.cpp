#include "cpu/lane_fft.h"

#include <cmath>
#include <numbers>

namespace dcf {
namespace {

// Decimation in frequency: `count` adjacent butterflies whose legs are `stride` vectors apart.
template <int Radix>
void twiddled_pass(Vec* data, int count, int64_t stride, const Complex<float>* twiddles) {
  for (int i = 0; i < count; ++i, data += 2, twiddles += Radix - 1) {
    Complex<Vec> x[Radix];
    DCF_UNROLL
    for (int r = 0; r < Radix; ++r) x[r] = {(data + r * stride)[0], (data + r * stride)[1]};
    fft(x);
    DCF_UNROLL
    for (int r = 0; r < Radix; ++r) {
      const Complex<Vec> value = r == 0 ? x[0] : x[r] * twiddles[r - 1];
      (data + r * stride)[0] = value.re;
      (data + r * stride)[1] = value.im;
    }
  }
}

// `count` whole transforms, one after another.
template <int Radix>
void last_pass(Vec* data, int count, int64_t, const Complex<float>*) {
  for (int i = 0; i < count; ++i, data += 2 * Radix) {
    Complex<Vec> x[Radix];
    DCF_UNROLL
    for (int r = 0; r < Radix; ++r) x[r] = {data[2 * r], data[2 * r + 1]};
    fft(x);
    DCF_UNROLL
    for (int r = 0; r < Radix; ++r) {
      data[2 * r] = x[r].re;
      data[2 * r + 1] = x[r].im;
    }
  }
}

struct Butterfly {
  int radix;
  decltype(&last_pass<2>) twiddled, last;
};

template <int... Radix>
constexpr Butterfly kButterfliesOf[] = {{Radix, twiddled_pass<Radix>, last_pass<Radix>}...};
constexpr auto& kButterflies = kButterfliesOf<1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 15, 16>;

bool is_smooth(int size) {
  for (const int prime : {2, 3, 5, 7}) {
    while (size % prime == 0) size /= prime;
  }
  return size == 1;
}

// The fewest passes, and among those the most even ones, smallest first.
std::vector<const Butterfly*> factorise(int size, int largest) {
  std::vector<const Butterfly*> best;
  for (const Butterfly& butterfly : kButterflies) {
    if (butterfly.radix > largest || size % butterfly.radix != 0) continue;
    if (butterfly.radix == size) return {&butterfly};
    if (butterfly.radix == 1) continue;
    auto rest = factorise(size / butterfly.radix, butterfly.radix);
    if (rest.empty()) continue;
    rest.push_back(&butterfly);
    if (best.empty() || rest.size() < best.size()) best = rest;
  }
  return best;
}

}  // namespace

Complex<float> root_of_unity(int64_t k, int64_t n) {
  const double angle = -2 * std::numbers::pi * (k % n) / n;
  return {static_cast<float>(std::cos(angle)), static_cast<float>(std::sin(angle))};
}

LaneFft::LaneFft(int size) : size_(size), input_slots_(size), output_slots_(size) {
  is_smooth(size) ? plan_matrix() : plan_convolution();
}

void LaneFft::plan_matrix() {
  int remaining = size_;
  for (const Butterfly* butterfly : factorise(size_, size_)) {
    const int span = remaining;
    remaining /= butterfly->radix;
    const bool is_last = remaining == 1 && !passes_.empty();
    Pass pass{butterfly->radix, remaining, is_last ? butterfly->last : butterfly->twiddled, {}};
    for (int i = 0; i < remaining; ++i) {
      for (int r = 1; r < pass.radix; ++r) pass.twiddles.push_back(root_of_unity(i * r, span));
    }
    passes_.push_back(std::move(pass));
  }
  // An odd pitch spreads a column over the cache's sets.
  pitch_ = round_up(2 * columns(), kLanes) + 1;
  workspace_ = rows() * pitch_;
  const auto slot = [&](int n) { return (n / columns() * pitch_ + n % columns() * 2) * sizeof(Vec); };
  for (int k = 0; k < size_; ++k) {
    int digits = k, reversed = 0;
    for (const Pass& pass : passes_) {
      reversed += digits % pass.radix * pass.butterflies;
      digits /= pass.radix;
    }
    input_slots_[k] = slot(k);
    output_slots_[k] = slot(reversed);
  }
}

void LaneFft::plan_convolution() {
  int length = round_up(2 * size_ - 1, 16);
  while (!is_smooth(length)) length += 16;
  longer_ = std::make_unique<LaneFft>(length);
  workspace_ = 2 * longer_->workspace();
  std::vector<Vec> work(longer_->workspace());
  for (int n = 0; n < size_; ++n) {
    chirp_.push_back(root_of_unity(int64_t{n} * n, 2 * size_));
    const Complex<Vec> tap{broadcast(chirp_[n].re), broadcast(-chirp_[n].im)};
    at(work.data(), longer_->input_slot(n)) = at(work.data(), longer_->input_slot((length - n) % length)) =
        tap;
    input_slots_[n] = longer_->input_slot(n);
    output_slots_[n] = longer_->output_slot(n) + longer_->workspace() * sizeof(Vec);
  }
  longer_->run(work.data());
  for (int k = 0; k < length; ++k) {
    const Complex<Vec>& value = at(work.data(), longer_->output_slot(k));
    chirp_spectrum_.push_back({value.re[0] / length, value.im[0] / length});
  }
}

void LaneFft::transform_columns(Vec* work, int begin, int end) const {
  const Pass& pass = passes_[0];
  pass.run(work + 2 * begin, end - begin, pitch_, pass.twiddles.data() + begin * (pass.radix - 1));
}

void LaneFft::transform_row(Vec* work, int row) const {
  Vec* block = work + row * pitch_;
  if (passes_.size() == 2) passes_[1].run(block, 1, 0, nullptr);
  if (passes_.size() > 2) transform_block(block, 1);
}

// Depth first, so that each block is finished while it is in the cache.
void LaneFft::transform_block(Vec* block, size_t index) const {
  const Pass& pass = passes_[index];
  pass.run(block, pass.butterflies, 2 * pass.butterflies, pass.twiddles.data());
  if (index + 2 == passes_.size()) return passes_.back().run(block, pass.radix, 0, nullptr);
  for (int r = 0; r < pass.radix; ++r) transform_block(block + 2 * r * pass.butterflies, index + 1);
}

void LaneFft::run(Vec* work) const {
  if (is_matrix()) {
    transform_columns(work, 0, columns());
    for (int row = 0; row < rows(); ++row) transform_row(work, row);
    return;
  }
  for (int n = 0; n < longer_->size_; ++n) {
    Complex<Vec>& value = at(work, longer_->input_slot(n));
    value = n < size_ ? value * chirp_[n] : Complex<Vec>{};
  }
  longer_->run(work);
  // The inverse transform is the forward one between two conjugations.
  Vec* product = work + longer_->workspace();
  for (int k = 0; k < longer_->size_; ++k) {
    at(product, longer_->input_slot(k)) = conj(at(work, longer_->output_slot(k)) * chirp_spectrum_[k]);
  }
  longer_->run(product);
  for (int k = 0; k < size_; ++k) at(work, output_slots_[k]) = conj(at(work, output_slots_[k])) * chirp_[k];
}

}  // namespace dcf
