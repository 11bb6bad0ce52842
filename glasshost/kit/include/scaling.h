// The scales, zero points and biases of an encoded matrix, by block, and its factor.
//
// ops/quantize/kernels/codes.py makes the Spec. It has the formats Scales, Zeros and Biases; the
// flags has_zeros, has_biases and has_factor; has_zeros_array and has_factor_array, without which
// those are numbers; and the type Real of the arithmetic.
#pragma once

#include "formats.h"

namespace glass {

// One side of a block. It divides an index below 2^31 by a multiplication.
struct BlockSide {
  int64 length, multiplier, shift;

  FUNC int block_of(int index) const THREAD {
    return int(int64(unsigned(index)) * int64(unsigned(multiplier)) >> int(shift));
  }
};

// How many lines, and how much of k, share a scale; and the numbers that stand for arrays.
struct Blocks {
  BlockSide lines, depth;
  float zero, factor;
};

template <typename Real>
struct BlockScale {
  Real scale, zero, bias;
};

template <typename Spec>
struct Scaling {
  using Real = typename Spec::Real;
  using Scale = typename Spec::Scales::Item;
  using Zero = typename Spec::Zeros::Item;
  using Bias = typename Spec::Biases::Item;

  // A block's numbers as they are stored. Loading them needs no arithmetic, so it never stalls.
  struct Stored {
    Scale scale;
    Zero zero;
    Bias bias;
  };

  // Indexed (block of lines, block along k).
  Lines<Scale> scales;
  Lines<Zero> zeros;
  Lines<Bias> biases;
  GLOBAL const float* factors;
  Blocks blocks;

  FUNC int64 line_block(int64 line) const THREAD {
    return Spec::kIsMx ? line : blocks.lines.block_of(int(line));
  }

  FUNC int64 k_block(int64 k) const THREAD {
    return Spec::kIsMx ? k >> 5 : blocks.depth.block_of(int(k));
  }

  FUNC Stored load(int64 i, int64 j) const THREAD {
    Stored stored{};
    stored.scale = *scales.at(i, j);
    if (Spec::has_zeros_array) stored.zero = *zeros.at(i, j);
    if (Spec::has_biases) stored.bias = *biases.at(i, j);
    return stored;
  }

  // What is absent is 0.
  FUNC BlockScale<Real> widen(Stored stored) const THREAD {
    const float common_zero = Spec::has_zeros ? blocks.zero : 0;
    return {Spec::Scales::decode(stored.scale),
            Spec::has_zeros_array ? Spec::Zeros::decode(stored.zero) : common_zero,
            Spec::has_biases ? Spec::Biases::decode(stored.bias) : 0};
  }

  FUNC BlockScale<Real> at(int64 i, int64 j) const THREAD { return widen(load(i, j)); }

  FUNC Real factor() const THREAD {
    return Spec::has_factor_array ? *factors : Spec::has_factor ? blocks.factor : 1;
  }

  // Each step is rounded on its own, as on the CPU.
  static FUNC Real value(Real code, BlockScale<Real> block, Real factor) {
    Real x = Spec::has_zeros ? code - block.zero : code;
    if (Same<typename Spec::Scales, E8M0>::kValue &&
        bit_cast<unsigned>(float(block.scale)) == E8M0::kLeastBits) {
      x = x * Real(0.5) * Real(bit_cast<float>(2 * E8M0::kLeastBits));  // No device flushes these.
    } else {
      x *= block.scale;
    }
    if (Spec::has_biases) x += block.bias;
    return Spec::has_factor ? x * factor : x;
  }
};

}  // namespace glass
