// From a finished sum to the result: scaled, added to, activated, and rounded once.
//
// ops/gemm/kernels/launch.py generates the structs Operands and GemmParams.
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

// Every fused multiply-add is spelt out, so all kernels give the same bits for the same sum.
template <typename Config, typename Real = typename Config::Real>
FUNC typename Config::Out epilogue(Real sum, Real c, Real bias,
                                   THREAD const Scalars<Real>& scalars) {
  Real x = sum + Real(0);  // Kernels that pad k with zeros lose the sign of a zero, so all must.
  if (Config::do_axpby) x *= scalars.alpha;
  if (Config::use_out_source) x = math::fma(scalars.beta, c, x);
  if (Config::has_bias) x += bias;
  return static_cast<typename Config::Out>(activate<Config::kActivation>(x, scalars));
}

struct EvenRows {
  int64 stride;

  FUNC int64 offset(int64 row) const THREAD { return row * stride; }
};

// One problem's result, for kernels that write it straight from registers.
template <typename Config>
struct Output {
  using Real = typename Config::Real;
  using Out = typename Config::Out;

  THREAD const GemmParams& gemm;
  GLOBAL const typename Config::C* c;
  GLOBAL const typename Config::Bias* bias;
  GLOBAL Out* out;

  FUNC Output(THREAD const GemmParams& whole, Operands operands, int64 problem) THREAD
      : gemm(whole),
        c(operands.c + whole.batch.offset(problem, whole.c)),
        bias(operands.bias + whole.batch.offset(problem, whole.bias)),
        out(operands.out + whole.batch.offset(problem, whole.out)) {}

  FUNC Out finish(Real sum, int64 row, int64 column) const THREAD {
    Real c_value = 0, bias_value = 0;
    if (Config::use_out_source) {
      c_value = static_cast<Real>(c[row * gemm.c.row + column * gemm.c.column]);
    }
    if (Config::has_bias) {
      bias_value = static_cast<Real>(bias[row * gemm.bias.row + column * gemm.bias.column]);
    }
    return epilogue<Config>(sum, c_value, bias_value, gemm.scalars);
  }

  FUNC GLOBAL Out* at(int64 row, int64 column) const THREAD {
    return out + row * gemm.out.row + column * gemm.out.column;
  }

  // Stores the tile whose corner is (top, left), in packs of up to kWidest elements. `rows` says
  // where each row starts.
  template <int kWidest, bool kCheckRows, bool kCheckColumns, typename Mma, typename Rows>
  FUNC void store(THREAD const Mma& mma, int64 top, int64 left, Rows rows) const THREAD {
    constexpr int kSize = smaller(kWidest, int(Mma::kRun)), kPacks = Mma::kRuns * Mma::kRun / kSize;
    // A group's loads of c all come before its stores, which could alias them. The widest tile's
    // accumulators leave registers for only half as large a group.
    constexpr bool kCrowded = Config::use_out_source && kPacks * kSize > 64;
    constexpr int kGroup = smaller(kPacks, (kCrowded ? 16 : 32) / kSize);
    static_assert(kPacks % kGroup == 0, "ragged groups");
    UNROLL
    for (int first = 0; first < kPacks; first += kGroup) {
      Pack<Out, kSize> results[kGroup];
      UNROLL
      for (int e = 0; e < kGroup * kSize; ++e) {
        const int sum = first * kSize + e;
        const int64 row = top + mma.row(sum / Mma::kRun);
        const int64 column = left + mma.column(sum / Mma::kRun) + sum % Mma::kRun;
        results[e / kSize].at[e % kSize] =
            finish(static_cast<Real>(mma.accum[sum]), kCheckRows ? smaller(row, gemm.m - 1) : row,
                   kCheckColumns ? smaller(column, gemm.n - 1) : column);
      }
      UNROLL
      for (int i = 0; i < kGroup; ++i) {
        const int sum = (first + i) * kSize;
        const int64 row = top + mma.row(sum / Mma::kRun);
        const int64 column = left + mma.column(sum / Mma::kRun) + sum % Mma::kRun;
        if ((!kCheckRows || row < gemm.m) && (!kCheckColumns || column < gemm.n)) {
          store_pack(out + rows.offset(row) + column * (kSize > 1 ? 1 : gemm.out.column),
                     results[i]);
        }
      }
    }
  }
};

}  // namespace glass
