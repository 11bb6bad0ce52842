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

// What a mask does to one KV tile of one query tile. A `clear` one is seen whole by every row, with
// no change to its logits. In a `causal` one the mask does just what causality would.
enum class Masking : Byte { hidden, partial, causal, clear };

// What attention_scan.h finds in a mask for one query tile: the ranges of each part of its keys,
// then its tile map, and then a bit for each key, if a kernel wants those.
struct MaskSummary {
  using Word = unsigned short;
  CONST int kKeysPerWord = 16;

  // The first and the end of a QueryTile's `seen`, and of its `common`.
  using Ranges = Pack<int, 4>;
  CONST int kMostParts = 8, kRangesBytes = kMostParts * sizeof(Ranges);

  THREAD const AttentionParams& params;
  GLOBAL Byte* bytes;

  FUNC MaskSummary(THREAD const AttentionParams& given, GLOBAL const void* scratch, int64 index)
      THREAD : params(given),
               bytes(static_cast<GLOBAL Byte*>(const_cast<GLOBAL void*>(scratch)) +
                     index * given.summary_bytes) {}

  FUNC GLOBAL int* ranges(int part) const THREAD {
    return reinterpret_cast<GLOBAL int*>(bytes + part * sizeof(Ranges));
  }

  // Joins the parts' ranges. Where their common keys do not touch, the longest stretch is kept.
  FUNC void narrow(THREAD QueryTile& q_tile) const THREAD {
    constexpr int kBatch = 4;
    Span seen{}, common{};
    UNROLL_BY(1)
    for (int first = 0; first < params.scan_parts; first += kBatch) {
      UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const Ranges own = load_pack<Ranges>(ranges(smaller(first + i, params.scan_parts - 1)));
        if (seen.end == 0) seen.first = own.at[0];
        seen.end = larger(seen.end, own.at[1]);
        const Span next{own.at[2] == common.end ? common.first : own.at[2], own.at[3]};
        if (next.end - next.first > common.end - common.first) common = next;
      }
    }
    q_tile.seen = seen, q_tile.common = common;
  }

  // In this and the next, only the entries that `seen` touches hold anything.
  FUNC GLOBAL Masking* tile_map() const THREAD {
    return reinterpret_cast<GLOBAL Masking*>(bytes + kRangesBytes);
  }

  // A word's bits for the keys in a range.
  static FUNC unsigned bits_of(Span keys, int first_key) {
    const int first = smaller(larger(keys.first, first_key) - first_key, int(kKeysPerWord));
    const int end = smaller(larger(keys.end, first_key) - first_key, int(kKeysPerWord));
    return ((1u << end) - 1) & ~((1u << first) - 1);
  }

  // A bit for each key that some row sees.
  FUNC GLOBAL Word* seen_keys() const THREAD {
    return reinterpret_cast<GLOBAL Word*>(bytes + kRangesBytes + params.tile_map_bytes);
  }
};

struct AttentionCall {
  AttentionArrays arrays;
  THREAD const AttentionParams& params;

  // If paged. Padding tokens before the first request and after the last are groups too, with no
  // keys.
  FUNC Groups requests() const THREAD {
    return {arrays.cu_seqlens_q, params.cu_seqlens_q, params.requests, params.tokens, params.group};
  }

  FUNC Group request_of_tile(int index, int height) const THREAD {
    return params.is_paged ? requests().of_m_tile(index, height)
                           : unpaged_request(unsigned(index) / unpaged_tiles(height));
  }

  FUNC Group request_of_token(int token) const THREAD {
    return params.is_paged ? requests().of_item(token)
                           : unpaged_request(unsigned(token) / params.q_len);
  }

  // Unpaged requests are all alike, so their query tiles are numbered with none to spare.
  FUNC Group unpaged_request(int index) const THREAD {
    return {index, {index * params.q_len, (index + 1) * params.q_len}, false};
  }
  FUNC unsigned unpaged_tiles(int height) const THREAD {
    return ceil_div<unsigned>(params.q_len * params.group, height);
  }

  FUNC int first_tile(int request, int first_token, int height) const THREAD {
    return params.is_paged ? requests().first_m_tile(request, first_token, height)
                           : int(request * unpaged_tiles(height));
  }

  // A search for a request would otherwise take these cache misses one after another.
  FUNC void prefetch_lengths(int request) const THREAD {
    if (!params.is_paged || request >= params.requests) return;
    prefetch(params.cu_seqlens_q.entry(arrays.cu_seqlens_q, request));
    prefetch(params.kv_lens.entry(arrays.kv_lens, request));
  }

