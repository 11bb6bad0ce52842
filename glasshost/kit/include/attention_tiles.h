// Where a strip's queries, keys and values are, and the loaders that bring them to shared memory.
#pragma once

#include "attention_call.h"
#include "row_loader.h"

namespace glass {

template <typename Config>
struct AttentionTiles {
  using In = typename Config::In;
  // One vector of padding keeps neighbouring rows in different banks.
  CONST int kVector = kVectorBytes / sizeof(In), kPitch = Config::kWidth + kVector;
  CONST int kRowBytes = kPitch * sizeof(In);
  using Matrix = Tile<In, kPitch, kVector, false>;

  template <typename Spec, int kHeight>
  using Loader =
      RowLoader<Spec, Matrix, kHeight, Config::kHeadSize, Config::kWidth, Config::kThreads>;
  using QueryLoader = Loader<typename Config::Q, Config::BM>;
  using KeyLoader = Loader<typename Config::KV, Config::BN>;
  static_assert(Config::BN <= Config::kThreads, "a thread looks up one key of a tile");

  struct Slot {
    Index page;
    int token;
  };

  THREAD const AttentionCall& call;
  THREAD const Strip& strip;
  int kv_head, member;

  // It has landed after copy_commit, copy_wait and a barrier.
  FUNC void load_queries(Matrix into, SHARED int64* offsets) const THREAD {
    for (int row = member; row < Config::BM; row += Config::kThreads) {
      const Query query = call.query(strip, kv_head, row);
      offsets[row] =
          row < strip.rows ? call.offset(call.params.q, strip.request, strip.start, query) : kNoRow;
    }
    barrier();
    QueryLoader loader(member, call.arrays.q, call.params.q.element, into);
    loader.begin(offsets);
    loader.end();
  }

  // This thread's key of a tile. Table entries that no row needs are never read.
  FUNC Slot look_up(int tile) const THREAD {
    const unsigned key = tile * Config::BN + member, page_size = call.params.page_size;
    Slot slot{{-1, 0}, int(key % page_size)};
    if (member < Config::BN && strip.seen.has(key)) {
      slot.page = call.params.is_paged
                      ? call.params.table.at(call.arrays.table, strip.request, key / page_size)
                      : Index{strip.request, 0};
    }
    return slot;
  }

  FUNC void publish(Slot slot, THREAD const HeadStrides& strides, SHARED int64* offsets) const
      THREAD {
    if (member >= Config::BN) return;
    offsets[member] = slot.page.is_below(call.params.pages)
                          ? strides.offset(slot.page.low, slot.token, kv_head)
                          : kNoRow;
  }

  FUNC KeyLoader keys(Matrix into) const THREAD {
    return KeyLoader(member, call.arrays.k, call.params.k.element, into);
  }

  FUNC KeyLoader values(Matrix into) const THREAD {
    return KeyLoader(member, call.arrays.v, call.params.v.element, into);
  }
};

}  // namespace glass
