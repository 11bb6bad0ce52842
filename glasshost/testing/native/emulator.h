// What a vendor's model of its built-ins can ask of the emulator. Every kernel includes this, so
// it includes nothing itself: that keeps a build to a fraction of a second.
#pragma once

namespace emulator {

using size_t = decltype(sizeof(0));

struct Dim3 {
  unsigned x, y, z;
};

extern Dim3 thread_index, block_index, block_size, grid_size;

int lane();

// The block's dynamic shared memory. It starts out as NaNs, and a guard page follows it.
char* shared_memory();
bool is_shared(const void* pointer, size_t bytes);

void barrier();

// Ends the launch with an error.
[[noreturn]] void fail(const char* why);

// An asynchronous copy poisons its target at once, and lands only when it is waited for. It
// reads `source_bytes` and fills the rest with zeros.
void copy_begin(void* to, const void* from, size_t bytes, size_t source_bytes);
void copy_commit();
void copy_wait(int pending_groups);

constexpr size_t kExchangeBytes = 128;
const char* exchange_bytes(const void* mine, size_t bytes);

// What every lane of the warp passed to `exchange`. It lasts until the lane's next exchange.
template <typename T>
struct Lanes {
  const char* slots;

  __attribute__((always_inline)) const T& operator[](int lane) const {
    return *reinterpret_cast<const T*>(slots + lane * kExchangeBytes);
  }
};

template <typename T>
Lanes<T> exchange(const T& mine) {
  static_assert(sizeof(T) <= kExchangeBytes, "too large to exchange");
  return {exchange_bytes(&mine, sizeof(T))};
}

// How a matrix instruction's operand is stored. A tf32 is a float whose last 13 bits are ignored.
enum class Format { float16, bfloat16, tf32, float32, float64 };

// Where an element of a matrix is kept: by which lane, and where in that lane's array.
struct Slot {
  int lane, element;
};

// Sums (m x n) += A (m x k) B (k x n), in order of k. They are doubles for float64, else floats.
struct MatrixInstruction {
  struct Operand {
    Format format;
    Slot (*slot)(int row, int column);
  };

  int m, n, k;
  Operand a, b;
  Slot (*sum_slot)(int row, int column);
};

// Every lane of the warp passes its own arrays. `instruction` must be static: it is known by its
// address.
void multiply(const MatrixInstruction& instruction, void* sums, const void* a, const void* b);

template <typename To, typename From>
__attribute__((always_inline)) inline To bit_cast(From value) {
  static_assert(sizeof(To) == sizeof(From), "sizes differ");
  To result;
  __builtin_memcpy(&result, &value, sizeof(To));
  return result;
}

// Reads a kernel's parameters, one after the other, from a block laid out as a C struct.
struct Arguments {
  const char* bytes;
  size_t size;
  size_t used = 0;

  template <typename T>
  T next() {
    used = (used + alignof(T) - 1) / alignof(T) * alignof(T) + sizeof(T);
    if (used > size) fail("the launch passed fewer argument bytes than the kernel takes");
    T value;
    __builtin_memcpy(&value, bytes + used - sizeof(T), sizeof(T));
    return value;
  }
};

template <typename... Parameters>
void call(void (*kernel)(Parameters...), Arguments arguments) {
  struct InOrder {  // Only braces evaluate arguments from left to right.
    InOrder(void (*function)(Parameters...), const Arguments& read, Parameters... values) {
      if (read.used != read.size)
        fail("the launch passed more argument bytes than the kernel takes");
      function(values...);
    }
  };
  InOrder{kernel, arguments, arguments.next<Parameters>()...};
}

}  // namespace emulator

#define EMULATOR_ENTRY(kernel)                                                                    \
  extern "C" __attribute__((visibility("default"))) void emulator_thread(const char* bytes,       \
                                                                         emulator::size_t size) { \
    emulator::call(kernel, {bytes, size});                                                        \
  }
