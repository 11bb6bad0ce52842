// wgmma: a warpgroup multiplies 64 x 16 by 16 x N asynchronously, and accumulates in registers.
//
// Each warp has 16 of the rows. Its accumulators, and an `a` in registers, have the layout of a row
// of Mma16 atoms, so the kit's code for those works here too.
#pragma once

#include "atoms.h"
#include "hopper_ptx.h"

namespace glass {

CONST int kWarpgroupWarps = 4, kWarpgroupThreads = kWarpgroupWarps * kWarp;
CONST int kWgmmaM = 64, kWgmmaK = 16;

template <typename T>
constexpr bool kIsBfloat = false;
template <>
constexpr bool kIsBfloat<bfloat> = true;

// An operand in shared memory: MN-major if kAcross, and otherwise K-major. swizzled_tile.h makes
// them.
template <bool kAcross>
struct Descriptor {
  ptx::uint64 bits;
};

// `run` starts accum = a @ b + (adds ? accum : 0). FP8 operands are twice as deep.
template <typename T, int kN>
struct Wgmma;

// An asm statement can name its registers only one by one.
// clang-format off
#define GLASS_UP_TO_4(X) X(1) X(2) X(3)
#define GLASS_UP_TO_8(X) GLASS_UP_TO_4(X) X(4) X(5) X(6) X(7)
#define GLASS_UP_TO_16(X) GLASS_UP_TO_8(X) X(8) X(9) X(10) X(11) X(12) X(13) X(14) X(15)
#define GLASS_UP_TO_24(X) GLASS_UP_TO_16(X) X(16) X(17) X(18) X(19) X(20) X(21) X(22) X(23)
#define GLASS_UP_TO_32(X) GLASS_UP_TO_24(X) X(24) X(25) X(26) X(27) X(28) X(29) X(30) X(31)
#define GLASS_UP_TO_40(X) GLASS_UP_TO_32(X) X(32) X(33) X(34) X(35) X(36) X(37) X(38) X(39)
#define GLASS_UP_TO_48(X) GLASS_UP_TO_40(X) X(40) X(41) X(42) X(43) X(44) X(45) X(46) X(47)
#define GLASS_UP_TO_56(X) GLASS_UP_TO_48(X) X(48) X(49) X(50) X(51) X(52) X(53) X(54) X(55)
#define GLASS_UP_TO_64(X) GLASS_UP_TO_56(X) X(56) X(57) X(58) X(59) X(60) X(61) X(62) X(63)
#define GLASS_UP_TO_72(X) GLASS_UP_TO_64(X) X(64) X(65) X(66) X(67) X(68) X(69) X(70) X(71)
#define GLASS_UP_TO_80(X) GLASS_UP_TO_72(X) X(72) X(73) X(74) X(75) X(76) X(77) X(78) X(79)
#define GLASS_UP_TO_88(X) GLASS_UP_TO_80(X) X(80) X(81) X(82) X(83) X(84) X(85) X(86) X(87)
#define GLASS_UP_TO_96(X) GLASS_UP_TO_88(X) X(88) X(89) X(90) X(91) X(92) X(93) X(94) X(95)
#define GLASS_UP_TO_112(X) GLASS_UP_TO_96(X) \
  X(96) X(97) X(98) X(99) X(100) X(101) X(102) X(103) X(104) X(105) X(106) X(107) \
  X(108) X(109) X(110) X(111)
#define GLASS_UP_TO_128(X) GLASS_UP_TO_112(X) \
  X(112) X(113) X(114) X(115) X(116) X(117) X(118) X(119) X(120) X(121) X(122) X(123) \
  X(124) X(125) X(126) X(127)
#define GLASS_SUM_NAME(i) ", %" #i
#define GLASS_SUM(i) , "+f"(accum[i])

#define GLASS_WGMMA_ASM(types, n, EACH, adds, operands, ...)                          \
  asm volatile("{ .reg .pred adds; setp.ne.b32 adds, " adds ", 0;\n"                  \
               "wgmma.mma_async.sync.aligned.m64n" #n types                           \
               " {%0" EACH(GLASS_SUM_NAME) "}, " operands "; }"                       \
               : "+f"(accum[0]) EACH(GLASS_SUM) : __VA_ARGS__)

#define GLASS_WGMMA_OF_EITHER_TYPE(...)                                               \
  if constexpr (kIsBfloat<T>) GLASS_WGMMA_ASM("k16.f32.bf16.bf16", __VA_ARGS__);      \
  else GLASS_WGMMA_ASM("k16.f32.f16.f16", __VA_ARGS__)

// i0 to i6 number the operands that follow the accumulators.
#define GLASS_WGMMA(n, i0, i1, i2, i3, i4, i5, i6)                                    \
  template <typename T>                                                               \
  struct Wgmma<T, n> {                                                                \
    template <bool kA, bool kB>                                                       \
    static FUNC void run(float (&accum)[n / 2], Descriptor<kA> a, Descriptor<kB> b,    \
                         bool adds = true) {                                          \
      GLASS_WGMMA_OF_EITHER_TYPE(n, GLASS_UP_TO_##i0, "%" #i0,                        \
          "%" #i1 ", %" #i2 ", adds, 1, 1, %" #i3 ", %" #i4,                          \
          "r"(int(adds)), "l"(a.bits), "l"(b.bits), "n"(int(kA)), "n"(int(kB)));      \
    }                                                                                 \
    template <bool kB>                                                                \
    static FUNC void run(float (&accum)[n / 2], const ptx::uint32 (&a)[4],             \
                         Descriptor<kB> b, bool adds = true) {                        \
      GLASS_WGMMA_OF_EITHER_TYPE(n, GLASS_UP_TO_##i0, "%" #i0,                        \
          "{%" #i1 ", %" #i2 ", %" #i3 ", %" #i4 "}, %" #i5 ", adds, 1, 1, %" #i6,    \
          "r"(int(adds)), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.bits),    \
          "n"(int(kB)));                                                              \
    }                                                                                 \
  };                                                                                  \
  template <>                                                                         \
  struct Wgmma<E4M3, n> {                                                             \
    static FUNC void run(float (&accum)[n / 2], Descriptor<false> a,                  \
                         Descriptor<false> b, bool adds) {                            \
      GLASS_WGMMA_ASM("k32.f32.e4m3.e4m3", n, GLASS_UP_TO_##i0, "%" #i0,              \
          "%" #i1 ", %" #i2 ", adds, 1, 1", "r"(int(adds)), "l"(a.bits), "l"(b.bits)); \
    }                                                                                 \
  };

GLASS_WGMMA(8, 4, 5, 6, 7, 8, 9, 10)
GLASS_WGMMA(16, 8, 9, 10, 11, 12, 13, 14)
GLASS_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
GLASS_WGMMA(48, 24, 25, 26, 27, 28, 29, 30)
GLASS_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
GLASS_WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
GLASS_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
GLASS_WGMMA(112, 56, 57, 58, 59, 60, 61, 62)
GLASS_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
GLASS_WGMMA(144, 72, 73, 74, 75, 76, 77, 78)
GLASS_WGMMA(160, 80, 81, 82, 83, 84, 85, 86)
GLASS_WGMMA(176, 88, 89, 90, 91, 92, 93, 94)
GLASS_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
GLASS_WGMMA(224, 112, 113, 114, 115, 116, 117, 118)
GLASS_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)
// clang-format on

// Keeps the compiler from moving any use of the accumulators across this place.
template <int kCount>
FUNC void fence_operand(float (&accum)[kCount]) {
  UNROLL
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(accum[i])::"memory");
}

// The same for an `a` in registers.
FUNC void fence_operand(ptx::uint32 (&a)[4]) {
  UNROLL
  for (int i = 0; i < 4; ++i) asm volatile("" : "+r"(a[i])::"memory");
}

// A group of wgmma instructions on `accum` is issued between wgmma_fence and wgmma_commit.
template <int kCount>
FUNC void wgmma_fence(float (&accum)[kCount]) {
  fence_operand(accum);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

FUNC void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all groups but the latest kPending. Call fence_operand before reading their results.
template <int kPending>
FUNC void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

}  // namespace glass
