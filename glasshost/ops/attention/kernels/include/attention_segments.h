// How split-KV attention divides its work, using the real sequence lengths.
//
// The KV tiles of all query tiles are concatenated, and the plan records where each query tile
// starts. That sequence is cut into equal segments, one for each block of a KV head. A block writes
// a partial result for each query tile that its segment overlaps, so one long request is balanced
// as well as many short ones. Segments and rows rise together, so the records of two segments need
// lie only a query tile's height apart.
#pragma once

#include "attention_partial.h"

namespace glass {

// The plan has a PlanEntry for each query tile, and one more for the end. launch.py generates the
// struct: `rows` and `keys` hold the query tile, and `place` is the total cost of the query tiles
// before it.
FUNC void store_plan_entry(GLOBAL PlanEntry* to, QueryTile q_tile) {
  using Words = Pack<int, 4>;
  store_pack(to->rows, Words{{q_tile.request, q_tile.first_row, q_tile.rows, q_tile.lag}});
  store_pack(to->keys,
             Words{{q_tile.seen.first, q_tile.seen.end, q_tile.common.first, q_tile.common.end}});
}

// An invalid query tile has no KV tiles, so its entry is never loaded.
FUNC QueryTile load_plan_entry(GLOBAL const PlanEntry* from) {
  using Words = Pack<int, 4>;
  const Words x = load_pack<Words>(from->rows), y = load_pack<Words>(from->keys);
  return {x.at[0], x.at[1], x.at[2], x.at[3], {y.at[0], y.at[1]}, {y.at[2], y.at[3]}, false};
}

struct Segments {
  THREAD const AttentionParams& params;
  GLOBAL const PlanEntry* plan;
  int64 length, share;

  FUNC explicit Segments(THREAD const AttentionCall& call) THREAD
      : params(call.params),
        plan(static_cast<GLOBAL const PlanEntry*>(call.arrays.plan)),
        length(at(params.q_tiles)),
        share(larger<int64>(ceil_div<int64>(length, params.segments), params.least_share)) {}

  // Where a query tile starts.
  FUNC int64 at(int q_tile) const THREAD { return plan[q_tile].place; }

  // The segments that overlap a query tile.
  FUNC Span of(int q_tile) const THREAD {
    const int64 first = at(q_tile), end = at(q_tile + 1);
    return first < end ? Span{int(first / share), int((end - 1) / share) + 1} : Span{0, 0};
  }
};

// Goes through the query tiles that one segment overlaps.
struct SegmentWalk {
  struct Part {
    QueryTile q_tile;
    // Its KV tiles in this segment. There may be none.
    Span tiles;
  };

  Segments segments;
  int64 place, end;

  FUNC SegmentWalk(THREAD const AttentionCall& call, int segment) THREAD
      : segments(call),
        place(int64(segment) * segments.share),
        end(smaller(place + segments.share, segments.length)) {}

  FUNC bool has_next() const THREAD { return place < end; }

  FUNC Part next(int keys_per_tile) THREAD {
    const int index = last_at_most(segments, {0, segments.params.q_tiles}, place);
    const QueryTile q_tile = load_plan_entry(segments.plan + index);
    const Span all = q_tile.tiles(keys_per_tile);
    // The KV tiles are counted back from the query tile's end, because the query tile's cost starts
    // with its fixed overhead.
    const int64 q_tile_end = segments.at(index + 1);
    const Span own{larger(all.end - int(q_tile_end - place), all.first),
                   all.end - int(larger<int64>(q_tile_end - end, 0))};
    place = q_tile_end;
    return {q_tile, own};
  }
};

}  // namespace glass
