// Reads a column whose type is known only at run time. For kernels that wait on memory, not on arithmetic.
#pragma once
#include "bfloat16.cuh"

template <class Word> INLINE Word swapped(Word word) {
  u64 rest = word, result = 0;
  for (u32 byte = 0; byte < sizeof(Word); ++byte, rest >>= 8) result = result << 8 | (rest & 0xff);
  return Word(result);
}

constexpr u64 NOT_A_TIME = 1ull << 63;

enum Kind : u64 { BOOL, UNSIGNED, SIGNED, FLOAT, TIME, BFLOAT };

struct Items {
  const void* address;
  u64 kind, bytes, is_big_endian;

  // Widened, with its sign if it is a signed integer.
  INLINE u64 word(u64 index) const {
    u64 result;
    with_width(bytes, [&](auto zero) {
      auto own = static_cast<const decltype(zero)*>(address)[index];
      if (is_big_endian) own = swapped(own);
      result = kind == SIGNED ? u64(i64(Signed<sizeof(own)>(own))) : u64(own);
    });
    return kind == BOOL ? result != 0 : result;
  }

  // Only 64-bit integers are rounded.
  INLINE double number(u64 word) const {
    if (kind == BFLOAT) return bfloat_to_double(word);
    if (kind != FLOAT) return kind == SIGNED ? double(i64(word)) : double(word);
    return bytes == 8 ? __longlong_as_double(word) : bytes == 4 ? __uint_as_float(word) : half_to_double(word);
  }
};
