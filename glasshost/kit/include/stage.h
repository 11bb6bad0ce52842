// One operand's matrices for a whole block of small problems, in shared memory.
//
// The block moves them together, in runs that are consecutive in global memory. That, and not
// the arithmetic, is what brings tiny GEMMs to the speed of a copy.
#pragma once

#include "batch.h"
#include "tile.h"

namespace glass {

// Copying narrow runs into padded lines would need a division for each run to find its line. In
// this mapping a thread keeps its position within the line, so all its offsets are constants.
template <int kLines, int kLength, int kRun, int kThreads>
struct LineWalk {
  CONST int kRunsPerLine = (kLength + kRun - 1) / kRun;
  CONST int kLinesPerRound = kThreads < kRunsPerLine ? 1 : kThreads / kRunsPerLine;
  CONST int kRounds = (kLines + kLinesPerRound - 1) / kLinesPerRound;
  CONST bool kPays = kRunsPerLine <= kThreads && 2 * kLinesPerRound <= kLines;

  int thread_id;

  FUNC bool sits_out() const THREAD { return thread_id >= kLinesPerRound * kRunsPerLine; }
  FUNC int along() const THREAD { return thread_id % kRunsPerLine * kRun; }
  FUNC int line(int round) const THREAD {
    return round * kLinesPerRound + thread_id / kRunsPerLine;
  }
  FUNC bool has_line(int round) const THREAD { return round < kRounds - 1 || line(round) < kLines; }
};

// stage.py describes Spec's members, and chooses them.
template <typename Spec, int kRank, int kProblems, int kThreads>
struct Stage {
  using T = typename Spec::T;
  using Matrix = Tile<T, Spec::kPitch, Spec::kVector, Spec::kColumnMajor>;
  CONST int kRunBytes = Spec::kRun * sizeof(T);
  CONST int kSize = Spec::kLines * Spec::kLength;
  CONST int kMatrices = Spec::kShared ? 1 : kProblems;
  using Lines = LineWalk<Spec::kLines, Spec::kLength, Spec::kRun, kThreads>;
  using Pairs = LineWalk<Spec::kLines, Spec::kLength, 2, kThreads>;
  CONST bool kByLines = !Spec::kInterleaved && Spec::kPitch != Spec::kLength &&
                        kRunBytes < kVectorBytes && Lines::kPays;
  CONST bool kByPairs = kByLines && kRunBytes == 2 && Spec::kVector > 1;
  CONST int kRounds =
      kByLines ? kMatrices * Lines::kRounds
               : (kMatrices * kSize + Spec::kRun * kThreads - 1) / (Spec::kRun * kThreads);

  // One run's place in shared and in global memory.
  struct Run {
    bool exists;
    SHARED T* staged;
    int64 placed;
  };

  Worker worker;
  int64 first;
  int matrices;
  int64 line_stride, element_stride;

  // Unless the operand is packed, a barrier must follow before `fetch` or `flush`; and thread
  // i may move matrix i by `shift` elements.
  FUNC Stage(Worker who, THREAD const Batch<kRank>& batch, THREAD const Strides<kRank>& strides,
             int64 shift = 0) THREAD
      : worker(who),
        first(Spec::kShared ? 0 : who.block * kProblems),
        matrices(kMatrices == 1 ? 1 : int(smaller<int64>(kProblems, batch.count - first))),
        line_stride(Spec::kColumnMajor ? strides.column : strides.row),
        element_stride(Spec::kRun > 1       ? 1
                       : Spec::kColumnMajor ? strides.row
                                            : strides.column) {
    if (!Spec::kPacked && worker.index < matrices) {
      starts()[worker.index] = batch.offset(first + worker.index, strides) + shift;
    }
  }

  // The array is for the sake of unstaged.h.
  FUNC Matrix matrix(int problem, GLOBAL const T* = nullptr) const THREAD {
    return {data() + (Spec::kShared ? 0 : problem * Spec::kSlot)};
  }

  // Starts the copies. They have arrived after copy_wait and a barrier.
  FUNC void fetch(GLOBAL const T* source) const THREAD {
    if (kByPairs) return fetch_pairs(source);
    if (sits_out()) return;
    if (matrices == kMatrices) return as_full().fetch_runs(source);
    fetch_runs(source);
  }

