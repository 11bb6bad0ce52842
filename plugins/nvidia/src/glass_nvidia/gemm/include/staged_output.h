// A warp's epilogue. The accumulators pass through shared memory, eight rows of a block at a time,
// so that the reads of c and the writes of out are coalesced at any alignment.
#pragma once

#include "epilogue.h"
#include "gemm_work_tile.h"
#include "warp.h"

namespace glass {

template <typename Config>
struct StagedOutput {
  using Out = typename Config::Out;
  CONST bool kHasEpilogue = Config::do_axpby || Config::use_out_source || Config::has_bias ||
                            Config::kActivation != Activation::none;
  // Without an epilogue the accumulators are rounded first, which halves the bytes staged.
  using Staged = Either<kHasEpilogue, float, Out>;
  CONST int kRows = 8, kRun = smaller<int>(Config::kOutRun, kVectorBytes / sizeof(Staged));
  // The columns that are staged together.
  CONST int kWidth = Config::BN % kBlockSize ? kBlockSize / 2 : kBlockSize;
  // The lanes cover a patch, and repeat it down and along.
  CONST int kAcross = smaller(kWidth / kRun, kWarp), kDown = kWarp / kAcross;

  struct alignas(kVectorBytes) Stage {
    // The padding puts the rows' pairs in different banks.
    Staged at[kRows][kWidth + 8];
  };

  Output<Config> output;
  Stage& stage;

  // Each pass of `store` would otherwise wait for its c and its bias to come from device memory.
  template <int kColumns>
  static FUNC void prefetch_terms(const Output<Config>& output, const GemmWorkTile& work_tile,
                                  int top) {
    const GemmParams& gemm = output.gemm;
    const int64 row = work_tile.row + smaller(top + lane() / 2, work_tile.rows - 1);
    UNROLL
    for (int along = 0; along < kColumns; along += kSwizzleWidth) {
      const int64 wanted = work_tile.columns[along / kBlockSize] + along % kBlockSize +
                           lane() % 2 * kSwizzleWidth / 2;
      const int64 column = smaller(wanted, gemm.n - 1);
      if (Config::use_out_source) prefetch(output.c + row * gemm.c.row + column * gemm.c.column);
      if (Config::has_bias) prefetch(output.bias + column * gemm.bias.column);
    }
  }

  // Stores a warp's 16 rows, which start at row `top` of the work tile.
  template <int kCount>
  FUNC void store(const float (&accum)[kCount], const GemmWorkTile& work_tile, int top) const {
    constexpr int kBlockSums = kWidth / 2, kPasses = 2 * kCount / kBlockSums;
    // Not unrolled, or a long activation would outgrow the instruction cache.
    UNROLL_BY((kHasEpilogue ? 1 : kPasses))
    for (int pass = 0; pass < kPasses; ++pass) {
      UNROLL
      for (int each = 0; each < kPasses; ++each) {
        if (each == pass) put(accum + each / 2 * kBlockSums + each % 2 * 2);
      }
      __syncwarp();
      const int first = top + pass % 2 * kRows, along = pass / 2 * kWidth;
      if (first < work_tile.rows)
        drain(work_tile.row + first, work_tile.rows - first,
              (along < kBlockSize ? work_tile.columns[0] : work_tile.columns[1]) +
                  along % kBlockSize);
      __syncwarp();
    }
  }

  // Stages this lane's pairs of one row, which are four accumulators apart.
  FUNC void put(const float* accum) const {
    UNROLL
    for (int j = 0; j < kWidth / 8; ++j) {
      // As in `epilogue`, minus zero becomes zero.
      const Pack<Staged, 2> pair{{Staged(accum[4 * j] + 0.0f), Staged(accum[4 * j + 1] + 0.0f)}};
      store_pack(&stage.at[lane() / 4][8 * j + lane() % 4 * 2], pair);
    }
  }

  FUNC void drain(int64 top, int rows, int64 left) const {
    constexpr int kPacks = kRows / kDown;
    const GemmParams& gemm = output.gemm;
    const int own_row = lane() / kAcross;
    UNROLL
    for (int along = 0; along < kWidth; along += kAcross * kRun) {
      const int own_column = along + lane() % kAcross * kRun;
      if (left + own_column >= gemm.n) return;
      // All loads of c come before the stores, which could alias them.
      Pack<Out, kRun> results[kPacks];
      UNROLL
      for (int i = 0; i < kPacks; ++i) {
        const int row = own_row + i * kDown;
        results[i] = finish(load_pack<Pack<Staged, kRun>>(&stage.at[row][own_column]),
                            top + smaller(row, rows - 1), left + own_column);
      }
      Out* out = output.out + (top + own_row) * gemm.out.row + left + own_column;
      UNROLL
      for (int i = 0; i < kPacks; ++i) {
        if (own_row + i * kDown < rows) write_pack(out + i * kDown * gemm.out.row, results[i]);
      }
    }
  }

  // The bias is one row, so the compiler reads it once.
  FUNC Pack<Out, kRun> finish(Pack<Staged, kRun> accum, int64 row, int64 column) const {
    if constexpr (kHasEpilogue) {
      const GemmParams& gemm = output.gemm;
      Pack<Out, kRun> results;
      UNROLL
      for (int e = 0; e < kRun; ++e) {
        float c = 0, bias = 0;
        if (Config::use_out_source) c = output.c[row * gemm.c.row + (column + e) * gemm.c.column];
        if (Config::has_bias) bias = output.bias[(column + e) * gemm.bias.column];
        results.at[e] = epilogue<Config>(accum.at[e], c, bias, gemm.scalars);
      }
      return results;
    } else {
      return accum;
    }
  }
};

// Called by one warp. Writes `value` to every element, with no epilogue.
template <typename Config>
FUNC void fill(float value, const Output<Config>& output, int64 top, int rows, int64 left,
               int columns) {
  using Values = Pack<typename Config::Out, Config::kOutRun>;
  constexpr int kAcross = smaller(kBlockSize / Values::kSize, kWarp);
  const Values values = filled_pack<Values>(typename Config::Out(value));
  for (int column = lane() % kAcross * Values::kSize; column < columns;
       column += kAcross * Values::kSize) {
    UNROLL_BY(4)
    for (int row = lane() / kAcross; row < rows; row += kWarp / kAcross)
      write_pack(output.at(top + row, left + column), values);
  }
}

}  // namespace glass
