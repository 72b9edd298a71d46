// Activation functions and their derivatives. `V` is a float on the GPU and a vector of channels on the CPU.
#pragma once

#include "common/batch_norm.h"

namespace dcf {

// The last two are only for the end of a squeeze-and-excite gate.
enum class Curve { none, relu, relu6, leaky_relu, hardswish, silu, gelu, sigmoid, hardsigmoid };

struct Nonlinearity {
  Curve curve = Curve::none;
  float leak = 0;  // leaky ReLU's slope below zero
};

// Calls body(curve) with a unit's curve as a compile-time constant.
template <class Body>
DCF_INLINE void with_curve(Curve curve, const Body& body) {
  if (curve == Curve::none) return body(std::integral_constant<Curve, Curve::none>{});
  if (curve == Curve::relu) return body(std::integral_constant<Curve, Curve::relu>{});
  if (curve == Curve::relu6) return body(std::integral_constant<Curve, Curve::relu6>{});
  if (curve == Curve::leaky_relu) return body(std::integral_constant<Curve, Curve::leaky_relu>{});
  if (curve == Curve::hardswish) return body(std::integral_constant<Curve, Curve::hardswish>{});
  if (curve == Curve::silu) return body(std::integral_constant<Curve, Curve::silu>{});
  body(std::integral_constant<Curve, Curve::gelu>{});
}

// exp(-x). The CPU specialises it for its vectors.
template <class V>
DCF_INLINE V decay(V x) {
  return expf(-x);
}

template <class V>
struct Activated {
  V value, slope;
};

// NaN passes through, as in torch. At a corner, the slope is the one that torch takes.
template <class V>
DCF_INLINE Activated<V> activated(Curve curve, float leak, V x) {
  const V zero{}, one = zero + 1.0f;
  switch (curve) {
    case Curve::relu:
      return {relu(x), relu_gradient(x, one)};
    case Curve::relu6: {
      const V six = zero + 6.0f, positive = relu(x);
      return {positive > six ? six : positive, x >= six ? zero : relu_gradient(x, one)};
    }
    case Curve::leaky_relu: {
      const V slope = x > zero ? one : zero + leak;
      return {x * slope, slope};
    }
    case Curve::hardswish: {
      const V ramp = relu(x * (1.0f / 6) + 0.5f), inner = x * (1.0f / 3) + 0.5f;
      return {x * (ramp > one ? one : ramp), x <= -3.0f ? zero : (x >= 3.0f ? one : inner)};
    }
    case Curve::silu: {
      const V sigmoid = one / (one + decay(x)), value = x * sigmoid;
      return {value, sigmoid + value * (one - sigmoid)};
    }
    case Curve::gelu: {
      // The normal distribution's tail, by Abramowitz and Stegun's 26.2.17. Its error is below 7.5e-8.
      const V t = one / (one + 0.2316419f * (x < zero ? -x : x));
      const V density = 0.39894228f * decay(0.5f * x * x);
      const V series =
          0.31938153f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f)));
      const V tail = density * t * series, below = x < zero ? tail : one - tail;
      return {x * below, below + x * density};
    }
    case Curve::sigmoid: {
      const V sigmoid = one / (one + decay(x));
      return {x != x ? x : sigmoid, sigmoid * (one - sigmoid)};
    }
    case Curve::hardsigmoid: {
      const V ramp = relu(x * (1.0f / 6) + 0.5f);
      return {ramp > one ? one : ramp, x <= -3.0f ? zero : (x >= 3.0f ? zero : zero + 1.0f / 6)};
    }
    default:
      return {x, one};
  }
}

}  // namespace dcf
