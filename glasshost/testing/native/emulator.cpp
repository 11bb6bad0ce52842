// Runs a GPU kernel on the CPU, with a fiber for each thread.
//
// The schedule is as unkind as a GPU may be: each warp, and within it each lane, runs alone for
// as long as it can, and every other block runs them backwards. So a missing barrier shows.
#include "emulator.h"

#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <vector>

#include "fiber.h"
#include "matrix.h"

namespace emulator {

Dim3 thread_index, block_index, block_size, grid_size;

namespace {

constexpr int kMaxThreads = 1024, kMaxWarp = 64;
// Not a power of two, or the tops of all the stacks would compete for one set of the CPU's cache.
constexpr size_t kStackBytes = (256 << 10) + 320;
constexpr size_t kMaxShared = 512 << 10, kGuardBytes = 1 << 20;
constexpr int kPoison = 0xff;  // A NaN in every floating-point type.
constexpr int kFaults[] = {SIGSEGV, SIGBUS, SIGILL, SIGTRAP};

enum class State { running, at_exchange, at_barrier, finished };

struct PendingCopy {
  void* to;
  const void* from;
  size_t bytes, source_bytes;
  int group;
};

struct Thread {
  Fiber fiber;
  State state;
  Dim3 index;
  int lane, exchanges, committed_groups;
  // What it waits for at an exchange, if that is a matrix instruction.
  const MatrixInstruction* instruction;
  std::vector<PendingCopy> copies;
};

struct Launch {
  void (*thread)(const char*, size_t);
  const char* arguments;
  size_t argument_bytes, shared_bytes;
  Dim3 grid, block;
  int warp_size;
};

Launch launch;
Thread threads[kMaxThreads];
// The running thread, the last of its warp to run, and the way from one to the other.
int current, final_lane, direction;
Fiber scheduler;
char *stacks, *shared_end;
// Two sets, since a lane may reach its next exchange before the others have read this one.
alignas(16) char exchange_slots[2][kMaxWarp * kExchangeBytes];
Registers registers[kMaxWarp];
std::map<const MatrixInstruction*, MatrixUnit> matrix_units;

thread_local bool in_kernel;
sigjmp_buf abort_point;
const char* failure;
struct sigaction previous_handlers[NSIG];

char* map(size_t bytes, int protection) {
  return static_cast<char*>(
      mmap(nullptr, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
}

void on_fault(int signal) {
  if (!in_kernel) {  // Another thread's fault: it recurs, and goes to the rightful handler.
    sigaction(signal, &previous_handlers[signal], nullptr);
    return;
  }
  fail(signal == SIGSEGV || signal == SIGBUS
           ? "out-of-bounds memory access"
           : "misaligned access, or an index past an array's end");
}

void resume(int thread, Fiber& from) {
  current = thread;
  thread_index = threads[thread].index;
  from.switch_to(threads[thread].fiber);
}

// Straight to the next lane, which paused at the same place, so that the CPU predicts its returns.
void pause_thread(State state, const MatrixInstruction* instruction = nullptr) {
  Thread& thread = threads[current];
  thread.state = state;
  thread.instruction = instruction;
  if (current == final_lane) return thread.fiber.switch_to(scheduler);
  resume(current + direction, thread.fiber);
}

void thread_main() {
  launch.thread(launch.arguments, launch.argument_bytes);
  pause_thread(State::finished);
}

int count_in(State state, int first, int last) {
  return std::count_if(threads + first, threads + last,
                       [&](const Thread& thread) { return thread.state == state; });
}

void run_matrix_instruction(int first, int last) {
  const MatrixInstruction* instruction = threads[first].instruction;
  for (int i = first; i < last; ++i) {
    if (threads[i].instruction != instruction)
      fail("the lanes of a warp reached different warp-wide instructions");
  }
  if (!instruction) return;
  if (last - first != launch.warp_size) fail("a matrix instruction needs a whole warp");
  matrix_units.try_emplace(instruction, *instruction).first->second.run(registers);
}

// Until all its lanes have finished or wait at the block's barrier.
void run_warp(int first, int last, bool backwards) {
  direction = backwards ? -1 : 1;
  final_lane = backwards ? first : last - 1;
  for (;;) {
    resume(backwards ? last - 1 : first, scheduler);
    const int exchanging = count_in(State::at_exchange, first, last);
    if (exchanging == 0) return;
    if (exchanging != last - first)
      fail("only some lanes of a warp reached a warp-wide instruction");
    run_matrix_instruction(first, last);
  }
}

void run_block(bool backwards) {
  const int count = block_size.x * block_size.y * block_size.z;
  const int warps = (count + launch.warp_size - 1) / launch.warp_size;
  std::memset(shared_memory(), kPoison, launch.shared_bytes);
  for (int i = 0; i < count; ++i) {
    threads[i].exchanges = threads[i].committed_groups = 0;
    threads[i].copies.clear();
    threads[i].fiber.start(stacks + i * kStackBytes, kStackBytes, thread_main);
  }
  for (;;) {
    for (int i = 0; i < warps; ++i) {
      const int first = (backwards ? warps - 1 - i : i) * launch.warp_size;
      run_warp(first, std::min(first + launch.warp_size, count), backwards);
    }
    const int finished = count_in(State::finished, 0, count);
    if (finished == count) return;
    if (finished != 0) fail("only some threads of a block reached a barrier");
  }
}

void run_grid() {
  grid_size = launch.grid;
  block_size = launch.block;
  for (unsigned i = 0; i < block_size.x * block_size.y * block_size.z; ++i) {
    threads[i].index = {i % block_size.x, i / block_size.x % block_size.y,
                        i / block_size.x / block_size.y};
    threads[i].lane = i % launch.warp_size;
  }
  bool backwards = false;
  for (block_index.z = 0; block_index.z < grid_size.z; ++block_index.z) {
    for (block_index.y = 0; block_index.y < grid_size.y; ++block_index.y) {
      for (block_index.x = 0; block_index.x < grid_size.x; ++block_index.x) {
        run_block(backwards);
        backwards = !backwards;
      }
    }
  }
}

}  // namespace

int lane() { return threads[current].lane; }

char* shared_memory() { return shared_end - (launch.shared_bytes + 15) / 16 * 16; }

bool is_shared(const void* pointer, size_t bytes) {
  const char* start = static_cast<const char*>(pointer);
  return shared_memory() <= start && start + bytes <= shared_memory() + launch.shared_bytes;
}

void barrier() { pause_thread(State::at_barrier); }

void fail(const char* why) {
  failure = why;
  siglongjmp(abort_point, 1);
}

void copy_begin(void* to, const void* from, size_t bytes, size_t source_bytes) {
  std::memset(to, kPoison, bytes);
  Thread& thread = threads[current];
  thread.copies.push_back({to, from, bytes, source_bytes, thread.committed_groups});
}

void copy_commit() { ++threads[current].committed_groups; }

void copy_wait(int pending_groups) {
  Thread& thread = threads[current];
  auto copy = thread.copies.begin();
  for (; copy != thread.copies.end() && copy->group < thread.committed_groups - pending_groups;
       ++copy) {
    std::memset(copy->to, 0, copy->bytes);
    std::memcpy(copy->to, copy->from, copy->source_bytes);
  }
  thread.copies.erase(thread.copies.begin(), copy);
}

const char* exchange_bytes(const void* mine, size_t bytes) {
  char* slots = exchange_slots[threads[current].exchanges++ % 2];
  std::memcpy(slots + lane() * kExchangeBytes, mine, bytes);
  pause_thread(State::at_exchange);
  return slots;
}

void multiply(const MatrixInstruction& instruction, void* sums, const void* a, const void* b) {
  registers[lane()] = {sums, a, b};
  pause_thread(State::at_exchange, &instruction);
}

// Returns null, or what went wrong. One launch at a time.
extern "C" const char* emulator_launch(const Launch* request) {
  if (!stacks) {
    stacks = map(kMaxThreads * kStackBytes, PROT_READ | PROT_WRITE);
    shared_end = map(kMaxShared + kGuardBytes, PROT_NONE) + kMaxShared;
    mprotect(shared_end - kMaxShared, kMaxShared, PROT_READ | PROT_WRITE);
  }
  launch = *request;
  failure = nullptr;

  struct sigaction handler = {};
  handler.sa_handler = on_fault;
  for (int signal : kFaults) sigaction(signal, &handler, &previous_handlers[signal]);
  in_kernel = true;
  if (sigsetjmp(abort_point, 1) == 0) run_grid();
  in_kernel = false;
  for (int signal : kFaults) sigaction(signal, &previous_handlers[signal], nullptr);
  return failure;
}

}  // namespace emulator
