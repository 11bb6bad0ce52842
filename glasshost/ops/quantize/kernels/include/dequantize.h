// Codes and scales to values, at any strides.
#pragma once

#include "encoded_operands.h"
#include "sweep.h"

namespace glass {

template <typename Config>
struct Dequantize {
  using Spec = typename Config::Codes;
  using Out = typename Config::Values;
  using Vector = Pack<Out, kVectorBytes / sizeof(Out)>;
  // The encoded matrices are named as a product's a.
  using Arrays = ScalingArrays;
  using Params = ScalingParams;
  CONST int kCount = 8, kItems = Config::kItems;

  static FUNC void run(Worker worker, Arrays arrays, THREAD const Params& params) {
    if (Config::is_awaited) let_next_kernel_start();
    const Sweep<Config, kCount> sweep(worker, params);
    if (!sweep.has(0)) return;
    const Encoded<Spec> x = encoded_a<Spec>(arrays, params, sweep.problem);
    const typename Spec::Real factor = x.scaling.factor();

    // All loads come before the first store, which the compiler must assume could alias them.
    Piece<Spec, kCount> pieces[kItems];
    UNROLL
    for (int i = 0; i < kItems; ++i) {
      if (sweep.has(i)) pieces[i].load(x, sweep.row(i), sweep.piece(i));
    }
    Walk<GLOBAL Out*> results = sweep.walk(arrays.out, params.values, kCount);
    UNROLL
    for (int i = 0; i < kItems; ++i) {
      if (!sweep.has(i)) continue;
      const int64 row = sweep.row(i), piece = sweep.piece(i);
      GLOBAL Out* out = results.next();
      UNROLL
      for (int first = 0; first < kCount; first += Vector::kSize) {
        const Vector values = pieces[i].template decode<Out>(x, row, piece, first, factor);
        store(out, params.values.column, first, params.k - piece * kCount, values);
      }
    }
  }

  // The row has `length` more elements from `out` on.
  static FUNC void store(GLOBAL Out* out, int64 step, int first, int64 length, Vector values) {
    if (Config::has_value_vectors) {
      if (Spec::kWholePieces || first < length) store_pack(out + first, values);
      return;
    }
    UNROLL
    for (int e = 0; e < Vector::kSize; ++e) {
      if (Spec::kWholePieces || first + e < length) out[(first + e) * step] = values.at[e];
    }
  }
};

}  // namespace glass
