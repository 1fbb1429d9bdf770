// All that needs PTX or a compiler extension.
#ifndef SORTYARD_INTRINSICS
#define SORTYARD_INTRINSICS

INLINE u8* dynamic_shared() {
  extern __shared__ uint4 shared_words[];
  return reinterpret_cast<u8*>(shared_words);
}

// The lanes of this warp whose `value` agrees with ours in `bit`. Spelled this way, the
// assembler unpacks all the bits of a digit into predicates with one instruction.
INLINE u32 lanes_agreeing(u32 value, u32 bit) {
  u32 lanes;
  asm volatile(
      "{ .reg .pred set;"
      "  and.b32 %0, %1, %2;"
      "  setp.ne.u32 set, %0, 0;"
      "  vote.ballot.sync.b32 %0, set, 0xffffffff;"
      "  @!set not.b32 %0, %0; }"
      : "=r"(lanes)
      : "r"(value), "r"(bit));
  return lanes;
}

// A copy from global to shared memory, complete for this thread after `await_copies`.
INLINE void start_copy(uint4* shared, const uint4* global) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" : : "r"(u32(__cvta_generic_to_shared(shared))), "l"(global));
#else
  *shared = *global;
#endif
}

INLINE void prefetch(const void* global) { asm volatile("prefetch.global.L2 [%0];" : : "l"(global)); }

INLINE void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

INLINE double half_to_double(u16 bits) {
  double value;
  asm("cvt.f64.f16 %0, %1;" : "=d"(value) : "h"(bits));
  return value;
}

// One rounding. Going through float would round twice.
INLINE u16 double_to_half(double value) {
  u16 bits;
  asm("cvt.rn.f16.f64 %0, %1;" : "=h"(bits) : "d"(value));
  return bits;
}

#endif
