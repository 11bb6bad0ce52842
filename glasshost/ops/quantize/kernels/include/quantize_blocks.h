// Values to FP8 codes, with a float32 scale for each block of any shape, at any strides.
//
// A team of threads takes a block. It reads the block twice, the second time from the cache.
#pragma once

#include "float8.h"
#include "strided.h"

namespace glass {

template <typename Config>
struct QuantizeBlocks {
  using In = typename Config::Values;
  using Format = typename Config::Format;
  // blocks.py generates these.
  using Arrays = BlockArrays;
  using Params = BlockParams;
  CONST int kPiece = Config::kPiece, kTeam = Config::kTeam;
  CONST unsigned kInfinity = 0x7f800000, kLeastNormal = 0x00800000;

  // One thread's pieces of a block, which are kTeam apart in row-major order.
  struct Cursor {
    int row, piece, pieces_across;

    FUNC Cursor(int member, int across) THREAD : row(member / across),
                                                 piece(member % across),
                                                 pieces_across(across) {}

    FUNC void advance() THREAD {
      row += kTeam / pieces_across;
      piece += kTeam % pieces_across;
      if (piece < pieces_across) return;
      piece -= pieces_across;
      ++row;
    }

    template <typename Steps>
    FUNC int64 offset(THREAD const Steps& strides) const THREAD {
      return row * strides.row + piece * kPiece * strides.column;
    }
  };

  static FUNC void run(Worker worker, Arrays arrays, THREAD const Params& params) {
    const int64 block = worker.block * (Config::kThreads / kTeam) + worker.index / kTeam;
    const int64 line = block / params.blocks_across, problem = line / params.blocks_down;
    const int64 i = line - problem * params.blocks_down, j = block - line * params.blocks_across;
    const int64 top = i * params.height, left = j * params.width;
    // A team past the last block has no rows, but its warp needs it for the shuffles.
    const int rows =
        problem < params.batch.count ? int(smaller(params.height, params.rows - top)) : 0;
    const Cursor start(worker.index % kTeam,
                       int(smaller(params.width, params.columns - left)) / kPiece);
    GLOBAL const In* x = arrays.x + offset(params, params.values, problem, top, left);
    float values[kPiece];

    // As a bit pattern, so that a NaN is the largest.
    unsigned amax = 0;
    for (Cursor at = start; at.row < rows; at.advance()) {
      read_strided<Config::kVector>(values, x + at.offset(params.values), 0);
      UNROLL
      for (int e = 0; e < kPiece; ++e)
        amax = larger(amax, bit_cast<unsigned>(values[e]) & 0x7fffffff);
    }
    amax = largest_of_team(worker, amax);
    const bool is_finite = amax < kInfinity;
    const float scale =
        math::max(bit_cast<float>(amax) / Format::largest(), bit_cast<float>(+kLeastNormal));
    if (rows > 0 && worker.index % kTeam == 0) {
      arrays.scales[offset(params, params.scales, problem, i, j)] =
          amax == 0   ? 0
          : is_finite ? scale
                      : bit_cast<float>(0x7fc00000u);
    }

    GLOBAL Byte* codes = arrays.codes + offset(params, params.codes, problem, top, left);
    for (Cursor at = start; at.row < rows; at.advance()) {
      read_strided<Config::kVector>(values, x + at.offset(params.values), 0);
      Pack<Byte, kPiece> bytes;
      UNROLL
      for (int e = 0; e < kPiece; ++e)
        bytes.at[e] = is_finite ? Format::push(0, quotient(values[e], scale)) >> 24 : 0;
      store_pack(codes + at.offset(params.codes), bytes);
    }
  }

  // Some devices would flush a subnormal value, so it is raised by 2^64 with integer operations.
  static FUNC float quotient(float value, float scale) {
    const unsigned bits = bit_cast<unsigned>(value), size = bits & 0x7fffffff;
    if (size >= kLeastNormal || size == 0) return value / scale;
    const unsigned raised = bit_cast<unsigned>(float(size) * bit_cast<float>(42u << 23));
    return bit_cast<float>(bits - size + raised) / scale * bit_cast<float>(63u << 23);
  }

  template <typename Steps>
  static FUNC int64 offset(THREAD const Params& params, THREAD const Steps& strides, int64 problem,
                           int64 row, int64 column) {
    return params.batch.offset(problem, strides) + row * strides.row + column * strides.column;
  }

  static FUNC unsigned largest_of_team(Worker worker, unsigned own) {
    const int lane = worker.index % kWarp;
    UNROLL
    for (int mask = 1; mask < smaller(+kTeam, +kWarp); mask *= 2)
      own = larger(own, bit_cast<unsigned>(shuffle(bit_cast<float>(own), lane ^ mask)));
    if (kTeam <= kWarp) return own;
    SHARED unsigned* of_warp = worker.shared_at<unsigned>(0);
    if (lane == 0) of_warp[worker.index / kWarp] = own;
    barrier();
    UNROLL
    for (int warp = 0; warp < kTeam / kWarp; ++warp) own = larger(own, unsigned(of_warp[warp]));
    return own;
  }
};

}  // namespace glass
