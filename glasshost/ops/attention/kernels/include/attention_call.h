// The run-time arguments of the attention kernels, and how they divide into query tiles.
// `attention_arguments` in launch.py generates AttentionArrays and AttentionParams.
//
// The query heads that share a KV head are packed with their tokens: row r is head r % group of
// token r / group. Tokens are numbered as in q: through all requests if paged, and otherwise within
// one. A query tile is up to BM rows of one request.
//
// Packed sequences count as paged, with one page for each request. A page may start at any token,
// so cu_seqlens_k serves as the block table, and its differences as the lengths.
#pragma once

#include "error_flag.h"
#include "groups.h"

namespace glass {

// A request's number of keys, if an index that it depends on is bad.
CONST int kUnknownLength = -1;

struct QueryTile {
  int request;
  // A query tile may have no rows at all.
  int first_row, rows;
  // A query's position among its request's keys is this plus its token.
  int lag;
  // The keys that at least one row attends to, and the keys that every row attends to.
  Span seen, common;
  // Whether its request's bounds or length are invalid. It then sees no keys, and gives NaN.
  bool is_bad;

  // The KV tiles that it attends to. They start at multiples of their size, so a row's result does
  // not depend on which query tile the row is in.
  FUNC Span tiles(int keys) const THREAD {
    return seen.first < seen.end ? Span{seen.first / keys, ceil_div(seen.end, keys)} : Span{0, 0};
  }
};

struct Query {
  int token, head;
};

// What attention_scan.h finds in a mask for one query tile. In scratch all the tiles' ranges come
// first, and then their bits, if a kernel wants those.
struct MaskSummary {
  using Word = unsigned short;
  CONST int kKeysPerWord = 16;

  // The first and the end of a QueryTile's `seen`, and of its `common`.
  using Ranges = Pack<int, 4>;

  THREAD const AttentionParams& params;
  GLOBAL const void* scratch;
  int index;

  FUNC GLOBAL int* ranges() const THREAD { return ranges_of(index); }

  // A bit for each key that some row sees. Only the words that `seen` touches hold anything.
  FUNC GLOBAL Word* seen_keys() const THREAD {
    return reinterpret_cast<GLOBAL Word*>(ranges_of(params.q_tiles)) +
           int64(index) * ceil_div(params.most_keys, int(kKeysPerWord));
  }

  FUNC GLOBAL int* ranges_of(int64 q_tile) const THREAD {
    return static_cast<GLOBAL int*>(const_cast<GLOBAL void*>(scratch)) + q_tile * Ranges::kSize;
  }
};

struct AttentionCall {
  AttentionArrays arrays;
  THREAD const AttentionParams& params;

  // Padding tokens before the first request and after the last are groups too, with no keys.
  FUNC Groups requests() const THREAD {
    return {arrays.cu_seqlens_q, params.cu_seqlens_q, params.requests,
            params.tokens,       params.group,        params.q_len};
  }

  // A search for a request would otherwise take these cache misses one after another.
  FUNC void prefetch_lengths(int request) const THREAD {
    if (!params.is_paged || request >= params.requests) return;
    prefetch(params.cu_seqlens_q.entry(arrays.cu_seqlens_q, request));
    prefetch(params.kv_lens.entry(arrays.kv_lens, request));
  }

  FUNC int kv_len(Group request) const THREAD {
    if (request.is_bad) return kUnknownLength;
    if (!requests().has(request.index)) return 0;
    if (!params.is_paged) return params.most_keys;
    if (params.is_packed) return packed_length(request.index);
    const Index given = params.kv_lens.at(arrays.kv_lens, request.index);
    return given.is_at_most(params.most_keys) ? given.low : int(kUnknownLength);
  }

  // Where two totals are out of order, either may be the wrong one, so its neighbours count too.
  FUNC int packed_length(int request) const THREAD {
    Index totals[4];
    UNROLL
    for (int i = 0; i < 4; ++i)
      totals[i] =
          params.kv_lens.at(arrays.kv_lens, smaller(larger(request - 1 + i, 0), params.requests));
    const bool is_valid = totals[1].is_at_most(params.most_keys) &
                          totals[2].is_at_most(params.most_keys) &
                          (totals[0].low <= totals[1].low) & (totals[1].low <= totals[2].low) &
                          (totals[2].low <= totals[3].low);
    return is_valid ? totals[2].low - totals[1].low : int(kUnknownLength);
  }

