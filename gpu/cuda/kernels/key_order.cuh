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
  u64 ceiling, flip, bias;

  INLINE Key encode(Key key) const {
    if (KEY_IS_FLOAT) {
      const Key magnitude = key & Key(~SIGN_BIT);
      key = key & SIGN_BIT ? SIGN_BIT - magnitude : SIGN_BIT + magnitude;
      if (magnitude > Key(ceiling)) key = Key(~0ull);
      return key ^ Key(flip);
    }
    if (KEY_BYTES == 1) key = smaller(key, Key(ceiling));
    key ^= Key(flip);
    return KEY_BYTES == 8 ? key + Key(bias) : key;
  }

  INLINE u32 digit(Key key, int shift) const { return u32(encode(key) >> shift) % BINS; }
};
