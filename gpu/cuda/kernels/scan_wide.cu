// Float products, and float sums that leave the finite range, with the results of a plain loop.
//
// Regrouped, [0, 1e200, 1e200] would be 0 * inf = NaN, so partial results carry their own 64-bit
// exponent. A loop also never comes back from infinity (nor a product from zero), so a second
// scan tracks where the running total first got stuck, and which special items came by.
#include "scan_tile.cuh"

struct Wide {
  double fraction;
  i64 exponent;
};

INLINE Wide normalise(double value, i64 exponent) {
  if (value == 0 || !isfinite(value)) return {value, 0};
  int shift;
  const double fraction = frexp(value, &shift);
  return {fraction, exponent + shift};
}

INLINE double scaled(Wide value, i64 drop = 0) {
  constexpr i64 BEYOND_RANGE = 4096;
  return ldexp(value.fraction, int(larger(-BEYOND_RANGE, smaller(value.exponent - drop, BEYOND_RANGE))));
}

// Each operation has two values that absorb all others; where both meet, the result is NaN.
enum Trap : u32 { FREE = 0, FIRST_TRAP = 1, SECOND_TRAP = 2, BOTH_TRAPS = 3 };

struct WideSum {
  using State = Wide;
  INLINE static State identity() { return {-0.0, 0}; }

  INLINE static State combine(State a, State b) {
    const i64 exponent = larger(a.exponent, b.exponent);
    return normalise(scaled(a, exponent) + scaled(b, exponent), exponent);
  }

  INLINE static Trap trap(double value) { return !isinf(value) ? FREE : value > 0 ? FIRST_TRAP : SECOND_TRAP; }
  INLINE static double trapped(u32 trap, double) {
    return copysign(as_double(0x7ffull << 52), trap == FIRST_TRAP ? 1.0 : -1.0);
  }
};

struct WideProduct {
  using State = Wide;
  INLINE static State identity() { return {1.0, 0}; }
  INLINE static State combine(State a, State b) { return normalise(a.fraction * b.fraction, a.exponent + b.exponent); }
  INLINE static Trap trap(double value) { return isinf(value) ? FIRST_TRAP : value == 0 ? SECOND_TRAP : FREE; }
  INLINE static double trapped(u32 trap, double exact) {
    return copysign(as_double(trap == FIRST_TRAP ? 0x7ffull << 52 : 0), exact);
  }
};

// The low two bits: the first trap that the total fell into. The next two: traps among the items.
struct Traps {
  using State = u32;
  INLINE static State identity() { return FREE; }
  INLINE static State combine(State a, State b) { return a | (a & BOTH_TRAPS ? b & ~u32(BOTH_TRAPS) : b); }

  template <class Op> INLINE static State of_step(double item, Wide total) {
    return Op::trap(scaled(total)) | (isnan(item) ? BOTH_TRAPS : Op::trap(item)) << 2;
  }

  template <class Op> INLINE static double result(State state, Wide total) {
    const u32 traps = (state | state >> 2) & BOTH_TRAPS;
    if (traps == FREE) return scaled(total);
    return traps == BOTH_TRAPS ? as_double(0xfffull << 51) : Op::trapped(traps, total.fraction);
  }
};

template <class Op> INLINE void scan_wide(const ScanArgs& args) {
  ScanTile tile(args);
  tile.load();
  const auto item = [&](int i) { return as_double(tile.own(i)); };
  const Wide start = normalise(args.float_start, 0);
  const u32 start_traps = Traps::of_step<Op>(args.float_start, start);

  Wide total = Op::identity();
#pragma unroll 1
  for (int i = 0; i < ITEMS; ++i) total = Op::combine(tile.is_head(i) ? start : total, normalise(item(i), 0));
  const Wide prefix = tile.prefix<Op>(start, total, args.tree);

  u32 traps = Traps::identity();
  const auto run = [&](bool writes) {
    total = prefix;
#pragma unroll 1
    for (int i = 0; i < ITEMS; ++i) {
      if (tile.is_head(i)) total = start, traps = start_traps;
      const double before = Traps::result<Op>(traps, total);
      total = Op::combine(total, normalise(item(i), 0));
      traps = Traps::combine(traps, Traps::of_step<Op>(item(i), total));
      if (writes) tile.own(i) = as_word(args.exclusive ? before : Traps::result<Op>(traps, total));
    }
  };
  run(false);
  traps = tile.prefix<Traps>(start_traps, traps, args.second_tree);
  run(true);
  if (tile.holds_the_end()) args.report->total = as_word(Traps::result<Op>(traps, total));
  tile.store();
}

KERNEL __launch_bounds__(THREADS) scan_wide_sum(const ScanArgs args) { scan_wide<WideSum>(args); }
KERNEL __launch_bounds__(THREADS) scan_wide_prod(const ScanArgs args) { scan_wide<WideProduct>(args); }