  // The place of a request's first key along the mask's axis of keys.
  FUNC int first_key(int request) const THREAD {
    return params.is_packed ? *params.kv_lens.entry(arrays.kv_lens, request) : 0;
  }

  FUNC float k_scale() const THREAD {
    return params.k_scale.at(arrays.k_scale, 0, params.k_factor);
  }
  FUNC float v_scale() const THREAD {
    return params.v_scale.at(arrays.v_scale, 0, params.v_factor);
  }

  // What the values are multiplied by, or NaN if either cache's scale is invalid.
  FUNC float result_scale() const THREAD {
    const float scale = v_scale();
    return is_valid_scale(k_scale()) & is_valid_scale(scale) ? scale : not_a_number();
  }

  // What to subtract from a global token number to get this request's: 0 if paged.
  FUNC int uncounted_tokens(int request) const THREAD {
    return params.is_paged ? 0 : request * params.q_len;
  }

  // `reports` must be true in one of the calling threads, which then reports any bad index.
  FUNC QueryTile q_tile(int index, Group request, int height, bool reports) const THREAD {
    const int given_keys = kv_len(request), uncounted = uncounted_tokens(request.index);
    const Span rows = requests().rows(index, request, height);
    QueryTile it;
    it.request = request.index;
    it.first_row = rows.first - uncounted * params.group;
    it.rows = smaller(rows.end - rows.first, height);
    // The length of a request with no queries does not count.
    it.is_bad = request.is_bad || (given_keys == kUnknownLength && it.rows > 0);
    // Packed requests share their totals, so a bad one is reported whoever has it.
    if (reports && (it.is_bad || (params.is_packed && given_keys == kUnknownLength)))
      params.error.set(request.is_bad ? kBadStarts : kBadLength);
    if (reports && !is_valid_scale(k_scale())) params.error.set(kBadKeyScale);
    if (reports && !is_valid_scale(v_scale())) params.error.set(kBadValueScale);

    const int keys = it.rows > 0 ? larger(given_keys, 0) : 0;
    it.lag = keys - (request.items.end - uncounted);
    const Span top = keys_seen(it.lag + it.first_row / params.group, keys);
    const Span bottom = keys_seen(it.lag + (it.first_row + it.rows - 1) / params.group, keys);
    it.seen = {top.first, bottom.end};
    it.common = {bottom.first, top.end};
    return it;
  }

  // The same, less the keys that the mask hides or changes, if attention_scan.h has looked.
  template <typename Config>
  FUNC QueryTile masked_q_tile(int index, Group request, bool reports) const THREAD {
    QueryTile it = q_tile(index, request, Config::BM, reports);
    if (Config::is_mask_scanned) {
      const MaskSummary::Ranges ranges =
          load_pack<MaskSummary::Ranges>(MaskSummary{params, arrays.summaries, index}.ranges());
      it.seen = {ranges.at[0], ranges.at[1]};
      it.common = {ranges.at[2], ranges.at[3]};
    }
    return it;
  }

  // The number of the query tile that has a row, which counts through all requests.
  FUNC int index_of(int request, int first_token, int row, int height) const THREAD {
    return requests().first_m_tile(request, first_token, height) +
           (row - first_token * params.group) / height;
  }

  FUNC Span keys_seen(int64 position, int keys) const THREAD {
    return {int(larger<int64>(position - params.window_left, 0)),
            int(smaller<int64>(position + params.window_right + 1, keys))};
  }

  // Rows past the query tile's end repeat its last.
  FUNC Query query(THREAD const QueryTile& q_tile, int kv_head, int row) const THREAD {
    const unsigned own = q_tile.first_row + smaller(row, q_tile.rows - 1);
    const unsigned group = params.group;
    return {int(own / group), int(kv_head * group + own % group)};
  }

  // The offset of a row in q or out. If paged, their stride between requests is 0.
  FUNC int64 offset(THREAD const HeadStrides& strides, int request, Query of) const THREAD {
    return strides.offset(request, of.token, of.head);
  }
};

}  // namespace glass
