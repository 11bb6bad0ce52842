// What every attention kernel is told at run time, and how that divides into strips.
// attention_launch.py packs it.
//
// The query heads that share a KV head are packed with their tokens: row r of a request is head
// r % group of token r / group. A strip is up to BM rows of one request. Every index is clamped as
// it is read, so a bad one gives a wrong result, but touches no other memory.
#pragma once

#include "groups.h"

namespace glass {

struct AttentionArrays {
  GLOBAL const void* q;
  GLOBAL const void* k;
  GLOBAL const void* v;
  GLOBAL const void* starts;
  GLOBAL const void* kv_lens;
  GLOBAL const void* table;
  GLOBAL const void* mask;
  GLOBAL const void* sinks;
  GLOBAL const void* slopes;
  GLOBAL const void* k_scale;
  GLOBAL const void* v_scale;
  GLOBAL const void* plan;
  GLOBAL const void* partials;
  // What this kernel writes: the plan, the partial results, or the result.
  GLOBAL void* output;
};

// Unpaged, each request has `q_len` tokens, and one full page of its own.
struct AttentionParams {
  float scale, softcap, k_factor, v_factor;
  int is_paged, requests, tokens, q_len, kv_heads, group, head_size;
  int pages, page_size, most_keys;
  // How far a query sees, from its own position.
  int behind, ahead;
  int strips, segments, least_share, strip_overhead;
  HeadStrides q, k, v, mask, out;
  Indices starts, kv_lens, table;
  Reals sinks, slopes, k_scale, v_scale;
};

struct Strip {
  int request;
  // In the request. A strip may have no rows at all.
  int first_row, rows;
  // The position of the request's first query.
  int lag;
  // The keys that some row sees, and those that all do.
  Span seen, common;

  // Tiles start at multiples of their size, so a row's bits do not depend on its strip.
  FUNC Span tiles(int keys) const THREAD {
    return seen.first < seen.end ? Span{seen.first / keys, ceil_div(seen.end, keys)} : Span{0, 0};
  }
};

struct Query {
  int token, head;
};

struct AttentionCall {
  AttentionArrays arrays;
  THREAD const AttentionParams& params;

  // The tokens of no request are groups too, with no keys.
  FUNC Groups requests() const THREAD {
    return {arrays.starts, params.starts, params.requests,
            params.tokens, params.group,  params.q_len};
  }

  FUNC Strip strip(int index, int request, int height) const THREAD {
    const int given_keys =
        !requests().has(request) ? 0
        : params.is_paged ? params.kv_lens.at(arrays.kv_lens, request).clamped(params.most_keys)
                          : params.most_keys;
    Strip it;
    it.request = request;
    const Span rows = requests().rows(index, request, height);
    it.first_row = rows.first;
    it.rows = smaller(rows.end - rows.first, height);

    const int kv_len = it.rows > 0 ? given_keys : 0;
    it.lag = kv_len - rows.end / params.group;
    const Span top = keys_seen(it.lag + it.first_row / params.group, kv_len);
    const Span bottom = keys_seen(it.lag + (it.first_row + it.rows - 1) / params.group, kv_len);
    it.seen = {top.first, bottom.end};
    it.common = {bottom.first, top.end};
    return it;
  }

  FUNC Span keys_seen(int64 position, int kv_len) const THREAD {
    return {int(larger<int64>(position - params.behind, 0)),
            int(smaller<int64>(position + params.ahead + 1, kv_len))};
  }

  // Rows past the strip's end repeat its last.
  FUNC Query query(THREAD const Strip& strip, int kv_head, int row) const THREAD {
    const unsigned in_request = strip.first_row + smaller(row, strip.rows - 1);
    const unsigned group = params.group;
    return {int(in_request / group), int(kv_head * group + in_request % group)};
  }

  // In q or out. Paged, the tokens of all requests are one axis.
  FUNC int64 offset(THREAD const HeadStrides& strides, int request, Query of) const THREAD {
    return strides.offset(request, (params.is_paged ? requests().start(request) : 0) + of.token,
                          of.head);
  }
};

}  // namespace glass
