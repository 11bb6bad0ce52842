// Block FP8 on both sides, on the FP8 tensor cores. They keep only about 14 bits of a sum, so each
// K step starts from zero, and its sums are scaled and added in float32.
#pragma once

#include "quantized_work.h"
#include "swizzled_tile.h"
#include "weight_scales.h"

namespace glass {

template <typename Config>
struct Fp8Mainloop {
  CONST int BM = Config::BM, BN = Config::BN;
  using Accum = float[BM / 2];

  struct alignas(kVectorBytes) Table {
    float columns[BN], rows[BM];
  };

  // As `multiply` leaves the accumulators.
  static FUNC int own_column(int warp) { return warp * 16 + lane() / 8 * 2 + lane() / 4 % 2 * 8; }

  template <typename Acquire>
  static FUNC void load_table(const KernelArrays& arrays, const KernelParams& params,
                              const QuantizedWorkTile& work_tile, int step, Acquire acquire) {
    constexpr int kColumns = BN / kWarp, kRows = ceil_div(BM, kWarp);
    const WeightScales<Config> scales(arrays, params, work_tile.expert);
    const auto of_rows = encoded_a<typename Config::A>(arrays.operands, params.gemm, 0).scaling;
    float columns[kColumns], rows[kRows];
    UNROLL
    for (int i = 0; i < kColumns; ++i)
      columns[i] = scales.at(work_tile.column + i * kWarp + lane(), step * Config::BK).scale;
    UNROLL
    for (int i = 0; i < kRows; ++i) {
      const int row = smaller(work_tile.row + i * kWarp + lane(), work_tile.end_row - 1);
      rows[i] = of_rows.at(of_rows.line_block(row), of_rows.k_block(step * Config::BK)).scale;
    }
    Table& table = acquire();
    UNROLL
    for (int i = 0; i < kColumns; ++i) table.columns[i * kWarp + lane()] = columns[i];
    UNROLL
    for (int i = 0; i < kRows; ++i) {
      if (i * kWarp + lane() < BM) table.rows[i * kWarp + lane()] = rows[i];
    }
  }

  // While one warpgroup scales its sums, the others keep the tensor cores busy.
  template <typename Stages>
  static FUNC void multiply(Accum& accum, Stages& stages, const KernelArrays&, const KernelParams&,
                            const QuantizedWorkTile&, Span steps, int warp) {
    const int first_column = warp / kWarpgroupWarps * kWgmmaM, column = warp * 16 + lane() / 4;
    Accum sums;
    UNROLL_BY(1)
    for (int step = steps.first; step < steps.end; step += Config::kSlicesK) {
      const auto& codes = stages.take_weights();
      const auto& rows = stages.rows_tile();
      wgmma_fence(sums);
      UNROLL
      for (int k = 0; k < kSwizzleWidth; k += kWgmmaK)
        Wgmma<E4M3, BM>::run(sums, codes.along(first_column, k), rows.along(0, k), k > 0);
      wgmma_commit();
      const Table& table = stages.table();
      const float scales[] = {table.columns[column],
                              table.columns[column + (Config::shares_scales ? 0 : 8)]};
      wgmma_wait<0>();
      fence_operand(sums);
      UNROLL
      for (int j = 0; j < BM / 8; ++j) {
        const auto own = load_pack<Pack<float, 2>>(table.rows + 8 * j + lane() % 4 * 2);
        UNROLL
        for (int e = 0; e < 4; ++e) {
          const float scale = scales[e / 2] * own.at[e % 2];
          accum[4 * j + e] = math::fma(sums[4 * j + e], scale, accum[4 * j + e]);
        }
      }
      stages.weights.release();
    }
    pair_columns(accum);
  }

  // A lane's two columns are eight apart. After a trade with the next quad they are neighbours.
  static FUNC void pair_columns(Accum& accum) {
    const bool is_odd = lane() & 4;
    UNROLL
    for (int i = 0; i < BM / 4; ++i) {
      float &low = accum[i / 2 * 4 + i % 2], &high = accum[i / 2 * 4 + i % 2 + 2];
      const float traded = __shfl_xor_sync(kAllLanes, is_odd ? low : high, 4);
      low = is_odd ? traded : low;
      high = is_odd ? high : traded;
    }
  }
};

}  // namespace glass
