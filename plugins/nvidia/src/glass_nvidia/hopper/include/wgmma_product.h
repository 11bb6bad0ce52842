// What the dense, grouped and masked products share: the roles, the loader and the main loop.
//
// `Work` has `Arrays` and `Params`, is made of them, and says what there is to do:
//   deal(dealer, take)    calls take(job) for each of this block's jobs;
//   has_step(job, step)   whether that stretch of k counts;
//   output(job)           where its result goes;
//   clear(warp, warps)    writes the zeros that no job covers, as one of many warps.
#pragma once

#include "dealer.h"
#include "panels.h"
#include "roles.h"
#include "staged_output.h"

namespace glass {

// kSide rows of a, or columns of b, for one step. Spec has kAcross and kIsShared.
template <typename Spec, int kSide>
struct OperandTile {
  // A box is 64 x 64, whichever way the operand's lines run.
  CONST int kBoxSide = kPanelWidth, kBoxBytes = 2 * kBoxSide * kStepDepth;

  Either<Spec::kAcross, Panels<kStepDepth, kSide>, Panels<kSide, kStepDepth>> panels;

  // To `place` here, from (first, k) of that matrix.
  FUNC void load_box(int place, const ptx::TensorMap& map, ptx::uint64* landed, int matrix,
                     int first, int k) {
    if (Spec::kIsShared) matrix = 0;
    if (Spec::kAcross) return panels.load_box(0, place, map, landed, first, k, matrix);
    panels.load_box(place, 0, map, landed, k, first, matrix);
  }

  FUNC auto at(int place, int k) const {
    if constexpr (Spec::kAcross) {
      return panels.across(place, k);
    } else {
      return panels.along(place, k);
    }
  }
};

template <typename Config, typename Work>
struct WgmmaProduct {
  using Arrays = typename Work::Arrays;
  using Params = typename Work::Params;
  using Team = Roles<kBlockSide>;
  using A = OperandTile<typename Config::A, kBlockSide>;
  enum Producer { kScheduler, kLoader, kFirstCleaner };

  struct Step {
    A a;
    OperandTile<typename Config::B, Config::BN> b;
  };

  struct Shared {
    Step steps[Config::kStages];
    typename StagedOutput<Config>::Stage outputs[Team::kConsumerWarps];
    Mailbox<ProductJob> mailbox;
    Barriers<Config::kStages> of_steps;
  };

  static FUNC void run(Shared& shared, const ptx::TensorMap& a, const ptx::TensorMap& b,
                       const Arrays& arrays, const Params& params) {
    const Work work{arrays, params};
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
      const int a_boxes = ceil_div(job.rows, kSide), b_boxes = job.is_wide() ? 4 : 2;
      for (int step = 0, missing = job.steps; missing > 0; ++step) {
        if (!work.has_step(job, step)) continue;
        --missing;
        Step& slot = ring.claim();
        expect_as_warp(ring.full(), (a_boxes + b_boxes) * A::kBoxBytes);
        if (lane() != 0) continue;
        const int k = step * kStepDepth;
        UNROLL
        for (int box = 0; box < kBlockSide / kSide; ++box) {
          if (box < a_boxes)
            slot.a.load_box(box * kSide, a, ring.full(), job.problem, job.row + box * kSide, k);
        }
        UNROLL
        for (int box = 0; box < Config::BN / kSide; ++box) {
          const int column = job.columns[box / 2] + box % 2 * kSide;
          if (box < b_boxes) slot.b.load_box(box * kSide, b, ring.full(), job.b_index, column, k);
        }
      }
    });
  }

  static FUNC void consume(Shared& shared, const Work& work, int warp) {
    auto ring = reader(shared.steps, shared.of_steps);
    for_each_job(shared.mailbox, [&](const ProductJob& job) {
      if (warp / kGroupWarps * kWgmmaM >= uniform(job.rows)) {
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
      const Step& slot = ring.take();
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
};

}  // namespace glass
