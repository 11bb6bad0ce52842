// A first pass over a mask. For each query tile it finds the keys that some row sees, and those
// that the mask leaves alone for every row. The attention kernels then skip the KV tiles that have
// none of the first, and do not read the mask in those that have only the second.
#pragma once

#include "logits.h"

namespace glass {

template <typename Config>
struct AttentionScan {
  using Arrays = AttentionArrays;
  using Params = AttentionParams;
  using Mask = typename Config::Mask;
  CONST int kKeys = smaller(int(MaskSummary::kKeysPerWord), int(Config::BN));
  CONST int kWordsPerTile = Config::BN / kKeys, kThreads = Config::kThreads;
  CONST int kRun = smaller(int(Config::kRun), int(kKeys));
  CONST unsigned kAll = (1u << kKeys) - 1;

  // A bit for each of kKeys keys: some row sees it; the mask leaves it alone for all; and the mask
  // leaves it alone for the rows that causality would, and hides it from the others.
  struct Bits {
    unsigned seen, clear, causal;

    FUNC Bits with(Bits other) const THREAD {
      return {seen | other.seen, clear & other.clear, causal & other.causal};
    }

    FUNC void store(SHARED unsigned* to) const THREAD {
      to[0] = seen, to[kThreads] = clear, to[2 * kThreads] = causal;
    }
    static FUNC Bits load(SHARED const unsigned* from) {
      return {from[0], from[kThreads], from[2 * kThreads]};
    }

    FUNC Masking masking() const THREAD {
      if (seen == 0) return Masking::hidden;
      return clear == kAll ? Masking::clear : causal == kAll ? Masking::causal : Masking::partial;
    }
  };

  // The least range that has some keys. `count` is its length only if it has no others.
  struct Extent {
    int first, end, count;

    static FUNC Extent empty() { return {0x7fffffff, 0, 0}; }

    FUNC Extent with(Extent other) const THREAD {
      return {smaller(first, other.first), larger(end, other.end), count + other.count};
    }

    FUNC void store(SHARED int* to) const THREAD {
      to[0] = first, to[kThreads] = end, to[2 * kThreads] = count;
    }
    static FUNC Extent load(SHARED const int* from) {
      return {from[0], from[kThreads], from[2 * kThreads]};
    }

    // By a float's exponent, which every vendor spells alike.
    static FUNC int highest_bit(unsigned bits) {
      return int(bit_cast<unsigned>(float(bits)) >> 23) - 127;
    }

    FUNC Extent with(int first_key, unsigned bits) const THREAD {
      if (bits == 0) return *this;
      const unsigned lowest = bits & ~(bits - 1);
      const int least = highest_bit(lowest), most = highest_bit(bits);
      const bool has_gap = ((bits + lowest) & bits) != 0;
      return with({first_key + least, first_key + most + 1, has_gap ? 1 : most + 1 - least});
    }
  };

  // A block takes one part of a query tile's keys. Its threads lie in rows of `scan_width` along
  // the keys, which is a whole number of KV tiles.
  static FUNC void run(Worker worker, Arrays arrays, THREAD const Params& params) {
    let_next_kernel_start();
    const AttentionCall call{arrays, params};
    const int index = unsigned(worker.block) / params.scan_parts;
    const int part = int(worker.block) - index * params.scan_parts;
    const QueryTile q_tile =
        call.q_tile(index, call.request_of_tile(index, Config::BM), Config::BM, false);
    const Span all = q_tile.tiles(Config::BN);
    const int first_tile = all.first + part * params.scan_tiles;
    const Span tiles{first_tile, smaller(first_tile + params.scan_tiles, all.end)};
    const Span words{tiles.first * kWordsPerTile, tiles.end * kWordsPerTile};
    const MaskSummary summary(params, arrays.output, index);
    const int across = params.scan_width, down = worker.index / across;
    const int rows = smaller(kThreads / across, mask_rows(call, q_tile));
    SHARED unsigned* of_threads = worker.shared_at<unsigned>(0);

    Extent seen = Extent::empty(), clear = Extent::empty();
    for (int first = words.first; first < words.end; first += across) {
      const int word = first + worker.index % across;
      const bool has_word = word < words.end && down < rows, leads = has_word && down == 0;
      Bits bits = has_word ? scan(call, q_tile, word * kKeys, down, rows) : Bits{};
      // In each round, the upper half of the rows that are left passes its bits to the lower.
      for (int left = rows; left > 1; left = ceil_div(left, 2)) {
        const int kept = ceil_div(left, 2);
        if (kept <= down && down < left) bits.store(of_threads + worker.index);
        barrier();
        if (down + kept < left)
          bits = bits.with(Bits::load(of_threads + worker.index + kept * across));
      }
      if (leads) {
        bits.store(of_threads + worker.index);
        if (Config::marks_keys) summary.seen_keys()[word] = bits.seen;
        seen = seen.with(word * kKeys, bits.seen);
        clear = clear.with(word * kKeys, bits.clear);
      }
      barrier();
      if (leads && word % kWordsPerTile == 0) {
        for (int next = 1; next < kWordsPerTile; ++next)
          bits = bits.with(Bits::load(of_threads + worker.index + next));
        summary.tile_map()[word / kWordsPerTile] = bits.masking();
      }
      barrier();
    }
    add_up(worker, seen, clear, smaller(across, words.end - words.first));
    if (worker.index != 0) return;
    if (seen.count == 0) seen = {};
    if (clear.count != clear.end - clear.first) clear = {};
    store_pack(summary.ranges(part),
               MaskSummary::Ranges{{seen.first, seen.end, clear.first, clear.end}});
  }

