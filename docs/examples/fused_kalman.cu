// P = F P F' + Q for many filters. fused_kalman.py defines multiply and multiply_by_transposed.

constexpr int kElements = 6 * 6, kFiltersPerBlock = 64;

struct alignas(16) Vector {
  float at[4];
};
constexpr int kVectors = kElements / 4;

extern "C" __global__ void __launch_bounds__(kFiltersPerBlock)
    predict(const Vector* f, Vector* p, const Vector* q, long long filters) {
  // The block reads its filters together, since a thread on its own would not use whole sectors.
  __shared__ Vector staged[3][kFiltersPerBlock * kVectors];
  const long long first = 1LL * blockIdx.x * kFiltersPerBlock * kVectors;
  const long long last = filters * kVectors - 1;
#pragma unroll
  for (int round = 0; round < kVectors; ++round) {
    const int i = round * kFiltersPerBlock + threadIdx.x;
    const long long source = first + i < last ? first + i : last;
    staged[0][i] = f[source], staged[1][i] = p[source], staged[2][i] = q[source];
  }
  __syncthreads();

  const auto own = [&](int operand) { return staged[operand][threadIdx.x * kVectors].at; };
  float half_way[kElements];
  multiply(1, own(0), own(1), 0, nullptr, half_way);
  multiply_by_transposed(1, half_way, own(0), 1, own(2), own(1));
  __syncthreads();

#pragma unroll
  for (int round = 0; round < kVectors; ++round) {
    const int i = round * kFiltersPerBlock + threadIdx.x;
    if (first + i <= last) p[first + i] = staged[1][i];
  }
}
