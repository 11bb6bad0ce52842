// What the products on wgmma share: the roles, the loader and the main loop.
//
// `Work` is made of its `Arrays` and `Params`. Beside what it may inherit from PlainWork, it has
// deal(dealer, take), which calls take(job) for each of this block's jobs, and output(job).
#pragma once

#include "dealer.h"
#include "operand_tile.h"
#include "roles.h"
#include "staged_output.h"

namespace glass {

struct PlainWork {
  // Whether a job's depth may start or end inside the operands.
  CONST bool kCutsDepth = false;

  // Whether that stretch of k counts.
  FUNC bool has_step(const ProductJob&, int) const { return true; }
  // Writes the zeros that no job covers, as one of many warps.
  FUNC void clear(int warp, int warps) const {}
};

template <typename Config, typename Work>
struct WgmmaProduct {
  using Arrays = typename Work::Arrays;
  using Params = typename Work::Params;
  using Team = Roles<kBlockSide>;
  using A = OperandTile<Config::kAcrossA, kBlockSide>;
  enum Producer { kScheduler, kLoader, kFirstCleaner };

  struct Step {
    A a;
    OperandTile<Config::kAcrossB, Config::BN> b;
  };

  struct Shared {
    Step steps[Config::kStages];
    typename StagedOutput<Config>::Stage outputs[Team::kConsumerWarps];
    Mailbox<ProductJob> mailbox;
    Barriers<Config::kStages> of_steps;
  };

  static FUNC void run(Shared& shared, const ptx::TensorMap& a, const ptx::TensorMap& b,
                       const Arrays& arrays, const Params& params) {
    const Work work{{}, arrays, params};
    const auto set_up = [&] {
      ptx::prefetch_tensormap(&a);
      ptx::prefetch_tensormap(&b);
      shared.mailbox.barriers.initialise(Team::kConsumerWarps + 1);
      shared.of_steps.initialise(Team::kConsumerWarps);
    };
    const auto produce = [&](int warp) {
      constexpr int kCleaners = kGroupWarps - kFirstCleaner;
      if (warp == kScheduler) return schedule(shared, work);
      if (warp == kLoader) return load(shared, work, a, b);
      work.clear(blockIdx.x * kCleaners + warp - kFirstCleaner, gridDim.x * kCleaners);
    };
    Team::run(set_up, produce, [&](int warp) { consume(shared, work, warp); });
  }

  static FUNC void schedule(Shared& shared, const Work& work) {
    auto sender = shared.mailbox.sender();
    const auto send = [&](const ProductJob& job) { post(sender, [&] { return job; }); };
    Dealer dealer;
    work.deal(dealer, send);
    send({});
  }

  static FUNC void load(Shared& shared, const Work& work, const ptx::TensorMap& a,
                        const ptx::TensorMap& b) {
    constexpr int kSide = A::kBoxSide;
    auto ring = writer(shared.steps, shared.of_steps);
    for_each_job(shared.mailbox, [&](const ProductJob& job) {
      // An operand that the batch shares has one matrix in its map.
      const Product<Config>& product = work.output(job).product;
      const int a_matrix = product.a.batch[Config::kRank - 1] ? job.problem : 0;
      const int b_matrix = product.b.batch[Config::kRank - 1] ? job.problem : job.expert;
      const int a_boxes = ceil_div(job.rows, kSide), b_boxes = job.is_wide() ? 4 : 2;
      for (int step = 0, missing = job.steps; missing > 0; ++step) {
        if (!work.has_step(job, step)) continue;
        --missing;
        Step& slot = ring.claim();
        expect_as_warp(ring.full(), (a_boxes + b_boxes) * A::kBoxBytes);
        if (lane() != 0) continue;
        const int k = job.k_of(step);
        UNROLL
        for (int box = 0; box < kBlockSide / kSide; ++box) {
          if (box < a_boxes)
            slot.a.load_box(box * kSide, a, ring.full(), a_matrix, job.row + box * kSide, k);
        }
        UNROLL
        for (int box = 0; box < Config::BN / kSide; ++box) {
          const int column = job.columns[box / 2] + box % 2 * kSide;
          if (box < b_boxes) slot.b.load_box(box * kSide, b, ring.full(), b_matrix, column, k);
        }
      }
    });
  }

  static FUNC void consume(Shared& shared, const Work& work, int warp) {
    auto ring = reader(shared.steps, shared.of_steps);
    for_each_job(shared.mailbox, [&](const ProductJob& job) {
      if (!Work::kCutsDepth && warp / kGroupWarps * kWgmmaM >= uniform(job.rows)) {
        for (int step = uniform(job.steps); step > 0; --step) ring.skip();
      } else if (Config::BN > kBlockSide && uniform(job.is_wide())) {
        multiply<Config::BN>(shared, work, job, ring, warp);
      } else {
        multiply<kBlockSide>(shared, work, job, ring, warp);
      }
    });
  }

  // One step's products run while the next is awaited and started.
  template <int kN>
  static FUNC void multiply(Shared& shared, const Work& work, const ProductJob& job,
                            Reader<Step, Config::kStages>& ring, int warp) {
    const int steps = uniform(job.steps), first_row = warp / kGroupWarps * kWgmmaM;
    float sums[kN / 2] = {};
    UNROLL_BY(1)
    for (int step = 0; step < steps; ++step) {
      Step& slot = ring.take();
      if (Work::kCutsDepth) trim(slot, job, step, warp);
      open_products(sums);
      UNROLL
      for (int k = 0; k < kStepDepth; k += kWgmmaK)
        Wgmma<typename Config::In, kN>::run(sums, slot.a.at(first_row, k), slot.b.at(0, k));
      close_products();
      await_products<1>();
      if (step > 0) ring.release(1);
    }
    await_products<0>();
    pin(sums);
    if (steps > 0) ring.release();
    const StagedOutput<Config> output{work.output(job), shared.outputs[warp]};
    output.store(sums, job, warp * (kWgmmaM / kGroupWarps));
  }

  // By all consumers. What lies beyond the job's depth may be NaN, so both operands must lose it.
  static FUNC void trim(Step& slot, const ProductJob& job, int step, int warp) {
    constexpr int kThreads = Team::kConsumerWarps * kWarp;
    const Span kept{job.depth.first - job.k_of(step), job.depth.end - job.k_of(step)};
    if (uniform(kept.has(0) && kept.has(kStepDepth - 1))) return;
    slot.a.template clear_outside<kThreads>(kept, warp * kWarp + lane());
    slot.b.template clear_outside<kThreads>(kept, warp * kWarp + lane());
    ptx::fence_proxy_async();
    ptx::bar_sync<kThreads>(1);
  }
};

}  // namespace glass