  static FUNC int mask_heads(THREAD const AttentionParams& params) {
    return params.mask.head ? params.kv_heads * params.group : 1;
  }

  // Those that the query tile reads. Rows that are broadcast count once.
  static FUNC int mask_rows(THREAD const AttentionCall& call, THREAD const QueryTile& q_tile) {
    const int tokens =
        call.query(q_tile, 0, q_tile.rows).token - call.query(q_tile, 0, 0).token + 1;
    return mask_heads(call.params) * (call.params.mask.token ? tokens : 1);
  }

  // Of kKeys entries of a row, from `key` on. None at or past `end` is read. So that the loads need
  // neither a branch nor an address each, a word that reaches past it is read from earlier.
  static FUNC Bits read(GLOBAL const Mask* row, int64 step, int key, int end) {
    const int first = smaller(key, end - kKeys), shift = smaller(key - first, int(kKeys));
    Bits own{};
    UNROLL
    for (int i = 0; i < kKeys; i += kRun) {
      const Pack<Mask, kRun> entries =
          first + i < 0 ? Pack<Mask, kRun>{}
                        : load_pack<Pack<Mask, kRun>>(row + first * step + i * step);
      UNROLL
      for (int e = 0; e < kRun; ++e) {
        own.seen |= unsigned(bias_of(entries.at[e]) != minus_infinity()) << (i + e);
        own.clear |= unsigned(bias_of(entries.at[e]) == 0) << (i + e);
      }
    }
    return {own.seen >> shift, own.clear >> shift, 0};
  }

  // Of every `step`th of the query tile's rows of the mask.
  static FUNC Bits scan(THREAD const AttentionCall& call, THREAD const QueryTile& q_tile, int key,
                        int row, int step) {
    THREAD const AttentionParams& params = call.params;
    const int top = call.query(q_tile, 0, 0).token;
    const int heads = mask_heads(params), rows = mask_rows(call, q_tile);
    GLOBAL const Mask* corner =
        static_cast<GLOBAL const Mask*>(call.arrays.mask) +
        params.mask.offset(q_tile.request, 0, 0, call.first_key(q_tile.request));
    Bits all{0, kAll, params.mask.token ? unsigned(kAll) : 0};
    UNROLL_BY(4)
    for (; row < rows; row += step) {
      const int token = top + unsigned(row) / heads, head = unsigned(row) % heads;
      Bits own = read(corner + params.mask.offset(0, token, head),
                      Config::has_dense_mask_rows ? 1 : params.mask.element, key,
                      round_up(q_tile.seen.end, int(kRun)));
      const Span visible =
          params.mask.token ? call.keys_seen(q_tile.lag + token, q_tile.seen.end) : q_tile.seen;
      const unsigned earlier = MaskSummary::bits_of({0, q_tile.lag + token + 1}, key);
      own.causal = (earlier & own.clear) | ~(earlier | own.seen);
      own.seen &= MaskSummary::bits_of(visible, key);
      all = all.with(own);
    }
    return {all.seen, all.clear & MaskSummary::bits_of(q_tile.common, key),
            (all.causal | ~MaskSummary::bits_of(q_tile.seen, key)) & kAll};
  }

  // Thread 0 gets those of the first `count` threads together.
  static FUNC void add_up(Worker worker, THREAD Extent& seen, THREAD Extent& clear, int count) {
    SHARED int* mine = worker.shared_at<int>(0) + worker.index;
    for (int left = count; left > 1; left = ceil_div(left, 2)) {
      const int kept = ceil_div(left, 2);
      if (kept <= worker.index && worker.index < left) {
        seen.store(mine);
        clear.store(mine + 3 * kThreads);
      }
      barrier();
      if (worker.index + kept < left) {
        seen = seen.with(Extent::load(mine + kept));
        clear = clear.with(Extent::load(mine + 3 * kThreads + kept));
      }
    }
  }
};

}  // namespace glass
