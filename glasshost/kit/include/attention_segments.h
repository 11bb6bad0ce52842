// How split attention divides its work, by the real lengths.
//
// All strips' tiles lie end to end, and the plan says where each strip starts. That line is cut
// into equal segments, one for each block of a KV head. A segment leaves a partial result for each
// strip that it meets, so one long request is spread as evenly as many short ones.
#pragma once

#include "attention_call.h"

namespace glass {

struct Segments {
  THREAD const AttentionParams& params;
  GLOBAL const int64* plan;
  int64 length, share;

  FUNC explicit Segments(THREAD const AttentionCall& call) THREAD
      : params(call.params),
        plan(static_cast<GLOBAL const int64*>(call.arrays.plan)),
        length(plan[params.strips]),
        share(larger<int64>(ceil_div<int64>(length, params.segments), params.least_share)) {}

  FUNC int strip_at(int64 place) const THREAD {
    Span among{0, params.strips};
    while (among.end - among.first > 1) {
      const int middle = among.first + (among.end - among.first) / 2;
      among = plan[middle] > place ? Span{among.first, middle} : Span{middle, among.end};
    }
    return among.first;
  }

  // Those that meet a strip.
  FUNC Span of(int strip) const THREAD {
    const int64 first = plan[strip], end = plan[strip + 1];
    return first < end ? Span{int(first / share), int((end - 1) / share) + 1} : Span{0, 0};
  }

  // Where a partial result starts, in floats: its peak and total in one vector, then its sums.
  // `row` counts through all requests. Segments and rows rise together, so no two overlap.
  FUNC int64 record(int segment, int height, int row, int kv_head) const THREAD {
    return ((int64(segment) * height + row) * params.kv_heads + kv_head) *
           (round_up(params.head_size, 4) + 4);
  }
};

}  // namespace glass
