// A masked GEMM whose tiles span several blocks, so that small blocks still share their loads.
//
// Each strip of columns has its own wgmma, which is skipped where its block is masked. Such narrow
// ones would be bound by reading a from shared memory, so a is held in registers. One warp reads
// the masks and loads the tiles, and tells the consumers with each stage what to multiply.
#pragma once

#include "operand_tile.h"
#include "pipeline.h"
#include "staged_output.h"
#include "step_masks.h"
#include "warp_specialization.h"

namespace glass {

template <typename Config>
struct WgmmaBlockSparse {
  // block_sparse.py lists the fields of these generated structs.
  using Arrays = KernelArrays;
  using Params = KernelParams;
  using Masks = StepMasks<Config>;
  // The producer needs registers for the addresses of a step's masks.
  using Warps = WarpSpecialization<Config::BM, 72>;
  CONST int kSums = Config::BN / 2;

  struct Step {
    OperandTile<Config::kAcrossA, Config::BM> a;
    OperandTile<Config::kAcrossB, Config::BN> b;
  };

  // A work tile's last stage has no operands, and its mask is that of the result.
  struct alignas(8) Order {
    unsigned mask;
    int is_last;
  };

  struct Shared {
    Step steps[Config::kStages];
    typename StagedOutput<Config>::Stage outputs[Warps::kConsumerWarps];
    Order orders[Config::kStages];
    PipelineBarriers<Config::kStages> of_steps;
  };

  static FUNC void run(Shared& shared, const ptx::TensorMap& a, const ptx::TensorMap& b,
                       const Arrays& arrays, const Params& params) {
    if (Config::kIsSplit) let_next_kernel_start();
    const auto set_up = [&] {
      ptx::prefetch_tensormap(&a);
      ptx::prefetch_tensormap(&b);
      shared.of_steps.initialise(Warps::kConsumerWarps);
    };
    const auto produce = [&](int warp) {
      if (warp == 0) load(shared, a, b, arrays, params);
    };
    Warps::run(set_up, produce, [&](int warp) { consume(shared, arrays, params, warp); });
  }

  // Calls take(work_tile, split) for each of this block's work tiles.
  template <typename Take>
  static FUNC void for_each_tile(const Params& params, Take take) {
    const GemmParams& gemm = params.gemm;
    TileGrid<Config::BN, Config::BM> grid{{0, int(gemm.m)}, int(gemm.n), {0, int(gemm.k)}};
    const unsigned tiles = grid.count(), splits = Config::kIsSplit ? params.splits : 1;
    for (unsigned i = blockIdx.x; i < unsigned(gemm.batch.count) * splits * tiles; i += gridDim.x) {
      const int split = i / tiles % splits, first = split * int(params.split_k);
      if (Config::kIsSplit) grid.k_range = {first, int(smaller(first + params.split_k, gemm.k))};
      take(grid.at(i % tiles, i / tiles / splits), split);
      __syncwarp();
    }
  }

  static FUNC void load(Shared& shared, const ptx::TensorMap& a, const ptx::TensorMap& b,
                        const Arrays& arrays, const Params& params) {
    auto ring = pipeline_producer(shared.steps, shared.of_steps);
    const auto post = [&](Order order, auto start_loads) {
      Step& slot = ring.acquire();
      if (ptx::elect()) {
        shared.orders[ring.stage()] = order;
        ptx::mbarrier_arrive_expect_tx(ring.full(), start_loads(slot));
      }
      __syncwarp();
    };
    for_each_tile(params, [&](const GemmWorkTile& work_tile, int) {
      const Masks masks{arrays, params, work_tile};
      const bool keeps = masks.keeps();
      for (int first = 0; first < work_tile.steps; first += kWarp) {
        // Each lane reads the masks of one step.
        unsigned own = masks.factors(first + lane());
        own &= Masks::needed(__ballot_sync(kAllLanes, keeps));
        for (unsigned left = __ballot_sync(kAllLanes, own); left; left &= left - 1) {
          const int holder = __ffs(left) - 1, k = work_tile.k_of(first + holder);
          const unsigned mask = __shfl_sync(kAllLanes, own, holder);
          post({mask, false}, [&](Step& slot) {
            return load_a(slot, a, ring.full(), params.gemm, work_tile, k, mask) +
                   load_b(slot, b, ring.full(), params.gemm, work_tile, k, mask | mask >> 16);
          });
        }
      }
      post({__ballot_sync(kAllLanes, keeps), true}, [](Step&) { return 0; });
    });
  }

  // Both are called by one lane, and return the bytes that will land. An operand that the batch
  // shares has one matrix in its map.
  static FUNC int load_a(Step& slot, const ptx::TensorMap& map, ptx::uint64* landed,
                         const GemmParams& gemm, const GemmWorkTile& work_tile, int k,
                         unsigned mask) {
    const int matrix = gemm.a.batch[Config::kRank - 1] ? work_tile.problem : 0;
    int bytes = 0;
    UNROLL
    for (int top = 0; top < Config::BM; top += kWgmmaM) {
      if (!Masks::of_warpgroup(mask, top / kWgmmaM)) continue;
      slot.a.load_box(top, map, landed, matrix, work_tile.row + top, k);
      bytes += 2 * kWgmmaM * kStepK;
    }
    return bytes;
  }

