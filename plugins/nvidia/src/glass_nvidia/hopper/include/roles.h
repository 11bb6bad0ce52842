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

// The scheduling warp posts a job here once every reader has released the one before.
template <typename Job>
struct Mailbox {
  Job job[1];
  Barriers<1> barriers;

  FUNC Writer<Job, 1> sender() { return {job, barriers}; }
  FUNC Reader<Job, 1> receiver() { return {job, barriers}; }
};

// `make` is called only when the mailbox is free. A job that `is_end` lets the readers go.
template <typename Job, typename Make>
FUNC void post(Writer<Job, 1>& sender, Make make) {
  Job& slot = sender.claim();
  const Job job = make();
  if (lane() == 0) slot = job;
  arrive_as_warp(sender.full());
}

template <typename Job, typename Work>
FUNC void for_each_job(Mailbox<Job>& mailbox, Work work) {
  for (Reader<Job, 1> receiver = mailbox.receiver();;) {
    const Job job = receiver.take();
    receiver.release();
    if (uniform(job.is_end())) return;
    work(job);
    // Or the compiler takes the whole loop for divergent, and gives wgmma no uniform registers.
    __syncwarp();
  }
}

}  // namespace glass