  // Every block but the last is full. Code that knows so needs no guard round each copy, and the
  // copies then share one address register.
  FUNC Stage as_full() const THREAD {
    Stage full = *this;
    full.matrices = kMatrices;
    return full;
  }

  FUNC void fetch_runs(GLOBAL const T* source) const THREAD {
    // Where a copy passes through registers, all the loads of a group are in flight at once.
    constexpr int kGroup = smaller(kRounds, kRunBytes < 8 ? 32 : 16);
    UNROLL_BY(4)
    for (int round = 0; round < kRounds; round += kGroup) {
      Copy<Pack<T, Spec::kRun>, Spec::kIsCached> copies[kGroup];
      UNROLL
      for (int i = 0; i < kGroup; ++i) {
        const Run run = run_in(round + i);
        if (run.exists) copies[i].begin(run.staged, source + run.placed);
      }
      UNROLL
      for (int i = 0; i < kGroup; ++i) {
        const Run run = run_in(round + i);
        if (run.exists) copies[i].end(run.staged);
      }
    }
  }

  // Single 16-bit copies saturate the load/store unit, so two elements share each store. A line of
  // odd length is padded with a zero.
  FUNC void fetch_pairs(GLOBAL const T* source) const THREAD {
    constexpr int kSecond = kByPairs ? 1 : 0;  // It must compile for any T.
    const Pairs walk{worker.index};
    if (walk.sits_out()) return;
    const bool has_second = walk.along() + 1 < Spec::kLength;
    const int64 step = Spec::kPacked ? 1 : element_stride;
    for (int matrix = 0; matrix < matrices; ++matrix) {
      Pack<T, 1 + kSecond> pairs[Pairs::kRounds];
      UNROLL
      for (int round = 0; round < Pairs::kRounds; ++round) {
        const Run run = run_on(walk, matrix, round);
        pairs[round].at[0] = run.exists ? source[run.placed] : T{};
        pairs[round].at[kSecond] = run.exists && has_second ? source[run.placed + step] : T{};
      }
      UNROLL
      for (int round = 0; round < Pairs::kRounds; ++round) {
        const Run run = run_on(walk, matrix, round);
        if (run.exists) store_pack(run.staged, pairs[round]);
      }
    }
  }

  // This one waits for its load, so it comes after every operand's `fetch`.
  FUNC void fetch_leftover(GLOBAL const T* source) const THREAD {
    const Run rest = leftover();
    if (rest.exists) *rest.staged = source[rest.placed];
  }

  // The first matrix's lines before `first_line` are left out. No run may straddle their end.
  FUNC void flush(GLOBAL T* destination, int first_line = 0) const THREAD {
    if (sits_out()) return;
    if (matrices == kMatrices) return as_full().flush_runs(destination, first_line);
    flush_runs(destination, first_line);
  }

  FUNC void flush_runs(GLOBAL T* destination, int first_line) const THREAD {
    UNROLL_BY(32)
    for (int round = 0; round < kRounds; ++round) {
      const Run run = run_in(round);
      const bool is_wanted = first_line == 0 || run.staged >= data() + first_line * Spec::kPitch;
      if (run.exists && is_wanted)
        copy_pack<Pack<T, Spec::kRun>>(destination + run.placed, run.staged);
    }
    const Run rest = leftover();
    if (rest.exists) destination[rest.placed] = *rest.staged;
  }

  // Zeroes k from kDepth to kPadded. Tensor cores read it, and a stale NaN times 0 is NaN.
  template <int kDepth, int kPadded, bool kAlongLines>
  FUNC void clear_padding() const THREAD {
    constexpr int kVector = kVectorBytes / sizeof(T);
    const Pack<T, kVector> zeros{};
    constexpr int kAligned = smaller(round_up(kDepth, kVector), kPadded);
    constexpr int kPieces =
        kAlongLines ? Spec::kLines : larger(1, (kPadded - kDepth) * Spec::kPitch / kVector);
    if (kPadded == kDepth) return;
    for (unsigned i = worker.index; i < unsigned(matrices * kPieces); i += kThreads) {
      SHARED T* start = data() + i / kPieces * Spec::kSlot;
      if (!kAlongLines) {
        store_pack(start + kDepth * Spec::kPitch + i % kPieces * kVector, zeros);
        continue;
      }
      SHARED T* line = start + i % kPieces * Spec::kPitch;
      UNROLL
      for (int k = kByPairs ? round_up(kDepth, 2) : kDepth; k < kAligned; ++k) line[k] = T{};
      UNROLL
      for (int k = kAligned; k < kPadded; k += kVector) store_pack(line + k, zeros);
    }
  }

