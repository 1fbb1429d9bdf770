// Generated items, bit for bit those of gpu/generation.py.
#include "bfloat16.cuh"

enum Pattern : u64 { IOTA, ONES, RANDOM };

struct GenerateArgs {
  void* out;
  u64 count, item_bytes;
  u64 is_float, is_bfloat;
  u64 bits;  // of an integer, or of a float's significand
  Pattern pattern;
  u64 seed, first, period;
};

INLINE u64 split_mix(u64 seed, u64 number) {
  u64 word = seed + (number + 1) * 0x9e3779b97f4a7c15ull;
  word = (word ^ word >> 30) * 0xbf58476d1ce4e5b9ull;
  word = (word ^ word >> 27) * 0x94d049bb133111ebull;
  return word ^ word >> 31;
}

template <class Item> INLINE Item float_bits(double value, bool is_bfloat) {
  if (sizeof(Item) == 2) return is_bfloat ? double_to_bfloat(value) : double_to_half(value);
  return sizeof(Item) == 4 ? Item(__float_as_uint(float(value))) : Item(__double_as_longlong(value));
}

KERNEL generate(const GenerateArgs args) {
  const int dropped = 64 - args.bits;
  const double scale = args.pattern == RANDOM && args.is_float ? 1.0 / double(1ull << args.bits) : 1.0;
  with_width(args.item_bytes, [&](auto zero) {
    using Item = decltype(zero);
#pragma unroll 4
    for (u64 i = grid_thread(); i < args.count; i += grid_size()) {
      u64 number = args.first + i;
      if (args.period) number %= args.period;
      if (args.pattern == ONES) number = 1;
      if (args.pattern == RANDOM) number = split_mix(args.seed, number) >> dropped;
      static_cast<Item*>(args.out)[i] =
          args.is_float ? float_bits<Item>(double(number) * scale, args.is_bfloat) : Item(number & ~0ull >> dropped);
    }
  });
}
