// Sliced K, for a GEMM with so few rows that an SM would have too few warps. Sets of warps each
// multiply one slice of every K tile, and their accumulators are added at the end.
#pragma once

#include "block_mma.h"

namespace glass {

// `Part` is the BlockMma of one slice.
template <typename Part, int kSlicesK>
struct SlicedKMma {
  CONST int kThreads = kSlicesK * Part::kThreads, kSums = Part::kRuns * Part::kRun;

  int k_slice, place;
  Part part;

  FUNC explicit SlicedKMma(unsigned thread_id) THREAD : k_slice(thread_id / Part::kThreads),
                                                        place(thread_id % Part::kThreads),
                                                        part(thread_id % Part::kThreads) {}

  // Slice 0 gets the total, added in order of the slices. `room` may reuse the tiles' memory.
  FUNC void add_up(SHARED float* room) THREAD {
    if (kSlicesK == 1) return;
    barrier();
    UNROLL
    for (int e = 0; e < kSums; ++e)
      room[(k_slice * kSums + e) * Part::kThreads + place] = part.accum[e];
    barrier();
    if (k_slice > 0) return;
    UNROLL
    for (int e = kSums; e < kSlicesK * kSums; ++e)
      part.accum[e % kSums] += room[e * Part::kThreads + place];
  }
};

}  // namespace glass
