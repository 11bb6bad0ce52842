// A block stays on its core, and works through jobs. Its first four warps are producers, each with
// a task of its own. The others are consumers, in groups of four that multiply 64 rows each.
#pragma once

#include "pipeline.h"
#include "wgmma.h"

namespace glass {

template <int kRows>
struct Roles {
  CONST int kGroups = kRows / kWgmmaM, kConsumerWarps = kGroups * kGroupWarps;
  // The producers give up their registers, and the core's 65,536 go to the sums.
  CONST int kProducerRegisters = kGroups == 2 ? 40 : 32;
  CONST int kConsumerRegisters = (65536 / kGroupThreads - kProducerRegisters) / kGroups / 8 * 8;

  // One thread runs `set_up` first. The others get a producer's number, or a consumer warp's.
  template <typename SetUp, typename Produce, typename Consume>
  static FUNC void run(SetUp set_up, Produce produce, Consume consume) {
    if (threadIdx.x == 0) {
      set_up();
      ptx::fence_proxy_async();
    }
    barrier();
    const int warp = uniform(threadIdx.x / kWarp);
    if (warp < kGroupWarps) {
      ptx::setmaxnreg_dec<kProducerRegisters>();
      produce(warp);
    } else {
      ptx::setmaxnreg_inc<kConsumerRegisters>();
      consume(warp - kGroupWarps);
    }
  }
};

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
