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
