// A masked GEMM whose tiles span several blocks, so that small blocks still share their loads.
//
// Each strip of columns has its own wgmma, which is skipped where its block is masked. The loading
// warps read the masks, and tell the consumers with each stage what to multiply.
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
  CONST int kSums = Config::BN / 2, kWarpRows = kWgmmaM / kWarpgroupWarps;
  // One warp cannot start the loads of a small tile as fast as they are used.
  CONST int kLoaders = 2;
  // Eight strips would be bound by reading a from shared memory, each for itself.
  CONST bool kHoldsA = Masks::kStrips == 8;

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
      if (warp < kLoaders) load(shared, a, b, arrays, params, warp);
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
      GemmWorkTile work_tile = grid.at(i % tiles, i / tiles / splits);
      // Its second block is always stored, so it needs a place even past the edge.
      work_tile.columns[1] = work_tile.columns[0] + kBlockSize;
      take(work_tile, split);
      __syncwarp();
    }
  }

  static FUNC void load(Shared& shared, const ptx::TensorMap& a, const ptx::TensorMap& b,
                        const Arrays& arrays, const Params& params, int warp) {
    auto ring = pipeline_producer(shared.steps, shared.of_steps);
    const auto post = [&](Order order, auto start_loads) {
      if (!ring.has_turn(warp, kLoaders)) return;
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
    const int top = warp * kWarpRows;
    for_each_tile(params, [&](const GemmWorkTile& work_tile, int split) {
      float accum[kSums] = {};
      const unsigned kept = multiply(accum, shared, ring, warp);
      // A warpgroup's wgmma also computed the half of its rows that may be masked.
      UNROLL
      for (int i = 0; i < kSums && Config::has_mask_out; ++i) {
        if (!(kept & Masks::bit(top / Masks::kHalfRows, 2 * i / Masks::kStripWidth))) accum[i] = 0;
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

  // All the steps of a work tile. One step's wgmmas run while the next is awaited. It returns the
  // result's mask.
  static FUNC unsigned multiply(float (&accum)[kSums], Shared& shared,
                                PipelineConsumer<Step, Config::kStages>& ring, int warp) {
    Order order;
    bool holds_stage = false;
    do {
      Step& slot = ring.take();
      order = shared.orders[ring.stage()];
      const unsigned own = Masks::of_warpgroup(order.mask, warp / kWarpgroupWarps);
      const unsigned mask = uniform(order.is_last ? 0 : own);
      wgmma_wait<0>();
      if (holds_stage) ring.release(1);
      holds_stage = true;
      if (mask) start_wgmmas(accum, slot, warp, mask);
    } while (!uniform(order.is_last));
    wgmma_wait<0>();
    fence_operand(accum);
    ring.release();
    return order.mask;
  }

  static FUNC void start_wgmmas(float (&accum)[kSums], Step& slot, int warp, unsigned mask) {
    using Mma = Wgmma<typename Config::In, Masks::kStripWidth>;
    ptx::uint32 a[kStepK / kWgmmaK][4];
    UNROLL
    for (int k = 0; k < kStepK && kHoldsA; k += kWgmmaK) {
      slot.a.load_fragment(a[k / kWgmmaK], warp * kWarpRows, k);
      fence_operand(a[k / kWgmmaK]);
    }
    wgmma_fence(accum);
    UNROLL
    for (int block = 0; block < Masks::kSlices * Masks::kStrips; ++block) {
      const int slice = block / Masks::kStrips, strip = block % Masks::kStrips;
      if (!(mask & Masks::bit(slice, strip))) continue;
      auto& sums = reinterpret_cast<float (*)[Masks::kStripWidth / 2]>(accum)[strip];
      UNROLL
      for (int k = slice * Masks::kSliceDepth; k < (slice + 1) * Masks::kSliceDepth; k += kWgmmaK) {
        const auto b = slot.b.at(strip * Masks::kStripWidth, k);
        if constexpr (kHoldsA) {
          Mma::run(sums, a[k / kWgmmaK], b);
        } else {
          Mma::run(sums, slot.a.at(warp / kWarpgroupWarps * kWgmmaM, k), b);
        }
      }
    }
    wgmma_commit();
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
