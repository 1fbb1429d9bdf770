// Maps a key's bits to an unsigned integer in the wanted order; see gpu/ordering.py.
// The mapping is applied on the fly and never stored, so items come back bit for bit.
// Compiled with KEY_BYTES and KEY_IS_FLOAT.
#pragma once
#include "common.cuh"

using Key = Unsigned<KEY_BYTES>;

constexpr int DIGIT_BITS = 8;
constexpr int BINS = 1 << DIGIT_BITS;
constexpr int DIGITS = KEY_BYTES;
constexpr Key SIGN_BIT = Key(1) << (8 * KEY_BYTES - 1);

struct KeyOrder {
  u64 ceiling, negator, mask, flip, bias;

  INLINE Key encode(Key key) const {
    if (KEY_IS_FLOAT) {
      key &= Key(mask);
      const bool is_nan = Key(key & ~SIGN_BIT) > Key(ceiling);
      return (is_nan ? Key(~0ull) : key & SIGN_BIT ? Key(0 - key) : Key(key | SIGN_BIT)) ^ Key(flip);
    }
    if (KEY_BYTES == 1) key = smaller(key, Key(ceiling));
    key = larger(Signed<KEY_BYTES>(key), Signed<KEY_BYTES>(key * negator));
    key = (key & Key(mask)) ^ Key(flip);
    return KEY_BYTES == 8 ? key + Key(bias) : key;
  }

  INLINE u32 digit(Key key, int shift) const { return u32(encode(key) >> shift) % BINS; }
};
