// A producer-consumer pipeline: a ring of stages, each with a full and an empty mbarrier.
#pragma once

#include "warp.h"

namespace glass {

// In shared memory. A slot is full after `writers` arrivals, usually one warp's, and each of
// `readers` warps releases every one.
template <int kSlots>
struct PipelineBarriers {
  ptx::uint64 full[kSlots], empty[kSlots];

  FUNC void initialise(int readers, int writers = 1) {
    for (int slot = 0; slot < kSlots; ++slot) {
      ptx::mbarrier_init(full + slot, writers);
      ptx::mbarrier_init(empty + slot, readers);
    }
  }
};

FUNC void arrive_as_warp(ptx::uint64* barrier) {
  __syncwarp();
  ptx::elected_mbarrier_arrive(barrier);
}

template <typename Slot, int kSlots>
struct PipelineProducer {
  Slot (&slots)[kSlots];
  PipelineBarriers<kSlots>& barriers;
  unsigned acquired = 0;

  // Waits until the next slot is free.
  FUNC Slot& acquire() {
    const unsigned iteration = acquired++;
    ptx::mbarrier_wait(barriers.empty + iteration % kSlots, ~(iteration / kSlots) & 1);
    return slots[iteration % kSlots];
  }

  // Where `warps` producers fill the slots in turn: whether the next is this one's. It passes over
  // another's.
  FUNC bool has_turn(int warp, int warps) {
    const bool is_own = acquired % warps == warp;
    acquired += !is_own;
    return is_own;
  }

  // The number of the slot last acquired, or of the one `back` before it, and its full barrier.
  FUNC int stage(int back = 0) const { return (acquired - 1 - back) % kSlots; }
  FUNC ptx::uint64* full(int back = 0) const { return barriers.full + stage(back); }
};

template <typename Slot, int kSlots>
struct PipelineConsumer {
  Slot (&slots)[kSlots];
  PipelineBarriers<kSlots>& barriers;
  unsigned taken = 0;

  // Waits until the next slot is full.
  FUNC Slot& take() {
    const unsigned iteration = taken++;
    ptx::mbarrier_wait(barriers.full + iteration % kSlots, iteration / kSlots & 1);
    return slots[iteration % kSlots];
  }

  FUNC int stage() const { return (taken - 1) % kSlots; }
  FUNC const Slot& latest() const { return slots[stage()]; }

  // Releases the slot last taken, or the one `back` before it.
  FUNC void release(int back = 0) const {
    arrive_as_warp(barriers.empty + (taken - 1 - back) % kSlots);
  }

  FUNC void skip() {
    take();
    release();
  }
};

template <typename Slot, int kSlots>
FUNC PipelineProducer<Slot, kSlots> pipeline_producer(Slot (&slots)[kSlots],
                                                      PipelineBarriers<kSlots>& barriers) {
  return {slots, barriers};
}

template <typename Slot, int kSlots>
FUNC PipelineConsumer<Slot, kSlots> pipeline_consumer(Slot (&slots)[kSlots],
                                                      PipelineBarriers<kSlots>& barriers) {
  return {slots, barriers};
}

}  // namespace glass
