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

template <int Bytes> struct UnsignedOf;
template <> struct UnsignedOf<1> { using Type = u8; };
template <> struct UnsignedOf<2> { using Type = u16; };
template <> struct UnsignedOf<4> { using Type = u32; };
template <> struct UnsignedOf<8> { using Type = u64; };
template <int Bytes> using Unsigned = typename UnsignedOf<Bytes>::Type;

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
