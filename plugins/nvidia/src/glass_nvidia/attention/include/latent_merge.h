// Adds the partial results of the query tiles that wgmma_latent.h split, in order.
//
// There is a block for each part. The blocks of a query tile's parts share out its result, so each
// reads about one part's worth, however uneven the requests are.
#pragma once

#include "attention_output.h"
#include "latent_segments.h"

namespace glass {

template <typename Config>
struct LatentMerge {
  using Arrays = AttentionArrays;
  using Params = AttentionParams;
  // kTeam lanes compute kQuads times four elements. A warp's teams cover a strip of one row.
  CONST int kTeam = Config::kTeam, kQuads = Config::kQuads, kStep = 4 * kWarp / kTeam;
  CONST int kStrip = kQuads * kStep, kStripsPerRow = ceil_div(Config::kValueSize, kStrip);
  static_assert(sizeof(SplitTile) == Config::kSplitTileBytes, "latent.py sizes the scratch");

  static FUNC void run(Worker worker, Arrays arrays, const Params& params) {
    const AttentionCall call{arrays, params};
    const int block = blockIdx.x / SplitTile::kPerBlock;
    const int segment = block / params.kv_heads, kv_head = block % params.kv_heads;
    wait_for_previous_kernel();
    const SplitTile split = static_cast<const SplitTile*>(arrays.plan)[blockIdx.x];
    const int parts = split.segments.end - split.segments.first;
    if (parts == 0) return;
    const int strips = split.q_tile.rows * kStripsPerRow, each = ceil_div<unsigned>(strips, parts);
    const int first = (segment - split.segments.first) * each, end = smaller(first + each, strips);
    UNROLL_BY(1)
    for (int strip = first + uniform(worker.index / kWarp); strip < end;
         strip += Config::kThreads / kWarp) {
      const int row = unsigned(strip) / kStripsPerRow;
      const int left = unsigned(strip) % kStripsPerRow * kStrip;
      const float* records = static_cast<const float*>(arrays.partials) +
                             PartialRecord::offset(params, split.segments.first,
                                                   call.first_row(split.q_tile) + row, kv_head);
      merge(call, split.q_tile, kv_head, row, left + lane() / kTeam * 4, records, parts);
      __syncwarp();
      discard(params, records, parts, left);
    }
  }

  static FUNC void merge(const AttentionCall& call, const QueryTile& q_tile, int kv_head, int row,
                         int column, const float* records, int parts) {
    // A quad past the row's end repeats the last, and is not stored.
    int columns[kQuads];
    UNROLL
    for (int i = 0; i < kQuads; ++i)
      columns[i] = smaller(column + i * kStep, (Config::kValueSize - 1) / 4 * 4);
    const auto sum = Partial<Config>::reduce(records, PartialRecord::offset(call.params, 1, 0, 0),
                                             parts, columns, lane());
    if (lane() % kTeam != 0) return;
    const Query query = call.query(q_tile, kv_head, row);
    const SoftmaxFinalize<Config> finalize =
        finalize_row<Config>(call, q_tile.request, query, sum.row_max, sum.row_sum, column == 0);
    typename Config::Out* out = static_cast<typename Config::Out*>(call.arrays.output) +
                                output_offset(call, q_tile.request, query);
    UNROLL
    for (int i = 0; i < kQuads; ++i)
      store_output_quad(call, out, finalize, sum.accum[i], column + i * kStep, Config::kValueSize);
  }

  // Nothing reads the strip again, so L2 need not write the lines that lie inside it to memory.
  static FUNC void discard(const Params& params, const float* records, int parts, int left) {
    constexpr int kLineBytes = 128, kLines = kStrip * sizeof(float) / kLineBytes;
    const int bytes = smaller(Config::kValueSize - left, int(kStrip)) * sizeof(float);
    UNROLL_BY(1)
    for (unsigned i = lane(); i < parts * kLines; i += kWarp) {
      const auto start =
          reinterpret_cast<ptx::uint64>(records + PartialRecord::offset(params, i / kLines, 0, 0) +
                                        PartialRecord::kHeader + left);
      const ptx::uint64 line = round_up<ptx::uint64>(start, kLineBytes) + i % kLines * kLineBytes;
      if (line + kLineBytes <= start + bytes) ptx::discard_l2(line);
    }
  }
};

}  // namespace glass
