// Groups of rows, each times its own b. A tile's rows lie within one group.
#pragma once

#include "groups.h"
#include "pool.h"
#include "tile_gemm.h"

namespace glass {

// The rows of problems in the order of gather_sort.h: each has `height` of them.
struct SortedRows {
  GLOBAL const int64* places;
  unsigned height;
  int64 stride;

  FUNC int64 offset(int64 row) const THREAD {
    return places[unsigned(row) / height * int64(2)] + unsigned(row) % height * stride;
  }
};

template <typename Config>
struct GroupedGemm {
  CONST bool kSorted = Config::A::kGathered;

  // `arrays.offsets` is the groups' offsets, or all that gather_sort.h wrote.
  // candidates.py lists the fields of these generated structs.
  using Arrays = KernelArrays;
  using Params = KernelParams;

  static FUNC void run(Worker worker, Arrays arrays, THREAD const Params& params) {
    const int count = int(params.experts.batch.count), height = int(params.rows_per_item);
    const Groups groups{arrays.offsets, params.offsets, count, int(params.items), height};
    GemmParams gemm = params.gemm;
    TileGemm<Config> tile(worker, gemm, int(params.m_tiles));

    wait_for_previous_kernel();
    const int m_tile = int(tile.row / Config::BM);
    Group group = groups.of_m_tile(m_tile, Config::BM);
    if (kSorted) {
      group.is_bad = group.index < 0;  // The sort has reported these.
    } else if (group.is_bad && worker.index == 0) {
      params.error.set(kBadOffset);
    }
    const Span rows = groups.rows(m_tile, group, Config::BM);
    if (rows.first >= rows.end) return;
    tile.row = rows.first;
    gemm.m = rows.end;

    GLOBAL const int64* places = static_cast<GLOBAL const int64*>(arrays.offsets) + count + 1;
    if (kSorted) {
      const SortedRows a_rows{places, unsigned(height), gemm.a.row};
      gemm.a.row = 0;
      finish(tile, arrays.operands, params, group, a_rows,
             SortedRows{places + 1, unsigned(height), gemm.out.row});
    } else {
      finish(tile, arrays.operands, params, group, EvenRows{0}, EvenRows{gemm.out.row});
    }
  }

  template <typename Rows>
  static FUNC void finish(THREAD const TileGemm<Config>& tile, Operands operands,
                          THREAD const Params& params, Group group, Rows a_rows, Rows out_rows) {
    if (group.is_bad || group.index < 0 || group.index >= params.experts.batch.count)
      return tile.fill(group.is_bad ? not_a_number() : 0, operands, out_rows);
    params.experts.template pick_b<typename Config::B>(operands, group.index);
    if (Config::has_short_mma && tile.gemm.m - tile.row <= Config::BM / 2) {
      multiply<typename Config::ShortMma>(tile, operands, a_rows, out_rows);
    } else {
      multiply<typename Config::Mma>(tile, operands, a_rows, out_rows);
    }
  }

  template <typename Mma, typename Rows>
  static FUNC void multiply(THREAD const TileGemm<Config>& tile, Operands operands, Rows a_rows,
                            Rows out_rows) {
    const int k = int(tile.gemm.k);
    tile.find_gains(operands);
    typename TileGemm<Config>::LoaderA a = tile.a_loader(operands, 0, k);
    if (kSorted) a.gather(a_rows, tile.row);
    Mma mma(tile.worker.index);
    tile.multiply_with(mma, a, tile.b_loader(operands, 0, k), k);
    tile.remove_gains(mma, operands, a_rows);
    tile.store(mma, operands, out_rows);
  }
};

}  // namespace glass
