// The PTX for mbarriers, TMA, clusters and register reallocation. The emulator has no model of it.
#pragma once

#include "prelude.h"

namespace ptx {

using uint64 = unsigned long long;

// The driver's description of an array for TMA. tensor_maps.py makes them.
struct alignas(64) TensorMap {
  uint64 opaque[16];
};

FUNC void mbarrier_init(uint64* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)),
               "r"(arrivals)
               : "memory");
}

FUNC void mbarrier_arrive(uint64* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier))
               : "memory");
}

// One lane arrives for the warp. It is predicated, since after a branch the compiler would treat
// the following code as divergent.
FUNC void elected_mbarrier_arrive(uint64* barrier) {
  asm volatile(
      "{ .reg .pred elected; elect.sync _|elected, 0xffffffff;\n"
      "@elected mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(shared_address(barrier))
      : "memory");
}

FUNC void mbarrier_arrive_expect_tx(uint64* barrier, int bytes) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
      "r"(bytes)
      : "memory");
}

// Arrives once this thread's cp.async copies so far have landed. It counts as one of the arrivals
// that the barrier expects.
FUNC void cp_async_mbarrier_arrive(uint64* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(barrier))
               : "memory");
}

// True in one lane of the warp. Behind a test of the lane's number, the compiler would put each TMA
// instruction in a loop over the lanes, and the loader could not keep up.
FUNC bool elect() {
  uint32 is_elected;
  asm volatile("{ .reg .pred own; elect.sync _|own, 0xffffffff; selp.u32 %0, 1, 0, own; }"
               : "=r"(is_elected));
  return is_elected;
}

// Waits until the phase of that parity is complete. On a new barrier, parity 1 counts as complete.
FUNC void mbarrier_wait(uint64* barrier, uint32 parity) {
  asm volatile(
      "{ .reg .pred over;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;\n"
      "@!over bra again; }" ::"r"(shared_address(barrier)),
      "r"(parity)
      : "memory");
}

// Orders this thread's ordinary accesses to shared memory with those of TMA and wgmma.
FUNC void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

FUNC void prefetch_tensormap(const TensorMap* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

FUNC void cp_async_bulk_tensor(void* to, const TensorMap* map, uint64* barrier, int x, int y, int z,
                               int w) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(shared_address(to)),
      "l"(map), "r"(shared_address(barrier)), "r"(x), "r"(y), "r"(z), "r"(w)
      : "memory");
}

// The same, for data that L2 should give up before any other.
FUNC void cp_async_bulk_tensor_evict_first(void* to, const TensorMap* map, uint64* barrier, int x,
                                           int y, int z, int w) {
  asm volatile(
      "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;\n"
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%3, %4, %5, %6}], [%2], policy; }" ::"r"(shared_address(to)),
      "l"(map), "r"(shared_address(barrier)), "r"(x), "r"(y), "r"(z), "r"(w)
      : "memory");
}

// Drops an aligned line of 128 bytes from L2 without writing it back. It then holds anything.
FUNC void discard_l2(uint64 address) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(address) : "memory");
}

FUNC void st_release_gpu(uint64* to, uint64 value) {
  asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(to), "l"(value) : "memory");
}

FUNC uint64 ld_acquire_gpu(const uint64* from) {
  uint64 value;
  asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
  return value;
}

// A barrier for all threads of the cluster, which also orders their accesses to memory.
FUNC void cluster_sync() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// The same place in the shared memory of another block of the cluster.
template <typename T>
FUNC T* mapa(T* own, int rank) {
  T* its;
  asm("mapa.u64 %0, %1, %2;" : "=l"(its) : "l"(own), "r"(rank));
  return its;
}

template <int kThreads>
FUNC void bar_sync(int name) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "n"(kThreads) : "memory");
}

template <int kRegisters>
FUNC void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
FUNC void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace ptx
