// Which requests' keys and values attention_copy.h copies for TMA, and where to.
//
// The copy has room for a fixed number of keys for each query token, so a request finds its pages
// from its own tokens. It is copied if its keys fit there, and enough rows read them to pay for it.
#pragma once

#include "attention_call.h"

namespace glass {

template <typename Config>
struct CacheCopy {
  CONST int kPageSize = Config::kCopyPageSize;

  // As in cache_copy.py.
  static FUNC int keys_per_token(const AttentionParams& params) { return larger(params.group, 2); }

  static FUNC int first_page(const AttentionParams& params, Span tokens) {
    return ceil_div<unsigned>(tokens.first * keys_per_token(params), kPageSize);
  }

  // A bad length is below 0, so its request stays where it is.
  static FUNC bool has(const AttentionParams& params, Span tokens, int kv_len) {
    const int pages = tokens.end * keys_per_token(params) / kPageSize - first_page(params, tokens);
    return kv_len > 0 && kv_len <= pages * kPageSize &&
           (tokens.end - tokens.first) * params.group >= Config::kLeastCopiedRows;
  }
};

}  // namespace glass
