// Stable counting sort of one block's items by one digit. Compiled with THREADS >= BINS.
// Each warp owns a consecutive run of items and a row of BINS counters.
#pragma once
#include "key_order.cuh"

constexpr int WARPS = THREADS / WARP;
constexpr int COUNTER_BYTES = WARPS * BINS * sizeof(u32);

struct Ranking {
  u32* counters;  // [WARPS][BINS], in shared memory

  INLINE u32* own_row() const { return counters + warp_id() * BINS; }

  INLINE void clear() const {
    uint4* row = reinterpret_cast<uint4*>(own_row());
#pragma unroll
    for (int i = 0; i < BINS / 4; i += WARP) row[i + lane_id()] = make_uint4(0, 0, 0, 0);
    __syncwarp();
  }

  // Counts one item from each lane. Returns a claim that `position` later redeems.
  INLINE u32 count(u32 digit) const {
    u32 peers = ALL_LANES;
#pragma unroll
    for (int bit = 0; bit < DIGIT_BITS; ++bit) peers &= lanes_agreeing(digit, 1u << bit);
    u32* counter = own_row() + digit;
    const u32 rank = *counter + __popc(peers & ((1u << lane_id()) - 1));
    __syncwarp();
    if (peers >> lane_id() == 1) *counter = rank + 1;
    __syncwarp();
    return rank << DIGIT_BITS | digit;
  }

  // After a barrier: in the first BINS threads, how many items have that thread's digit.
  INLINE u32 bin_size() const {
    u32 size = 0;
    if (threadIdx.x < BINS) {
#pragma unroll
      for (int warp = 0; warp < WARPS; ++warp) size += counters[warp * BINS + threadIdx.x];
    }
    return size;
  }

  // Turns the counts into positions. Returns where this thread's bin starts in the block.
  INLINE u32 settle(u32 size) const {
    __shared__ u32 warp_sizes[BINS / WARP];
    u32 start = size;
    if (threadIdx.x < BINS) {
#pragma unroll
      for (int step = 1; step < WARP; step *= 2) {
        const u32 before = __shfl_up_sync(ALL_LANES, start, step);
        if (lane_id() >= step) start += before;
      }
      if (lane_id() == WARP - 1) warp_sizes[warp_id()] = start;
      start -= size;
    }
    __syncthreads();
    if (threadIdx.x < BINS) {
#pragma unroll
      for (int warp = 0; warp < BINS / WARP - 1; ++warp)
        if (warp < warp_id()) start += warp_sizes[warp];
      u32 next = start;
#pragma unroll
      for (int warp = 0; warp < WARPS; ++warp) {
        u32& counter = counters[warp * BINS + threadIdx.x];
        const u32 counted = counter;
        counter = next;
        next += counted;
      }
    }
    __syncthreads();
    return start;
  }

  INLINE u32 position(u32 claim) const { return (claim >> DIGIT_BITS) + own_row()[claim % BINS]; }
};