  // The grid's threads together fetch the part of the block table that the hints expect to be read.
  FUNC void prefetch_pages(unsigned thread_number) const THREAD {
    constexpr int kEntriesPerSector = 8;
    if (!params.is_paged || params.is_packed || !params.likely_pages) return;
    const unsigned sectors = ceil_div(params.likely_pages, kEntriesPerSector);
    if (thread_number / sectors >= unsigned(params.requests)) return;
    prefetch(params.block_table.entry(arrays.block_table, thread_number / sectors,
                                      thread_number % sectors * kEntriesPerSector));
  }

  FUNC int kv_len(Group request) const THREAD {
    if (request.is_bad) return kUnknownLength;
    if (!params.is_paged) return params.most_keys;
    if (!requests().has(request.index)) return 0;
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

  // Whether V is a view of K's first elements.
  template <typename Config>
  FUNC bool values_are_in_keys() const THREAD {
    if (Config::kValueSize > Config::kHeadSize) return false;
    THREAD const HeadStrides& k = params.k;
    THREAD const HeadStrides& v = params.v;
    return arrays.k == arrays.v && k.outer == v.outer && k.token == v.token && k.head == v.head &&
           k.element == v.element;
  }

  FUNC float k_scale() const THREAD {
    return params.has_k_scale ? params.k_scale.at(arrays.k_scale, 0, 0) : params.k_factor;
  }
  FUNC float v_scale() const THREAD {
    return params.has_v_scale ? params.v_scale.at(arrays.v_scale, 0, 0) : params.v_factor;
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
    const int own = index - first_tile(request.index, request.items.first, height);
    const Span rows{request.items.first * params.group + own * height,
                    request.items.end * params.group};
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
    const Span top = keys_seen(it.lag + params.by_group.quotient(it.first_row), keys);
    const Span bottom =
        keys_seen(it.lag + params.by_group.quotient(it.first_row + it.rows - 1), keys);
    it.seen = {top.first, bottom.end};
    it.common = {bottom.first, top.end};
    return it;
  }

  // The same, less the keys that the mask hides or changes, if attention_scan.h has looked.
  template <typename Config>
  FUNC QueryTile masked_q_tile(int index, Group request, bool reports) const THREAD {
    QueryTile it = q_tile(index, request, Config::BM, reports);
    if (Config::is_mask_scanned) {
      // A kernel may have started while the scan still runs.
      wait_for_previous_kernel();
      MaskSummary(params, arrays.summaries, index).narrow(it);
    }
    return it;
  }

  // The query tile that is started in this place. A causal request's last tiles are its longest, so
  // they start first. But if each request is likely to have one, those start before all the spare
  // numbers, and so are spread evenly over the cores. They get the numbers that requests of
  // `likely_rows` would have, and the later places get the numbers between, so each comes once.
  FUNC int index_in_place(int place, int height) const THREAD {
    const int rows = params.likely_rows;
    if (!params.is_paged || !rows) return params.q_tiles - 1 - place;
    if (place < params.requests) return place + 1 + unsigned(place * rows) / height;
    const int spare = place - params.requests;
    return spare + smaller(ceil_div<unsigned>(spare * height, rows), unsigned(params.requests));
  }

  // For a query tile that sees some keys.
  FUNC MaskSummary summary_of(THREAD const QueryTile& q_tile, int height) const THREAD {
    const int first_token =
        params.is_paged ? requests().start(q_tile.request) : uncounted_tokens(q_tile.request);
    const int index = index_of(q_tile.request, first_token, first_row(q_tile), height);
    return MaskSummary(params, arrays.summaries, index);
  }

  // Counted through all requests.
  FUNC int first_row(THREAD const QueryTile& q_tile) const THREAD {
    return uncounted_tokens(q_tile.request) * params.group + q_tile.first_row;
  }

  // The number of the query tile that has a row, which counts through all requests.
  FUNC int index_of(int request, int first_token, int row, int height) const THREAD {
    return first_tile(request, first_token, height) + (row - first_token * params.group) / height;
  }

  FUNC Span keys_seen(int64 position, int keys) const THREAD {
    return {int(larger<int64>(position - params.window_left, 0)),
            int(smaller<int64>(position + params.window_right + 1, keys))};
  }

  // Rows past the query tile's end repeat its last.
  FUNC Query query(THREAD const QueryTile& q_tile, int kv_head, int row) const THREAD {
    const int own = q_tile.first_row + smaller(row, q_tile.rows - 1);
    const int token = params.by_group.quotient(own);
    return {token, own + (kv_head - token) * params.group};
  }

  // The offset of a row in q or out. If paged, their stride between requests is 0.
  FUNC int64 offset(THREAD const HeadStrides& strides, int request, Query of) const THREAD {
    return strides.offset(request, of.token, of.head);
  }
};

}  // namespace glass
