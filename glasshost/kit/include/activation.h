// The activation functions.
#pragma once

#include "batch.h"

namespace glass {

enum class Activation { none, relu, gelu, gelu_tanh, swish, clamp };

// x times the sigmoid of the logit. A true division takes a slow path wherever the gate saturates.
template <typename Real>
FUNC Real gated(Real x, Real logit) {
  return x * math::reciprocal(Real(1) + math::exp(-logit));
}

// Its absolute error is under 2^-20, in far fewer instructions than a library's. The polynomial is
// a least-squares fit of erfc(z) exp(z^2) / t for z up to 10.
FUNC float complementary_error(float x) {
  const float z = math::abs(x), t = math::reciprocal(math::fma(z, 0.5f, 1.0f));
  const float terms[] = {-0.0601549409f, 0.289665937f, -0.497271866f, 0.289005101f, -0.0337246135f,
                         0.205492795f,   0.242447361f, 0.282458037f,  0.28208214f};
  float sum = terms[0];
  UNROLL
  for (int i = 1; i < 9; ++i) sum = math::fma(sum, t, terms[i]);
  const float tail = t * sum * math::exp2(z * z * -1.44269504f);
  return x < 0 ? 2 - tail : tail;
}

// For float64. As a template it also compiles on Metal, which has neither that type nor erfc.
template <typename Real>
FUNC Real complementary_error(Real x) {
  using namespace math;
  return erfc(x);
}

template <Activation kActivation, typename Real>
FUNC Real activate(Real x, THREAD const Scalars<Real>& scalars) {
  switch (kActivation) {
    case Activation::none:
      return x;
    case Activation::relu:
      return larger(x, Real(0));
    case Activation::clamp:
      return smaller(larger(x, scalars.low), scalars.high);
    case Activation::gelu:
      return Real(0.5) * x * complementary_error(x * Real(-0.70710678118654752440));
    case Activation::gelu_tanh: {
      // (1 + tanh(u)) / 2 is the sigmoid of 2u, which does not cancel for negative u.
      const Real logit =
          Real(1.59576912160573071176) * x * math::fma(Real(0.044715) * x, x, Real(1));
      return gated(x, logit);
    }
    case Activation::swish:
      return gated(x, x);
  }
  return x;
}

}  // namespace glass
