// Helpers for a GEMM whose groups of rows each have their own b. experts.py lists the fields that
// it adds to the generated KernelArrays and KernelParams.
#pragma once

#include "groups.h"
#include "pool.h"
#include "staged_output.h"

namespace glass {

FUNC Groups expert_groups(const KernelArrays& arrays, const KernelParams& params) {
  return {arrays.offsets, params.offsets, int(params.pool.batch.count), int(params.gemm.m), 1};
}

// Moves the bias, and the scales of a b that is encoded, to one expert's. Its b itself is reached
// through the tensor map.
template <typename Spec>
FUNC Operands expert_operands(const KernelArrays& arrays, const KernelParams& params, int expert) {
  Operands own = arrays.operands;
  params.pool.pick_b<Spec>(own, expert);
  return own;
}

// Called by a whole warp. With invalid offsets there are no work tiles.
FUNC bool are_offsets_valid(const Groups& groups) {
  bool are_valid = true;
  UNROLL_BY(4)
  for (int group = lane(); group <= groups.count; group += kWarp) {
    const Index own = groups.total(group), before = groups.total(larger(group - 1, 0));
    are_valid &= own.is_at_most(groups.items) & (before.low <= own.low);
  }
  return __all_sync(kAllLanes, are_valid);
}

// Zeroes the rows before the first group and after the last. Invalid offsets make all rows NaN
// instead. `warps` warps share that.
template <typename Config>
FUNC void clear_ungrouped(const Output<Config>& output, const Groups& groups,
                          const ErrorFlag& error, int warp, int warps) {
  const auto fill_rows = [&](float value, int first, int end) {
    constexpr int kRows = 2;
    for (int row = first + warp * kRows; row < end; row += warps * kRows)
      fill(value, output, row, smaller(end - row, kRows), 0, int(output.gemm.n));
  };
  if (!are_offsets_valid(groups)) {
    if (warp == 0 && lane() == 0) error.set(kBadOffset);
    return fill_rows(not_a_number(), 0, groups.items);
  }
  fill_rows(0, 0, groups.start(0));
  fill_rows(0, groups.start(groups.count), groups.items);
}

}  // namespace glass
