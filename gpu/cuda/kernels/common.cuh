// Every kernel takes one struct of 64-bit fields, so the host packs all arguments alike.
// No toolkit header is included: NVRTC alone compiles these files.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#define KERNEL extern "C" __global__ void
#define INLINE __device__ __forceinline__

constexpr int WARP = 32;
constexpr u32 ALL_LANES = 0xffffffffu;

#include "intrinsics.cuh"

template <int Bytes> struct Integer;
template <> struct Integer<1> {
  using Unsigned = u8;
  using Signed = signed char;
};
template <> struct Integer<2> {
  using Unsigned = u16;
  using Signed = short;
};
template <> struct Integer<4> {
  using Unsigned = u32;
  using Signed = int;
};
template <> struct Integer<8> {
  using Unsigned = u64;
  using Signed = i64;
};
template <int Bytes> using Unsigned = typename Integer<Bytes>::Unsigned;
template <int Bytes> using Signed = typename Integer<Bytes>::Signed;

template <class T> INLINE T smaller(T a, T b) { return b < a ? b : a; }
template <class T> INLINE T larger(T a, T b) { return a < b ? b : a; }

INLINE int lane_id() { return threadIdx.x % WARP; }
INLINE int warp_id() { return threadIdx.x / WARP; }
INLINE u64 grid_thread() { return u64(blockIdx.x) * blockDim.x + threadIdx.x; }
INLINE u64 grid_size() { return u64(gridDim.x) * blockDim.x; }

// Calls `body` with a zero of the unsigned type that is `bytes` wide.
template <class Body> INLINE void with_width(u64 bytes, Body body) {
  switch (bytes) {
    case 1: body(u8()); break;
    case 2: body(u16()); break;
    case 4: body(u32()); break;
    default: body(u64());
  }
}

// Blocks that wait for earlier tiles number themselves as they start. The hardware promises no
// order for blockIdx, and a block waiting for one that has not started would never finish.
INLINE u32 take_ticket(u32* counter) {
  __shared__ u32 ticket;
  if (threadIdx.x == 0) ticket = atomicAdd(counter, 1u);
  __syncthreads();
  return ticket;
}

// For a block of whole warps. It has barriers, so every thread must call it.
INLINE u64 sum_of_earlier_threads(u64 own) {
  __shared__ u64 warp_sums[WARP];
  u64 sum = own;
  for (int step = 1; step < WARP; step *= 2) {
    const u64 earlier = __shfl_up_sync(ALL_LANES, sum, step);
    if (lane_id() >= step) sum += earlier;
  }
  if (lane_id() == WARP - 1) warp_sums[warp_id()] = sum;
  __syncthreads();
  for (int warp = 0; warp < warp_id(); ++warp) sum += warp_sums[warp];
  __syncthreads();
  return sum - own;
}
