// One quantile of each sorted row, by the arithmetic of gpu/quantiles.py. Products are rounded before they are added.
#include "items.cuh"
#include "rows.cuh"

enum Method { LINEAR, LOWER, HIGHER, NEAREST, MIDPOINT };

struct QuantileArgs {
  Items items;
  const u8* nulls;  // or null
  Rows rows;
  u64 stride;
  double q;
  u64 method;
  void* out;
  u8* out_nulls;  // or null
  u64 out_bytes, out_first, out_step;
  u64 missing;     // the result of a row with no values
  u64* empty_row;  // the complement of the first such row; zeroed
};

INLINE u64 between(const Items& items, u64 low, u64 high, double share) {
  const bool from_high = share >= 0.5;
  const double weight = from_high ? 1 - share : share, a = items.number(low), b = items.number(high);
  double gap = items.kind == FLOAT ? b - a : items.kind == BFLOAT ? float(b - a) : double(high - low);
  if (items.kind == FLOAT && items.bytes < 8) gap = items.bytes == 4 ? float(gap) : half_to_double(double_to_half(gap));
  const double part = __dmul_rn(gap, weight);
  if (items.kind == TIME) return from_high ? high - u64(part) : low + u64(part);
  return __double_as_longlong(from_high ? b - part : a + part);
}

KERNEL take_quantile(const QuantileArgs args) {
  const Items& items = args.items;
  for (u64 row = grid_thread(); row < args.rows.count; row += grid_size()) {
    const u64 first = args.rows.start(row / args.stride) * args.stride + row % args.stride;
    const auto word = [&](u64 along) { return items.word(first + along * args.stride); };
    u64 count = args.rows.offsets ? args.rows.offsets[row + 1] - first : args.rows.length;
    if (args.nulls || items.kind == TIME)
      for (u64 low = 0; low < count;) {
        const u64 middle = low + (count - low) / 2;
        if ((args.nulls && args.nulls[first + middle * args.stride]) || (items.kind == TIME && word(middle) == NOT_A_TIME))
          count = middle;
        else
          low = middle + 1;
      }

    u64 result = args.missing;
    if (!count) {
      atomicMax(args.empty_row, ~row);
    } else if (const double last = items.number(word(count - 1)); last == last) {
      const double index = __dmul_rn(double(count - 1), args.q), below = floor(index);
      if (args.method == LINEAR || args.method == MIDPOINT) {
        const double share = args.method == LINEAR ? index - below : index > below ? 0.5 : 0;
        result = between(items, word(u64(below)), word(smaller(u64(below) + 1, count - 1)), share);
      } else {
        result = word(u64(args.method == LOWER ? below : args.method == HIGHER ? ceil(index) : rint(index)));
      }
    }
    const u64 place = args.out_first + row * args.out_step;
    with_width(args.out_bytes, [&](auto zero) { static_cast<decltype(zero)*>(args.out)[place] = result; });
    if (args.out_nulls) args.out_nulls[place] = !count;
  }
}
