// The epilogues of the experts' products. The product is transposed: a warp has 16 columns of the
// weights in each of its two parts, and its accumulators run along the tile's rows.
#pragma once

#include "expert_gate.h"
#include "expert_tiles.h"
#include "wgmma.h"

namespace glass {

// An 8 x 8 matrix of 16-bit elements, in the layout of an accumulator, transposed across the warp.
FUNC unsigned movmatrix(unsigned pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

template <typename Config>
struct ExpertOutput {
  using In = typename Config::In;
  // A gated product's parts are the gate and the up projection of the same columns.
  CONST bool kIsGated = Config::is_first && Config::has_gate;
  CONST int kWarpgroupColumns = kIsGated ? kWgmmaM : 2 * kWgmmaM;

  const KernelArrays& arrays;
  const KernelParams& params;
  ExpertTile tile;
  // The first of the warpgroup's columns, and the warp's offset in each part.
  int left, inset;
  // By part, for this lane's two columns.
  float bias[2][2] = {};

  FUNC ExpertOutput(const KernelArrays& arrays, const KernelParams& params, ExpertTile tile,
                    int warp)
      : arrays(arrays),
        params(params),
        tile(tile),
        left(tile.column + warp / kWarpgroupWarps * kWarpgroupColumns),
        inset(warp % kWarpgroupWarps * 16) {
    if (!Config::has_bias) return;
    UNROLL
    for (int i = 0; i < 4; ++i) {
      const int part = i / 2, own = left + inset + i % 2 * 8 + lane() / 4;
      int64 column = smaller(kIsGated ? own : own + part * kWgmmaM, params.columns - 1);
      if (kIsGated)
        column = Config::is_interleaved ? 2 * column + part : column + part * params.columns;
      bias[part][i % 2] = arrays.bias[tile.expert * params.bias.row + column * params.bias.column];
    }
  }

  template <int kCount>
  FUNC float sum(const float (&accum)[2][kCount], int part, int i) const {
    return Config::has_bias ? accum[part][i] + bias[part][i / 2 % 2] : accum[part][i];
  }

  template <int kCount>
  FUNC void store(const float (&accum)[2][kCount]) const {
    if constexpr (Config::is_first) {
      store_hidden(accum, 0);
      if (!kIsGated) store_hidden(accum, 1);
    } else {
      store_sums(accum);
    }
  }

  // Two transposes give each lane eight neighbouring columns of one row.
  template <int kCount>
  FUNC void store_hidden(const float (&accum)[2][kCount], int part) const {
    const int row = lane() % 4 / 2 * 8 + lane() / 4;
    const int column = left + part * kWgmmaM + inset + lane() % 2 * 8;
    In* to = static_cast<In*>(arrays.results) + (tile.place + row) * params.width + column;
    UNROLL
    for (int top = 0; top < 2 * kCount; top += 16) {
      Pack<unsigned, 4> words;
      UNROLL
      for (int j = 0; j < 4; ++j) {
        const auto hidden = [&](int i) {
          return hidden_activation<Config>(sum(accum, part, i), sum(accum, 1, i), params.scalars);
        };
        const int i = top / 2 + 2 * j;
        words.at[j] = movmatrix(ptx::pair_from_f32<kIsBfloat<In>>(hidden(i), hidden(i + 1)));
      }
      transpose_in_quad(words.at);
      if (top + row < tile.rows && column < params.columns)
        write_pack(to + top * params.width, words);
    }
  }

  // A lane's four sums of a row are stored together. accumulator_sum.h puts them in order.
  template <int kCount>
  FUNC void store_sums(const float (&accum)[2][kCount]) const {
    if (left >= params.columns) return;
    const int row = lane() % 4 * 2;
    float* to = static_cast<float*>(arrays.results) + (tile.place + row) * params.width + left +
                2 * inset + lane() / 4 * 4;
    UNROLL
    for (int j = 0; j < kCount / 2; ++j) {
      const int i = j / 2 * 4 + j % 2, down = j / 2 * 8 + j % 2;
      const Pack<float, 4> sums{
          {sum(accum, 0, i), sum(accum, 0, i + 2), sum(accum, 1, i), sum(accum, 1, i + 2)}};
      if (down + row < tile.rows) write_pack(to + down * params.width, sums);
    }
  }
};

}  // namespace glass
