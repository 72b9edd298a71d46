// Complex numbers and small Fourier transforms that stay in registers. V is a float or a vector of floats.
#pragma once

#include <utility>

#include "common/portable.h"

namespace dcf {

template <class V>
struct Complex {
  V re, im;
};

template <class V>
DCF_INLINE Complex<V> operator+(const Complex<V>& a, const Complex<V>& b) {
  return {a.re + b.re, a.im + b.im};
}

template <class V>
DCF_INLINE Complex<V> operator-(const Complex<V>& a, const Complex<V>& b) {
  return {a.re - b.re, a.im - b.im};
}

// W is V, or a float that every lane shares.
template <class V, class W>
DCF_INLINE Complex<V> operator*(const Complex<V>& a, const Complex<W>& b) {
  return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}

template <class V, class W>
DCF_INLINE Complex<V> scaled(const Complex<V>& a, const W& factor) {
  return {a.re * factor, a.im * factor};
}

template <class V>
DCF_INLINE Complex<V> conj(const Complex<V>& a) {
  return {a.re, -a.im};
}

template <class V>
DCF_INLINE V norm(const Complex<V>& a) {
  return a.re * a.re + a.im * a.im;
}

namespace fft_detail {

// cos(2 pi k / n) by its series, since std::cos is not constexpr.
DCF_INLINE constexpr double cosine(int k, int n) {
  k %= n;
  const double angle = 6.283185307179586476925 * (2 * k > n ? n - k : k) / n;
  double term = 1, sum = 1;
  for (int i = 2; i < 40; i += 2) sum += term *= -angle * angle / (i * (i - 1));
  return sum;
}

DCF_INLINE constexpr double sine(int k, int n) { return cosine(4 * k + 3 * n, 4 * n); }

DCF_INLINE constexpr int first_radix(int n) {
  return n % 4 == 0 && n > 4 ? 4 : n % 2 == 0 ? 2 : n % 3 == 0 ? 3 : n % 5 == 0 ? 5 : 7;
}

// The whole power of n's smallest prime factor.
DCF_INLINE constexpr int first_prime_power(int n) {
  const int prime = n % 2 == 0 ? 2 : first_radix(n);
  int power = 1;
  while (n % (power * prime) == 0) power *= prime;
  return power;
}

// On a GPU a fused multiply-add costs what an addition does. Radix-2 butterflies whose rotations end on a
// product then take the fewest instructions: six each.
template <class V>
constexpr bool kFusesProducts = std::is_same_v<V, float>;

// a * exp(-2 pi i K / N). Quarter turns cost nothing: their signs fold into the next additions.
template <int K, int N, class V>
DCF_INLINE Complex<V> rotated(const Complex<V>& a) {
  constexpr float c = cosine(K, N), s = sine(K, N);
  if constexpr (K == 0)
    return a;
  else if constexpr (4 * K == N)
    return {a.im, -a.re};
  else if constexpr (2 * K == N)
    return {-a.re, -a.im};
  else if constexpr (4 * K == 3 * N)
    return {-a.im, a.re};
  // Eighth turns end on a product, which fuses with the next addition.
  else if constexpr (8 * K % N == 0 && c * s > 0)
    return {(a.re + a.im) * c, (a.im - a.re) * c};
  else if constexpr (8 * K % N == 0)
    return {(a.re - a.im) * c, (a.im + a.re) * c};
  else if constexpr (kFusesProducts<V> && c * c > s * s)
    return {(a.re + a.im * (s / c)) * c, (a.im - a.re * (s / c)) * c};
  else if constexpr (kFusesProducts<V>)
    return {(a.re * (c / s) + a.im) * s, (a.im * (c / s) - a.re) * s};
  else
    return {a.re * c + a.im * s, a.im * c - a.re * s};
}

template <int Radix, int N, class V, int... I>
DCF_INLINE void twiddle(Complex<V> (&rows)[Radix][N / Radix], std::integer_sequence<int, I...>) {
  constexpr int kLength = N / Radix;
  ((rows[I / kLength][I % kLength] =
        rotated<(I / kLength) * (I % kLength), N>(rows[I / kLength][I % kLength])),
   ...);
}

template <int K, int N>
struct Root {
  static constexpr float kCos = cosine(K, N), kSin = sine(K, N);
};

// Outputs K and N - K of an odd prime transform, from the sums and differences of inputs J and N - J.
template <int K, int N, class V, int... J>
DCF_INLINE void prime_outputs(const Complex<V>& first, const Complex<V> (&sums)[N / 2],
                              const Complex<V> (&differences)[N / 2], Complex<V> (&x)[N],
                              std::integer_sequence<int, J...>) {
  const Complex<V> even = (first + ... + scaled(sums[J], float{Root<K*(J + 1), N>::kCos}));
  const Complex<V> odd = (... + scaled(differences[J], float{Root<K*(J + 1), N>::kSin}));
  x[K] = {even.re + odd.im, even.im - odd.re};
  x[N - K] = {even.re - odd.im, even.im + odd.re};
}

template <int N, class V, int... J>
DCF_INLINE void prime_fft(Complex<V> (&x)[N], std::integer_sequence<int, J...> pairs) {
  const Complex<V> first = x[0];
  const Complex<V> sums[] = {x[J + 1] + x[N - 1 - J]...}, differences[] = {x[J + 1] - x[N - 1 - J]...};
  x[0] = (first + ... + sums[J]);
  (prime_outputs<J + 1, N>(first, sums, differences, x, pairs), ...);
}

}  // namespace fft_detail

// x[k] = sum over n of x[n] exp(-2 pi i k n / N), in natural order. N's prime factors are 2, 3, 5 and 7.
template <int N, class V>
DCF_INLINE void fft(Complex<V> (&x)[N]) {
  using namespace fft_detail;
  if constexpr (N == 2) {
    const Complex<V> first = x[0];
    x[0] = first + x[1];
    x[1] = first - x[1];
  } else if constexpr (N == 3 || N == 5 || N == 7) {
    prime_fft(x, std::make_integer_sequence<int, N / 2>{});
  } else if constexpr (N > 1) {
    // Coprime factors need no twiddles between them, only another order (Good and Thomas).
    constexpr bool kCoprime = first_prime_power(N) != N;
    constexpr int kRadix = kCoprime                          ? first_prime_power(N)
                           : kFusesProducts<V> && N % 2 == 0 ? 2
                                                             : first_radix(N),
                  kLength = N / kRadix;
    static_assert(N % kRadix == 0 && kRadix > 1, "N has a prime factor above 7");
    Complex<V> rows[kRadix][kLength];
    DCF_UNROLL
    for (int r = 0; r < kRadix; ++r) {
      DCF_UNROLL
      for (int n = 0; n < kLength; ++n) rows[r][n] = x[(n * kRadix + r * (kCoprime ? kLength : 1)) % N];
      fft(rows[r]);
    }
    if constexpr (!kCoprime) twiddle<kRadix, N>(rows, std::make_integer_sequence<int, N>{});
    DCF_UNROLL
    for (int k = 0; k < kLength; ++k) {
      Complex<V> column[kRadix];
      DCF_UNROLL
      for (int r = 0; r < kRadix; ++r) column[r] = rows[r][k];
      fft(column);
      DCF_UNROLL
      for (int r = 0; r < kRadix; ++r) x[k + r * kLength] = column[kCoprime ? (k + r * kLength) % kRadix : r];
    }
  }
}

// A real transform of length 2 M comes from the complex one, Z, of z[m] = x[2 m] + i x[2 m + 1].
// Given low = Z[k], high = Z[(M - k) % M] and root = exp(-pi i k / M), leaves twice X[k] and twice X[M - k].
template <class V, class W>
DCF_INLINE void split_real(Complex<V>& low, Complex<V>& high, const Complex<W>& root) {
  const Complex<V> even{low.re + high.re, low.im - high.im};
  const Complex<V> odd = Complex<V>{low.im + high.im, high.re - low.re} * root;
  low = even + odd;
  high = {even.re - odd.re, odd.im - even.im};
}

// The adjoint of split_real. Given the conjugated gradients of X[k] and X[M - k], leaves inputs k and M - k
// of the complex transform whose conjugate is twice the gradient of z. `outermost` says that k is 0.
template <class V>
DCF_INLINE void merge_real(Complex<V>& low, Complex<V>& high, Complex<float> root, bool outermost) {
  if (outermost) {
    low = {low.re + low.re, V{}};
    high = {high.re + high.re, V{}};
  }
  split_real(low, high, root);
}

}  // namespace dcf
