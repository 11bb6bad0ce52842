// From a finished sum to the result: scaled, added to, activated, and rounded once.
//
// ops/gemm/kernels/launch.py generates the structs Operands and GemmParams.
#pragma once

#include "activation.h"

namespace glass {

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
