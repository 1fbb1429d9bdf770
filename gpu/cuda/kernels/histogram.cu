// One read of the keys counts every digit, for all the passes of a radix sort.
#include "key_order.cuh"

struct HistogramArgs {
  const Key* keys;
  u64 count;
  u64* bins;  // [DIGITS][BINS], zeroed
  KeyOrder order;
};

KERNEL __launch_bounds__(THREADS) count_digits(const HistogramArgs args) {
  constexpr int BATCH = 8;  // loads in flight for each thread
  __shared__ u32 bins[DIGITS * BINS];
  for (int i = threadIdx.x; i < DIGITS * BINS; i += THREADS) bins[i] = 0;
  __syncthreads();

  for (u64 base = u64(blockIdx.x) * THREADS * BATCH; base < args.count; base += grid_size() * BATCH) {
    const u32 present = smaller<u64>(args.count - base, THREADS * BATCH);
    Key keys[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) keys[i] = args.keys[base + smaller(i * THREADS + threadIdx.x, present - 1)];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      if (i * THREADS + threadIdx.x >= present) break;
      const Key code = args.order.encode(keys[i]);
#pragma unroll
      for (int d = 0; d < DIGITS; ++d) atomicAdd(&bins[d * BINS + u32(code >> d * DIGIT_BITS) % BINS], 1u);
    }
  }

  __syncthreads();
  for (int i = threadIdx.x; i < DIGITS * BINS; i += THREADS)
    if (bins[i]) atomicAdd(&args.bins[i], u64(bins[i]));
}

struct OffsetArgs {
  u64* bins;
};

// One block of BINS threads for each digit: counts become the start of each bin in the output.
KERNEL offset_bins(const OffsetArgs args) {
  __shared__ u64 counts[BINS];
  u64* bins = args.bins + u64(blockIdx.x) * BINS;
  counts[threadIdx.x] = bins[threadIdx.x];
  __syncthreads();
  u64 start = 0;
  for (u32 bin = 0; bin < threadIdx.x; ++bin) start += counts[bin];
  bins[threadIdx.x] = start;
}
