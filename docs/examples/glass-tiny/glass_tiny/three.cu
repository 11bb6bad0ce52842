// A thread for each element of a batch of packed 3x3 products.
extern "C" __global__ void three(const float* a, const float* b, float* out, long long count) {
  const long long i = 1LL * blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= 9 * count) return;
  const long long first = i / 9 * 9, row = i % 9 / 3, column = i % 3;
  float sum = 0;
  for (int k = 0; k < 3; ++k) sum += a[first + 3 * row + k] * b[first + 3 * k + column];
  out[i] = sum;
}
