// The partial results of split-KV attention: how they are stored in scratch, and how they are
// added.
#pragma once

#include "softmax.h"

namespace glass {

// One query row's result over some of its keys: a PartialHeader, which launch.py generates, and
// then the unnormalized accumulators, padded to whole vectors. Offsets and sizes count floats.
struct PartialRecord {
  CONST int kHeader = sizeof(PartialHeader) / sizeof(float);
  CONST int kRowMax = GLASS_OFFSET_OF(PartialHeader, row_max) / sizeof(float);
  CONST int kRowSum = GLASS_OFFSET_OF(PartialHeader, row_sum) / sizeof(float);

  static FUNC constexpr int size(int value_size) { return round_up(value_size, 4) + kHeader; }

  // Where the record of one segment of a row starts. `row` counts through all requests.
  static FUNC int64 offset(THREAD const AttentionParams& params, int segment, int row,
                           int kv_head) {
    return ((int64(segment) * params.segment_rows + row) * params.kv_heads + kv_head) *
           size(params.value_size);
  }

  // Of this lane's row i. Only the lane that has the row's first column stores it.
  template <typename Config>
  static FUNC void store_header(GLOBAL float* record, THREAD OnlineSoftmax<Config>& softmax,
                                int i) {
    if (softmax.accum.column(0) == 0) {
      Pack<float, 4> header{};
      header.at[kRowMax] = softmax.row_max[i];
      header.at[kRowSum] = softmax.row_sum[i];
      UNROLL
      for (int first = 0; first < kHeader; first += 4) store_pack(record + first, header);
    }
  }

  // Stores this lane's part of its row i.
  template <typename Config>
  static FUNC void store(GLOBAL float* record, THREAD OnlineSoftmax<Config>& softmax, int i) {
    using Accum = typename OnlineSoftmax<Config>::Accum;
    constexpr int kSize = smaller(int(Accum::kRun), 4);
    store_header(record, softmax, i);
    UNROLL
    for (int j = 0; j < Accum::kColumns; j += kSize) {
      Pack<float, kSize> accum;
      UNROLL
      for (int e = 0; e < kSize; ++e) accum.at[e] = softmax.accum.at(i, j + e);
      const int column = softmax.accum.column(j);
      if (Config::kValueSize == Config::kValueWidth ||
          column < round_up(int(Config::kValueSize), 4))
        store_pack(record + kHeader + column, accum);
    }
  }

  // Stores this lane's part of all its rows of a query tile, as one segment's.
  template <typename Config>
  static FUNC void store_rows(THREAD const AttentionCall& call, GLOBAL const void* scratch,
                              int segment, THREAD const QueryTile& q_tile, int kv_head,
                              THREAD OnlineSoftmax<Config>& softmax) {
    GLOBAL float* records = static_cast<GLOBAL float*>(const_cast<GLOBAL void*>(scratch));
    UNROLL
    for (int i = 0; i < OnlineSoftmax<Config>::kRows; ++i) {
      const int row = softmax.accum.row(i);
      GLOBAL float* record =
          records + offset(call.params, segment, call.first_row(q_tile) + row, kv_head);
      if (row < q_tile.rows) store(record, softmax, i);
    }
  }
};

// kQuads times four neighbouring columns of a partial result, in registers.
template <typename Config>
struct Partial {
  using Quad = Pack<float, 4>;
  // kTeam lanes share the records of a row, and each has kBatch records' loads in flight.
  CONST int kTeam = Config::kTeam, kBatch = Config::kBatch, kQuads = Config::kQuads;

  float row_max, row_sum;
  Quad accum[kQuads];

  static FUNC Partial empty() { return {minus_infinity(), 0, {}}; }

  FUNC THREAD float& at(int e) THREAD { return accum[e / 4].at[e % 4]; }

  // Makes it relative to a new maximum, which is no lower than its own.
  FUNC void rescale_to(float new_max) THREAD {
    const float rescale_by = SoftmaxFinalize<Config>::exp_diff(row_max, new_max);
    row_max = new_max;
    row_sum *= rescale_by;
    UNROLL
    for (int e = 0; e < 4 * kQuads; ++e) at(e) *= rescale_by;
  }

  template <int kCount>
  FUNC void add(THREAD Partial (&others)[kCount]) THREAD {
    float new_max = row_max;
    UNROLL
    for (int i = 0; i < kCount; ++i) new_max = math::max(new_max, others[i].row_max);
    rescale_to(new_max);
    UNROLL
    for (int i = 0; i < kCount; ++i) {
      others[i].rescale_to(new_max);
      row_sum += others[i].row_sum;
      UNROLL
      for (int e = 0; e < 4 * kQuads; ++e) at(e) += others[i].at(e);
    }
  }

  FUNC Partial of_lane(int lane) THREAD {
    Partial its{shuffle(row_max, lane), shuffle(row_sum, lane), {}};
    UNROLL
    for (int e = 0; e < 4 * kQuads; ++e) its.at(e) = shuffle(at(e), lane);
    return its;
  }

  // Adds `count` records that lie `stride` floats apart, in a fixed order. For batch invariance
  // that is one after another. The quads start at `columns`.
  static FUNC Partial reduce(GLOBAL const float* records, int64 stride, int count,
                             THREAD const int (&columns)[kQuads], int lane) {
    Partial sum = empty();
    UNROLL_BY(1)
    for (int first = lane % kTeam; first < count; first += kBatch * kTeam) {
      Partial parts[kBatch];
      UNROLL
      for (int i = 0; i < kBatch; ++i) {
        GLOBAL const float* record = records + smaller(first + i * kTeam, count - 1) * stride;
        const Pack<float, 2> header = load_pack<Pack<float, 2>>(record);
        parts[i].row_max = header.at[PartialRecord::kRowMax];
        parts[i].row_sum = header.at[PartialRecord::kRowSum];
        UNROLL
        for (int q = 0; q < kQuads; ++q)
          parts[i].accum[q] = load_pack<Quad>(record + PartialRecord::kHeader + columns[q]);
      }
      UNROLL
      for (int i = 1; i < kBatch; ++i) {
        if (first + i * kTeam >= count) parts[i] = empty();
      }
      if (!Config::is_batch_invariant) sum.add(parts);
      UNROLL
      for (int i = 0; Config::is_batch_invariant && i < kBatch; ++i) {
        Partial next[] = {parts[i]};
        sum.add(next);
      }
    }
    UNROLL_BY(1)
    for (int bit = 1; bit < kTeam; bit *= 2) {
      Partial peer[] = {sum.of_lane(lane ^ bit)};
      sum.add(peer);
    }
    return sum;
  }
};

}  // namespace glass
