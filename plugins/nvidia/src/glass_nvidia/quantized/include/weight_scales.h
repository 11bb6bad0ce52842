// One expert's scales, zeros and biases. Columns and places along k that lie past an edge get
// those of the last block.
#pragma once

#include "encoded_operands.h"
#include "experts.h"

namespace glass {

template <typename Config>
struct WeightScales {
  using Spec = typename Config::B;
  using Blocks = Scaling<Spec>;

  // Those of neighbouring blocks along k, as they are stored.
  template <int kCount>
  struct Run {
    Pack<typename Blocks::Scale, kCount> scales;
    Pack<typename Blocks::Zero, kCount> zeros;
    Pack<typename Blocks::Bias, kCount> biases;
  };

  const GemmParams& gemm;
  Blocks scaling;

  FUNC WeightScales(const KernelArrays& arrays, const KernelParams& params, int expert)
      : gemm(params.gemm),
        scaling(encoded_b<Spec>(expert_operands<Spec>(arrays, params, expert), gemm, 0).scaling) {}

  template <int kCount>
  FUNC void load(Run<kCount>& run, int column, int k) const {
    const int own = smaller(column, int(gemm.n) - 1);
    const int line = Config::has_wide_blocks ? scaling.line_block(own) : own;
    const int block = int(scaling.k_block(smaller(k, int(gemm.k) - 1))) / kCount * kCount;
    read(run.scales, scaling.scales, line, block);
    if (Spec::has_zeros_array) read(run.zeros, scaling.zeros, line, block);
    if (Spec::has_biases) read(run.biases, scaling.biases, line, block);
  }

  // The host has checked that 32 bits are enough.
  template <typename T, int kCount>
  static FUNC void read(Pack<T, kCount>& to, const Lines<T>& from, int line, int block) {
    const int offset = line * int(from.mn_stride) + block * (kCount > 1 ? 1 : int(from.k_stride));
    to = load_pack<Pack<T, kCount>>(from.corner + offset);
  }

  template <int kCount>
  FUNC BlockScale<float> values(const Run<kCount>& run, int i) const {
    BlockScale<float> own = scaling.widen({run.scales.at[i], run.zeros.at[i], run.biases.at[i]});
    // There is a scale for every 16 of NVFP4's codes, so the conversion instruction pays.
    if constexpr (Same<typename Spec::Scales, E4M3>::kValue)
      own.scale = ptx::f32_from_f16(widen_to_halves<E4M3>(run.scales.at[i]));
    return own;
  }

  FUNC BlockScale<float> at(int column, int k) const {
    Run<1> run{};
    load(run, column, k);
    return values(run, 0);
  }
};

}  // namespace glass
