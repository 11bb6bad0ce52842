// How a block's scheduling warp hands each job to its other warps.
#pragma once

#include "warp.h"

namespace glass {

// The scheduling warp posts a job here once every reader has released the one before. Every lane
// reads it, so every lane arrives. A job that `is_end` lets the readers go.
template <typename Job>
struct Mailbox {
  Job job;
  ptx::uint64 full, empty;

  FUNC void initialise(int reading_warps) {
    ptx::mbarrier_init(&full, kWarp);
    ptx::mbarrier_init(&empty, reading_warps * kWarp);
  }

  // `turn` counts the jobs before this one. `make` is called only when the mailbox is free.
  template <typename Make>
  FUNC void post(unsigned turn, Make make) {
    ptx::mbarrier_wait(&empty, ~turn & 1);
    const Job next = make();
    if (lane() == 0) job = next;
    ptx::mbarrier_arrive(&full);
  }

  FUNC Job take(unsigned turn) {
    ptx::mbarrier_wait(&full, turn & 1);
    return job;
  }

  FUNC void release() { ptx::mbarrier_arrive(&empty); }
};

template <typename Job, typename Work>
FUNC void for_each_job(Mailbox<Job>& mailbox, Work work) {
  for (unsigned turn = 0;; ++turn) {
    const Job job = mailbox.take(turn);
    mailbox.release();
    if (uniform(job.is_end())) return;
    work(job);
    // Or the compiler takes the whole loop for divergent, and gives wgmma no uniform registers.
    __syncwarp();
  }
}

}  // namespace glass
