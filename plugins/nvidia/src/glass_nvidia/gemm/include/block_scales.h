// Writes a product's scales as cuBLASLt reads them, and can pad a's codes with rows of zeros.
// block_scales.py launches it.
#pragma once

#include "encoded_operands.h"
#include "epilogue.h"

namespace glass {

template <typename Config>
struct BlockScales {
  // block_scales.py lists the fields of these generated structs.
  using Arrays = KernelArrays;
  using Params = KernelParams;
  using Vector = Pack<unsigned, 4>;
  // The stretch of k that shares one of the library's scales, and the scales that a thread takes.
  CONST int kDepth = 128, kItems = Config::kItems;

  // Each table of scales has its own threads, and those that are left copy the codes.
  static FUNC void run(Worker worker, Arrays arrays, const Params& params) {
    const auto a = encoded_a<typename Config::A>(arrays.operands, params.gemm, 0);
    const auto b = encoded_b<typename Config::B>(arrays.operands, params.gemm, 0);
    const int64 m = params.gemm.m, n = params.gemm.n;
    int64 index = worker.block * Config::kThreads + worker.index;

    if (index < params.head.threads) return fill(arrays.head, params.head, a, m, index);
    index -= params.head.threads;
    if (index < params.tail.threads) return fill(arrays.tail, params.tail, a, m, index);
    index -= params.tail.threads;
    if (index < params.columns.threads) return fill(arrays.columns, params.columns, b, n, index);
    index -= params.columns.threads;
    if (index < params.vectors) copy_codes(arrays.padded, params, a, index);
  }

  // Neighbouring threads take neighbouring lines. Whatever is past the operand's edge gets 0.
  template <typename Table, typename Spec>
  static FUNC void fill(float* out, const Table& table, const Encoded<Spec>& x, int64 lines,
                        unsigned index) {
    const int64 own = index % unsigned(table.lines), first = index / unsigned(table.lines) * kItems;
    const int64 line = table.first_line + own * table.line_step;
    float scales[kItems] = {};
    UNROLL
    for (int i = 0; i < kItems; ++i) {
      const int64 k = (first + i) * kDepth;
      if (line < lines && k < x.depth)
        scales[i] = x.scaling.at(x.scaling.line_block(line), x.scaling.k_block(k)).scale;
    }
    UNROLL
    for (int i = 0; i < kItems; ++i) {
      if (first + i < table.blocks)
        out[own * table.line_stride + (first + i) * table.block_stride] = scales[i];
    }
  }

  template <typename Spec>
  static FUNC void copy_codes(Byte* out, const Params& params, const Encoded<Spec>& a,
                              unsigned index) {
    const unsigned across = a.depth / kVectorBytes;
    const int64 row = index / across, k = index % across * kVectorBytes;
    Vector codes{};
    if (row < params.gemm.m)
      codes = load_pack<Vector>(reinterpret_cast<const Byte*>(a.codes.at(row, 0)) + k);
    store_pack(out + row * params.pitch + k, codes);
  }
};

}  // namespace glass