  FUNC SHARED T* data() const THREAD { return worker.shared_at<T>(Spec::kDataOffset); }
  FUNC SHARED int64* starts() const THREAD { return worker.shared_at<int64>(Spec::kStartsOffset); }

  FUNC bool sits_out() const THREAD { return kByLines && Lines{worker.index}.sits_out(); }

  FUNC Run run_in(int round) const THREAD {
    if (Spec::kInterleaved) return run_across(round);
    if (kByLines)
      return run_on(Lines{worker.index}, round / Lines::kRounds, round % Lines::kRounds);
    return run_at(round * kThreads * Spec::kRun, worker.index * Spec::kRun, Spec::kRun);
  }

  // Neighbouring threads take the same element of neighbouring matrices.
  FUNC Run run_across(int round) const THREAD {
    constexpr bool kKeepsMatrix = kThreads % kMatrices == 0;
    const unsigned number = round * kThreads + worker.index, own = worker.index;
    const int matrix = (kKeepsMatrix ? own : number) % kMatrices;
    const int e =
        kKeepsMatrix ? round * (kThreads / kMatrices) + own / kMatrices : number / kMatrices;
    const int line = e / Spec::kLength, along = e % Spec::kLength;
    const bool exists = matrix < matrices && e < kSize;
    return {exists, data() + matrix * Spec::kSlot + line * Spec::kPitch + along,
            strided(exists, matrix, line, along)};
  }

  template <typename Walk>
  FUNC Run run_on(Walk walk, int matrix, int round) const THREAD {
    const int line = walk.line(round), along = walk.along();
    const bool exists = matrix < matrices && walk.has_line(round);
    return {exists, data() + matrix * Spec::kSlot + line * Spec::kPitch + along,
            Spec::kPacked ? first * kSize + (matrix * kSize + line * Spec::kLength + along)
                          : strided(exists, matrix, line, along)};
  }

  // The block's elements are numbered by matrix, then line, then along the line. This run starts at
  // `common + own`. The first is a constant, and kept apart it becomes an instruction's offset.
  FUNC Run run_at(unsigned common, unsigned own, unsigned count) const THREAD {
    constexpr int kLineGap = Spec::kPitch - Spec::kLength;
    constexpr int kSlotGap = kMatrices > 1 ? Spec::kSlot - Spec::kLines * Spec::kPitch : 0;
    const unsigned in_line = common % Spec::kLength + own, in_matrix = common % kSize + own;
    const int line = common / Spec::kLength + in_line / Spec::kLength;
    const int matrix = common / kSize + in_matrix / kSize;
    const bool exists = int(common + own + count) <= matrices * kSize;
    return {exists, data() + (int(own) + int(common) + line * kLineGap + matrix * kSlotGap),
            Spec::kPacked ? first * kSize + own + common
                          : strided(exists, matrix, in_matrix % kSize / Spec::kLength,
                                    in_line % Spec::kLength)};
  }

  // Runs of a packed operand may straddle matrices, and then the last can be cut short.
  FUNC Run leftover() const THREAD {
    if (kSize % Spec::kRun == 0 || matrices * kSize % Spec::kRun == 0) return {};
    return run_at(0, matrices * kSize / Spec::kRun * Spec::kRun + worker.index, 1);
  }

  FUNC int64 strided(bool exists, int matrix, int line, int along) const THREAD {
    if (!exists) return 0;
    if (Spec::kIsDense) return starts()[matrix] + (line * Spec::kLength + along);
    return starts()[matrix] + line * line_stride + along * element_stride;
  }
};

}  // namespace glass
