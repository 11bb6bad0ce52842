// Where a query tile's queries, keys and values are, and the loaders that bring them to shared
// memory.
#pragma once

#include "attention_call.h"
#include "row_loader.h"

namespace glass {

template <typename Config>
struct AttentionTiles {
  // A swizzle, or else one vector of padding, keeps neighbouring rows in different banks.
  template <typename T, int kRowBytes>
  using Matrix = Tile<T, kRowBytes / sizeof(T), kVectorBytes / sizeof(T), false, Config::kSwizzled>;

  // An FP8 cache is decoded on its way to its tiles, unless the atoms can read it as it is.
  CONST int kQueryRowBytes = Config::kQueryRowBytes, kKeyRowBytes = Config::kKeyRowBytes;
  using QueryMatrix = Matrix<typename Config::In, kQueryRowBytes>;
  using KeyMatrix = Matrix<typename Config::Tiled, kKeyRowBytes>;
  using ValueMatrix = Matrix<typename Config::Tiled, Config::kValueRowBytes>;

  template <typename Spec, typename Into, int kHeight>
  using Loader =
      RowLoader<Spec, Into, kHeight, Config::kHeadSize, Config::kWidth, Config::kThreads>;
  using QueryLoader = Loader<typename Config::Q, QueryMatrix, Config::BM>;
  using KeyLoader = Loader<typename Config::KV, KeyMatrix, Config::BN>;
  using ValueLoader = RowLoader<typename Config::KV, ValueMatrix, Config::BN, Config::kValueSize,
                                Config::kValueWidth, Config::kThreads>;
  static_assert(Config::BN <= Config::kThreads, "a thread looks up one key of a tile");

  struct Slot {
    Index page;
    // Negative for a key that no row needs.
    int token;
  };

  THREAD const AttentionCall& call;
  THREAD const QueryTile& q_tile;
  int kv_head, thread_id;

  // The queries are in shared memory after copy_commit, copy_wait and a barrier.
  FUNC void load_queries(QueryMatrix into, SHARED int64* offsets) const THREAD {
    for (int row = thread_id; row < Config::BM; row += Config::kThreads) {
      const Query query = call.query(q_tile, kv_head, row);
      offsets[row] = row < q_tile.rows ? call.offset(call.params.q, q_tile.request, query) : kNoRow;
    }
    barrier();
    QueryLoader loader(thread_id, call.arrays.q, call.params.q.element);
    loader.begin(into, offsets);
    loader.end(into);
  }

  FUNC bool is_needed(unsigned key) const THREAD {
    return thread_id < Config::BN && q_tile.seen.has(key);
  }

  // The page of this thread's key in a tile. Table entries that no row needs are never read.
  FUNC Index look_up(int tile) const THREAD {
    const int key = tile * Config::BN + thread_id;
    if (!is_needed(key)) return {-1, 0};
    return call.params.is_paged
               ? call.params.block_table.at(call.arrays.block_table, q_tile.request,
                                            call.params.by_page_size.quotient(key))
               : Index{q_tile.request, 0};
  }

  // This is separate from `look_up`, so that only the page number holds registers while its load is
  // in flight.
  FUNC Slot slot(int tile, Index page) const THREAD {
    const int key = tile * Config::BN + thread_id;
    const int token = key - call.params.by_page_size.quotient(key) * call.params.page_size;
    return {page, is_needed(key) ? token : -1};
  }

  FUNC void publish(Slot slot, THREAD const HeadStrides& strides, SHARED int64* offsets) const
      THREAD {
    if (thread_id >= Config::BN) return;
    offsets[thread_id] = slot.page.is_below(call.params.pages)
                             ? strides.offset(slot.page.low, slot.token, kv_head)
                             : kNoRow;
  }

  // A page that does not exist loads as zeros. The loop keeps a word in shared memory that says
  // whether it has met one.
  FUNC void check_page(Slot slot, SHARED int* has_bad_page) const THREAD {
    if (slot.token >= 0 && !slot.page.is_below(call.params.pages)) *has_bad_page = 1;
  }

  template <typename Softmax>
  FUNC void report_bad_page(THREAD Softmax& softmax) const THREAD {
    if (thread_id == 0) call.params.error.set(kBadPage);
    softmax.set_to_nan();
  }

  FUNC KeyLoader keys() const THREAD {
    return KeyLoader(thread_id, call.arrays.k, call.params.k.element);
  }

  FUNC ValueLoader values() const THREAD {
    return ValueLoader(thread_id, call.arrays.v, call.params.v.element);
  }
};

}  // namespace glass
