// MX rows to plain FP8 with one scale each: every block is shifted to its row's largest scale.
// folding.py launches it.
#pragma once

#include "encoded.h"
#include "float8_atoms.h"

namespace glass {

// Multiplies four FP8 codes by 2^exponent, and rounds once. What float16 would round is far below
// the least code.
template <typename Format>
struct Shifter {
  CONST bool kE5M2 = Format::kDropped == E5M2::kDropped;

  // One float16 does not span E5M2's range.
  unsigned first, second;

  FUNC explicit Shifter(int exponent)
      : first(power_pair(exponent)), second(power_pair(smaller(exponent + 24, 0))) {}

  static FUNC unsigned power_pair(int exponent) {
    return (exponent < -14 ? 1 << (larger(exponent, -24) + 24) : (exponent + 15) << 10) * 0x10001;
  }

  FUNC unsigned run(unsigned word) const {
    unsigned shifted = 0;
    UNROLL
    for (int i = 0; i < 2; ++i) {
      unsigned pair = ptx::mul_f16x2(widen_pair<Format, false>(word, i), first);
      if (kE5M2) pair = ptx::mul_f16x2(pair, second);
      shifted |= unsigned(ptx::fp8x2_from_f16x2<kE5M2>(pair)) << 16 * i;
    }
    if (!kE5M2) return shifted;
    // The conversion saturates infinities, so codes with a full exponent are put back.
    const unsigned specials = ptx::prmt((word & 0x7c7c7c7c) + 0x04040404, 0, 0xba98);
    return (shifted & ~specials) | (word & specials);
  }
};

// A block takes one row, or one row for each lane if the codes are column-major. It reads them
// twice, the second time from the cache.
template <typename Config>
struct Fold {
  using Spec = typename Config::Codes;
  using Piece = glass::Piece<Spec, kVectorBytes>;
  CONST bool kFp4 = Spec::Format::kBits == 4;
  CONST int kRows = Config::kRows, kItems = Config::kItems, kTeam = Config::kThreads / kRows;

  // folding.py generates these.
  using Arrays = FoldArrays;
  using Params = FoldParams;

  static FUNC void run(Worker worker, Arrays arrays, const Params& params) {
    const int64 row = worker.block * kRows + worker.index % kRows;
    const int own = worker.index / kRows, count = params.pieces;
    Piece pieces[kItems];

    unsigned largest = 0;
    for (int first = own; first < count; first += kItems * kTeam) {
      load(pieces, arrays, params, row, first);
      UNROLL
      for (int i = 0; i < kItems; ++i) largest = larger(largest, scale_that_counts(pieces[i]));
    }
    largest = largest_of_row(worker, largest);
    if (row >= params.padded_rows) return;

    const Scale scale(largest);
    if (own == 0) arrays.out_scales[row] = scale.second * scale.first * (kFp4 ? 1.0f / 64 : 1.0f);
    for (int first = own; first < count; first += kItems * kTeam) {
      load(pieces, arrays, params, row, first);
      UNROLL
      for (int i = 0; i < kItems; ++i) {
        const int64 piece = first + i * kTeam;
        Byte* out = arrays.out + row * params.pitch + piece * kVectorBytes;
        if (piece < count) store_pack(out, folded(pieces[i], largest));
      }
    }
  }

  static FUNC void load(Piece (&pieces)[kItems], Arrays arrays, const Params& params, int64 row,
                        int first) {
    const Encoded<Spec> x{{arrays.codes, params.code_row, params.code_column},
                          {{arrays.scales, params.scale_row, params.scale_column}}};
    UNROLL
    for (int i = 0; i < kItems; ++i) {
      const unsigned piece = first + i * kTeam;
      pieces[i] = Piece{};
      if (row < params.rows && piece < params.pieces) pieces[i].load(x, row, piece);
    }
  }

  // Quantisers differ in the scale that they give to zeros, and a large one would flush the row.
  static FUNC unsigned scale_that_counts(const Piece& piece) {
    unsigned bits = 0;
    UNROLL
    for (int i = 0; i < Piece::Words::kSize; ++i) bits |= piece.words.at[i];
    const unsigned scale = piece.block.scale;
    return bits & (kFp4 ? 0x77777777 : 0x7f7f7f7f) || scale == 255 ? scale : 0;
  }

  static FUNC unsigned largest_of_row(Worker worker, unsigned largest) {
    UNROLL
    for (int mask = kWarp / 2; mask >= kRows; mask /= 2)
      largest = larger(largest, __shfl_xor_sync(~0u, largest, mask));
    Byte* by_thread = worker.shared_at<Byte>(0);
    by_thread[worker.index] = largest;
    barrier();
    UNROLL
    for (int first = 0; first < Config::kThreads; first += kWarp)
      largest = larger<unsigned>(largest, by_thread[first + worker.index % kWarp]);
    return largest;
  }

  // FP4 goes to the top of E4M3's range, 64 times its value, where it has the most room to fall.
  static FUNC Pack<unsigned, 4> folded(const Piece& piece, unsigned largest) {
    const int shift = smaller(int(piece.block.scale) - int(largest), 0);
    const Shifter<typename Config::Folded> shifter(shift + (kFp4 ? 12 : 0));
    Pack<unsigned, 4> words;
    UNROLL
    for (int i = 0; i < 4; ++i)
      words.at[i] = shifter.run(kFp4 ? spread(piece.words.at[i / 2], i % 2) : piece.words.at[i]);
    return words;
  }

  // Half a word of FP4, as four E4M3 codes of 1/64 the value.
  static FUNC unsigned spread(unsigned word, int upper) {
    const unsigned codes = __byte_perm(word, word >> 4, upper ? 0x7362 : 0x5140);
    return (codes << 2 & 0x1c1c1c1c) | (codes << 4 & 0x80808080);
  }
};

}  // namespace glass
