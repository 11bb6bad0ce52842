// Matrix instructions, computed once for a whole warp.
#pragma once

#include <cstdint>
#include <vector>

#include "emulator.h"

namespace emulator {

// What one lane brings to a matrix instruction.
struct Registers {
  void* sums;
  const void *a, *b;
};

class MatrixUnit {
 public:
  explicit MatrixUnit(const MatrixInstruction& instruction)
      : instruction_(instruction),
        a_(tabulate(instruction.a.slot, instruction.m, instruction.k)),
        b_(tabulate(instruction.b.slot, instruction.k, instruction.n)),
        sums_(tabulate(instruction.sum_slot, instruction.m, instruction.n)) {
    if (instruction.n % kStrip || a_.size() > kMaxElements || b_.size() > kMaxElements ||
        sums_.size() > kMaxElements)
      fail("the emulator has no matrix instruction of this shape");
  }

  void run(const Registers* lanes) const {
    instruction_.a.format == Format::float64 ? run_in<double>(lanes) : run_in<float>(lanes);
  }

 private:
  // Each element's slot, row by row.
  using Table = std::vector<Slot>;

  // A fixed number of columns at a time, which the compiler turns into a vector.
  static constexpr int kStrip = 8;
  static constexpr size_t kMaxElements = 4096;

  static Table tabulate(Slot (*slot)(int, int), int rows, int columns) {
    Table table;
    for (int i = 0; i < rows * columns; ++i) table.push_back(slot(i / columns, i % columns));
    return table;
  }

  template <typename Sum>
  static void gather(Sum* to, const Table& table, Format format, const Registers* lanes,
                     const void* Registers::* operand) {
    auto read = [&](auto type, auto widen) {
      for (const Slot& slot : table)
        *to++ = widen(static_cast<const decltype(type)*>(lanes[slot.lane].*operand)[slot.element]);
    };
    auto as_is = [](auto value) { return value; };
    switch (format) {
      case Format::float16:
        return read(_Float16(), as_is);
      case Format::bfloat16:
        return read(uint16_t(), [](uint32_t bits) { return bit_cast<float>(bits << 16); });
      case Format::tf32:
        return read(uint32_t(), [](uint32_t bits) { return bit_cast<float>(bits & 0xffffe000); });
      case Format::float32:
        return read(float(), as_is);
      case Format::float64:
        return read(double(), as_is);
    }
  }

  static float add_product(float sum, float a, float b) { return sum + a * b; }
  static double add_product(double sum, double a, double b) { return __builtin_fma(a, b, sum); }

  template <typename Sum>
  void run_in(const Registers* lanes) const {
    const int m = instruction_.m, n = instruction_.n, depth = instruction_.k;
    Sum a[kMaxElements], b[kMaxElements];
    gather(a, a_, instruction_.a.format, lanes, &Registers::a);
    gather(b, b_, instruction_.b.format, lanes, &Registers::b);
    for (int row = 0; row < m; ++row) {
      for (int first = 0; first < n; first += kStrip) {
        auto held = [&](int i) -> Sum& {
          const Slot& slot = sums_[row * n + first + i];
          return static_cast<Sum*>(lanes[slot.lane].sums)[slot.element];
        };
        Sum strip[kStrip];
        for (int i = 0; i < kStrip; ++i) strip[i] = held(i);
        for (int k = 0; k < depth; ++k) {
#pragma omp simd
          for (int i = 0; i < kStrip; ++i)
            strip[i] = add_product(strip[i], a[row * depth + k], b[k * n + first + i]);
        }
        for (int i = 0; i < kStrip; ++i) held(i) = strip[i];
      }
    }
  }

  MatrixInstruction instruction_;
  Table a_, b_, sums_;
};

}  // namespace emulator
