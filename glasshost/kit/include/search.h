// Searching values that rise, where each one is a load from device memory.
#pragma once

#include "basics.h"

namespace glass {

struct Span {
  int first, end;

  FUNC bool has(int x) const THREAD { return first <= x && x < end; }
};

// The last i for which `values.at(i) <= limit`, taking that for granted of the first. The loads of
// a round are in flight together. If the values do not rise, the next is still past the limit.
template <typename Values, typename T>
FUNC int last_at_most(Values values, Span among, T limit) {
  constexpr int kProbes = 7;
  UNROLL_BY(1)
  while (among.end - among.first > 1) {
    const int first = among.first, last = among.end - 1;
    const int step = (last - first + kProbes + 1) / (kProbes + 1);
    T probes[kProbes];
    UNROLL
    for (int i = 0; i < kProbes; ++i) probes[i] = values.at(smaller(first + (i + 1) * step, last));
    UNROLL
    for (int i = 0; i < kProbes; ++i) {
      const int place = smaller(first + (i + 1) * step, last);
      if (place < among.end) (probes[i] > limit ? among.end : among.first) = place;
    }
  }
  return among.first;
}

}  // namespace glass
