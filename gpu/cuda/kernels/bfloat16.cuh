// bfloat16, rounded as in gpu/bfloat16.py. The card's own conversion from double needs sm_90.
#pragma once
#include "common.cuh"

INLINE double bfloat_to_double(u16 bits) { return __uint_as_float(u32(bits) << 16); }

INLINE u16 double_to_bfloat(double value) {
  if (value != value) return 0x7fc0;
  const float near = float(value);
  const bool is_beyond = value < 0 ? near < value : near > value;
  const u32 bits = (__float_as_uint(near) - is_beyond) | (near != value);
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
