// How warps hand each other tiles: a ring of slots, with two mbarriers for each.
#pragma once

#include "warp.h"

namespace glass {

// In shared memory. One warp fills the slots, and each of `readers` warps releases every one.
template <int kSlots>
struct Barriers {
  ptx::uint64 full[kSlots], empty[kSlots];

  FUNC void initialise(int readers) {
    for (int slot = 0; slot < kSlots; ++slot) {
      ptx::mbarrier_init(full + slot, 1);
      ptx::mbarrier_init(empty + slot, readers);
    }
  }
};

FUNC void arrive_as_warp(ptx::uint64* barrier) {
  __syncwarp();
  ptx::elected_mbarrier_arrive(barrier);
}

template <typename Slot, int kSlots>
struct Writer {
  Slot (&slots)[kSlots];
  Barriers<kSlots>& barriers;
  unsigned claimed = 0;

  // Waits until the next slot is free.
  FUNC Slot& claim() {
    const unsigned turn = claimed++;
    ptx::mbarrier_wait(barriers.empty + turn % kSlots, ~(turn / kSlots) & 1);
    return slots[turn % kSlots];
  }

  // Of the slot last claimed.
  FUNC ptx::uint64* full() const { return barriers.full + (claimed - 1) % kSlots; }
};

template <typename Slot, int kSlots>
struct Reader {
  Slot (&slots)[kSlots];
  Barriers<kSlots>& barriers;
  unsigned taken = 0;

  // Waits until the next slot is full.
  FUNC Slot& take() {
    const unsigned turn = taken++;
    ptx::mbarrier_wait(barriers.full + turn % kSlots, turn / kSlots & 1);
    return slots[turn % kSlots];
  }

  FUNC const Slot& latest() const { return slots[(taken - 1) % kSlots]; }

  // The slot last taken, or the one `back` before it.
  FUNC void release(int back = 0) const {
    arrive_as_warp(barriers.empty + (taken - 1 - back) % kSlots);
  }

  FUNC void skip() {
    take();
    release();
  }
};

template <typename Slot, int kSlots>
FUNC Writer<Slot, kSlots> writer(Slot (&slots)[kSlots], Barriers<kSlots>& barriers) {
  return {slots, barriers};
}

template <typename Slot, int kSlots>
FUNC Reader<Slot, kSlots> reader(Slot (&slots)[kSlots], Barriers<kSlots>& barriers) {
  return {slots, barriers};
}

}  // namespace glass
