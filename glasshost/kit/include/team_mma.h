// For a product with few rows, whose tiles alone would leave a core too few warps: teams of warps
// each multiply a share of every tile's depth, and add their sums at the end.
#pragma once

#include "block_mma.h"

namespace glass {

// `Part` is one team's BlockMma.
template <typename Part, int kTeams>
struct TeamMma {
  CONST int kThreads = kTeams * Part::kThreads, kSums = Part::kRuns * Part::kRun;

  int team, place;
  Part part;

  FUNC explicit TeamMma(unsigned member) THREAD : team(member / Part::kThreads),
                                                  place(member % Part::kThreads),
                                                  part(member % Part::kThreads) {}

  // `loop` is a MainLoop. So many warps hide each other's reads, and have no registers for more.
  template <int kStages, int kDepth, typename Loop, typename A, typename B>
  FUNC void run(Loop loop, THREAD A& a, THREAD B& b, int tiles) THREAD {
    static_assert(kDepth == kTeams * Part::kStep, "a team takes one step of a tile");
    loop.fill(a, b);
    int reading = 0, writing = kStages - 1;
    UNROLL_BY(1)
    for (int tile = 0; tile < tiles; ++tile) {
      copy_wait<kStages - 2>();
      barrier();
      loop.begin(a, b, writing);
      typename Part::Fragments fragments;
      part.load(fragments, loop.a_tile(reading), loop.b_tile(reading), team * Part::kStep);
      part.multiply(fragments);
      loop.end(a, b, writing);
      writing = reading;
      reading = reading + 1 == kStages ? 0 : reading + 1;
    }
    copy_wait<0>();
    add_up(loop.worker.template shared_at<float>(0));
  }

  // The first team gets the whole sums, added in the teams' order. `room` may be the tiles'.
  FUNC void add_up(SHARED float* room) THREAD {
    barrier();
    UNROLL
    for (int e = 0; e < kSums; ++e)
      room[(team * kSums + e) * Part::kThreads + place] = part.sums[e];
    barrier();
    if (team > 0) return;
    UNROLL
    for (int e = kSums; e < kTeams * kSums; ++e)
      part.sums[e % kSums] += room[e * Part::kThreads + place];
  }
};

}  // namespace glass
