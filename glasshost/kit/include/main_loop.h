// The loop along k that the tiled kernels share. Shared memory is filled kStages - 1 tiles ahead,
// and registers one step ahead, so that the multiplies wait for neither.
#pragma once

#include "block_loader.h"
#include "sliced_k_mma.h"

namespace glass {

// Only a tile that its atom decodes needs the gains of gains.h.
template <typename Matrix>
FUNC Matrix with_gains(Matrix tile, SHARED const float*) {
  return tile;
}

// With kWaitsForA the previous kernel may still be writing a, so b's loads are issued first.
template <int kStages, int kTileK, typename LoaderA, typename LoaderB, bool kWaitsForA = false>
struct MainLoop {
  static_assert(kStages >= 2, "one tile is multiplied while another arrives");

  Worker worker;

  FUNC typename LoaderA::Matrix a_tile(int stage) const THREAD {
    return {worker.shared_at<typename LoaderA::T>(stage * LoaderA::kBytes)};
  }

  FUNC typename LoaderB::Matrix b_tile(int stage) const THREAD {
    const typename LoaderB::Matrix tile{
        worker.shared_at<typename LoaderB::T>(kStages * LoaderA::kBytes + stage * LoaderB::kBytes)};
    return with_gains(tile, gains());
  }

  // They lie after the tiles.
  FUNC SHARED float* gains() const THREAD {
    return worker.shared_at<float>(kStages * (LoaderA::kBytes + LoaderB::kBytes));
  }

  template <typename Mma>
  FUNC void run(THREAD LoaderA& a, THREAD LoaderB& b, THREAD Mma& mma, int tiles) const THREAD {
    constexpr int kSteps = kTileK / Mma::kStep;
    static_assert(kSteps % 2 == 0, "the two sets of fragments take turns");

    fill(a, b);
    copy_wait<kStages - 2>();
    barrier();

    typename Mma::Fragments fragments[2];
    int reading = 0, writing = kStages - 1;
    mma.load(fragments[0], a_tile(reading), b_tile(reading), 0);
    UNROLL_BY(1)
    for (int tile = 0; tile < tiles; ++tile) {
      UNROLL
      for (int step = 0; step < kSteps - 1; ++step) {
        mma.load(fragments[(step + 1) % 2], a_tile(reading), b_tile(reading),
                 (step + 1) * Mma::kStep);
        if (step == 0) begin(a, b, writing);
        mma.multiply(fragments[step % 2]);
      }
      end(a, b, writing);
      // After this the next tile has arrived, and this one is in everybody's registers.
      copy_wait<kStages - 2>();
      barrier();
      writing = reading;
      reading = after(reading);
      mma.load(fragments[0], a_tile(reading), b_tile(reading), 0);
      mma.multiply(fragments[1]);
    }
    copy_wait<0>();
  }

  // With sliced K there are enough warps to hide the shared memory latency, and no registers for
  // double buffering the fragments.
  template <typename Part, int kSlicesK>
  FUNC void run(THREAD LoaderA& a, THREAD LoaderB& b, THREAD SlicedKMma<Part, kSlicesK>& mma,
                int tiles) const THREAD {
    static_assert(kTileK == kSlicesK * Part::kStep, "a k_slice takes one step of a tile");
    fill(a, b);
    int reading = 0, writing = kStages - 1;
    UNROLL_BY(1)
    for (int tile = 0; tile < tiles; ++tile) {
      copy_wait<kStages - 2>();
      barrier();
      begin(a, b, writing);
      typename Part::Fragments fragments;
      mma.part.load(fragments, a_tile(reading), b_tile(reading), mma.k_slice * Part::kStep);
      mma.part.multiply(fragments);
      end(a, b, writing);
      writing = reading;
      reading = after(reading);
    }
    copy_wait<0>();
    mma.add_up(worker.shared_at<float>(0));
  }

  static FUNC int after(int stage) { return stage + 1 == kStages ? 0 : stage + 1; }

  FUNC void fill(THREAD LoaderA& a, THREAD LoaderB& b) const THREAD {
    if (kWaitsForA) {
      UNROLL
      for (int stage = 0; stage < kStages - 1; ++stage) {
        b.begin(b_tile(stage));
        b.end(b_tile(stage));
      }
      wait_for_previous_kernel();
    }
    UNROLL
    for (int stage = 0; stage < kStages - 1; ++stage) {
      a.begin(a_tile(stage));
      if (!kWaitsForA) b.begin(b_tile(stage));
      a.end(a_tile(stage));
      if (!kWaitsForA) b.end(b_tile(stage));
      copy_commit();
    }
  }

  FUNC void begin(THREAD LoaderA& a, THREAD LoaderB& b, int stage) const THREAD {
    a.begin(a_tile(stage));
    b.begin(b_tile(stage));
  }

  FUNC void end(THREAD LoaderA& a, THREAD LoaderB& b, int stage) const THREAD {
    a.end(a_tile(stage));
    b.end(b_tile(stage));
    copy_commit();
  }
};

}  // namespace glass