  // A box's lines are as long as the swizzle, so with blocks of 32 it covers two of them.
  static FUNC int load_b(Step& slot, const ptx::TensorMap& map, ptx::uint64* landed,
                         const GemmParams& gemm, const GemmWorkTile& work_tile, int k,
                         unsigned mask) {
    constexpr int kDepth = Config::kAcrossB ? Masks::kSliceDepth : kSwizzleWidth;
    constexpr int kWidth = Config::kAcrossB ? kSwizzleWidth : Masks::kSliceDepth;
    const int matrix = gemm.b.batch[Config::kRank - 1] ? work_tile.problem : 0;
    int bytes = 0;
    UNROLL
    for (int box = 0; box < kStepK / kDepth * (Config::BN / kWidth); ++box) {
      const int deep = box * kWidth / Config::BN * kDepth, left = box * kWidth % Config::BN;
      const auto corner = [&](int k, int column) {
        return Masks::bit(k / Masks::kSliceDepth, column / Masks::kStripWidth);
      };
      if (!(mask & (corner(deep, left) | corner(deep + kDepth - 1, left + kWidth - 1)))) continue;
      slot.b.load_box(left, map, landed, matrix, work_tile.columns[0] + left, k + deep, deep);
      bytes += 2 * kDepth * kWidth;
    }
    return bytes;
  }

  static FUNC void consume(Shared& shared, const Arrays& arrays, const Params& params, int warp) {
    auto ring = pipeline_consumer(shared.steps, shared.of_steps);
    const int top = warp * (kWgmmaM / kWarpgroupWarps);
    for_each_tile(params, [&](const GemmWorkTile& work_tile, int split) {
      float accum[kSums] = {};
      Order order;
      do {
        Step& slot = ring.take();
        order = shared.orders[ring.stage()];
        const unsigned own = Masks::of_warpgroup(order.mask, warp / kWarpgroupWarps);
        if (const unsigned mask = uniform(order.is_last ? 0 : own))
          multiply(accum, slot, top, mask);
        ring.release();
      } while (!uniform(order.is_last));

      // A warpgroup's wgmma also computed the half of its rows that may be masked.
      UNROLL
      for (int i = 0; i < kSums && Config::has_mask_out; ++i) {
        if (!(order.mask & Masks::bit(top / Masks::kHalfRows, 2 * i / Masks::kStripWidth)))
          accum[i] = 0;
      }
      const GemmParams& gemm = params.gemm;
      Output<Config> output{gemm, arrays.operands, work_tile.problem};
      if (Config::kIsSplit)
        output.out += (work_tile.problem * params.splits + split) * gemm.m * gemm.n;
      if constexpr (Config::kHasRowMajorOut) {
        StagedOutput<Config>{output, shared.outputs[warp]}.store(accum, work_tile, top);
      } else {
        store_strided(accum, output, work_tile.row + top, work_tile.columns[0]);
      }
    });
  }

  // The other warpgroup's wgmmas run while this one waits for its own.
  static FUNC void multiply(float (&accum)[kSums], Step& slot, int top, unsigned mask) {
    using Strip = float[Masks::kStripWidth / 2];
    ptx::uint32 a[kStepK / kWgmmaK][4];
    UNROLL
    for (int k = 0; k < kStepK; k += kWgmmaK) slot.a.load_fragment(a[k / kWgmmaK], top, k);
    wgmma_fence(accum);
    UNROLL
    for (int deep = 0; deep < kStepK; deep += Masks::kSliceDepth) {
      UNROLL
      for (int strip = 0; strip < Masks::kStrips; ++strip) {
        if (!(mask & Masks::bit(deep / Masks::kSliceDepth, strip))) continue;
        UNROLL
        for (int k = deep; k < deep + Masks::kSliceDepth; k += kWgmmaK) {
          Wgmma<typename Config::In, Masks::kStripWidth>::run(
              reinterpret_cast<Strip*>(accum)[strip], a[k / kWgmmaK],
              slot.b.at(strip * Masks::kStripWidth, k));
        }
      }
    }
    wgmma_commit();
    wgmma_wait<0>();
    fence_operand(accum);
  }

  // Eight lanes hold neighbouring rows, so in a column-major result they store together.
  static FUNC void store_strided(const float (&accum)[kSums], const Output<Config>& output, int top,
                                 int left) {
    using Atom = Mma16<kIsBfloat<typename Config::In>>;
    UNROLL
    for (int i = 0; i < kSums; ++i) {
      const int row = top + Atom::row(lane(), i % Atom::kSums);
      const int column = left + i / Atom::kSums * Atom::kN + Atom::column(lane(), i % Atom::kSums);
      if (row < output.gemm.m && column < output.gemm.n)
        *output.at(row, column) = output.finish(accum[i], row, column);
    }
  }
};

}  // namespace glass
