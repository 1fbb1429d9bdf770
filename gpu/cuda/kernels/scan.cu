// Running integer sums and products, float sums, minima and maxima.
#include "scan_tile.cuh"

// Integers run modulo 2^64, which is associative. Each step is then checked against the exact
// result; every total before the first failed check is exact, so that one is the true overflow.
struct Integers {
  using State = u64;
  const ScanArgs& args;

  INLINE State lift(u64 word) const { return word; }
  INLINE u64 lower(State state) const { return state; }
  INLINE bool negative_total(u64 total) const { return args.word_kind == SIGNED && total >= TOP_BIT; }
  INLINE bool negative_item(u64 item) const { return args.item_kind != UNSIGNED && item >= TOP_BIT; }

  INLINE void fail(u64 position) const {
    // An exclusive scan first shows this total at the next item, if there is one.
    if (args.exclusive) {
      do ++position;
      while (position < args.count && args.is_null(position));
    }
    if (position < args.count) args.report_overflow(position);
  }
};

struct IntegerSum : Integers {
  INLINE static State identity() { return 0; }
  INLINE static State combine(State a, State b) { return a + b; }

  INLINE bool fails(u64 before, u64 item, u64 after) const {
    const int carry = after < before;
    return carry - negative_total(before) - negative_item(item) != -int(negative_total(after));
  }
};

struct IntegerProduct : Integers {
  INLINE static State identity() { return 1; }
  INLINE static State combine(State a, State b) { return a * b; }

  INLINE bool fails(u64 before, u64 item, u64 after) const {
    const u64 high = __umul64hi(before, item) - (negative_total(before) ? item : 0) - (negative_item(item) ? before : 0);
    // Two large unsigned factors can fill the high word with ones too, so the sign must agree.
    const bool negative = negative_total(before) != negative_item(item) && before && item;
    return high != (negative ? ~0ull : 0) || negative != negative_total(after);
  }
};

// A partial sum can overflow where the running sum would not. The host then runs scan_wide.cu.
struct FloatSum {
  using State = double;
  const ScanArgs& args;

  INLINE static State identity() { return -0.0; }
  INLINE static State combine(State a, State b) { return a + b; }
  INLINE State lift(u64 word) const { return as_double(word); }
  INLINE u64 lower(State state) const { return as_word(state); }
  INLINE bool fails(State, State, State after) const { return !isfinite(after); }
  INLINE void fail(u64) const { args.report->non_finite = 1; }
};

// Both extremes are the maximum of an order-preserving code, in which NaN beats everything.
struct Extreme {
  using State = u64;
  const ScanArgs& args;

  INLINE static State identity() { return 0; }
  INLINE static State combine(State a, State b) { return larger(a, b); }
  INLINE u64 flip() const { return (args.smallest ? ~0ull : 0) ^ (args.word_kind == UNSIGNED ? 0 : TOP_BIT); }
  INLINE u64 mirror(u64 word) const { return args.word_kind == FLOAT && word >= TOP_BIT ? word ^ ~TOP_BIT : word; }
  INLINE State lift(u64 word) const { return args.word_kind == FLOAT && isnan(as_double(word)) ? ~0ull : mirror(word) ^ flip(); }
  INLINE u64 lower(State state) const { return mirror(state ^ flip()); }
  INLINE bool fails(State, State, State) const { return false; }
  INLINE void fail(u64) const {}
};

template <class Op> INLINE void scan(const ScanArgs& args) {
  using State = typename Op::State;
  const Op op{args};
  ScanTile tile(args);
  tile.load();

  State total = Op::identity();
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) total = Op::combine(total, op.lift(tile.own(i)));
  total = Op::combine(op.lift(args.start), grid_prefix(total, Tree<Op>{args.tree}, tile.number));

  u32 failures = 0;
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) {
    const State before = total, item = op.lift(tile.own(i));
    total = Op::combine(before, item);
    failures |= u32(op.fails(before, item, total)) << i;
    tile.own(i) = op.lower(args.exclusive ? before : total);
  }
  if (failures && args.checked) op.fail(tile.own_position(__ffs(failures) - 1));
  tile.store();
}

KERNEL __launch_bounds__(THREADS, RESIDENT_BLOCKS) scan_integer_sum(const ScanArgs args) { scan<IntegerSum>(args); }
KERNEL __launch_bounds__(THREADS, RESIDENT_BLOCKS) scan_integer_prod(const ScanArgs args) { scan<IntegerProduct>(args); }
KERNEL __launch_bounds__(THREADS, RESIDENT_BLOCKS) scan_float_sum(const ScanArgs args) { scan<FloatSum>(args); }
KERNEL __launch_bounds__(THREADS, RESIDENT_BLOCKS) scan_extreme(const ScanArgs args) { scan<Extreme>(args); }
