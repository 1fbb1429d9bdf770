// Running integer sums and products, float sums, minima and maxima.
#include "scan_tile.cuh"

template <class Self> struct WordOp {
  using State = Word;
  const ScanArgs& args;

  INLINE State start() const { return static_cast<const Self*>(this)->lift(args.start); }
  INLINE State lift(Word word) const { return word; }
  INLINE Word lower(State state) const { return state; }
  INLINE u64 in_full(State state) const { return static_cast<const Self*>(this)->lower(state); }
  INLINE bool fails(State, State, State) const { return false; }

  INLINE void fail(u64 position) const {
    args.exclusive ? args.report_overflow_from(position + 1) : args.report_overflow(position);
  }

  INLINE bool negative_total(Word total) const { return args.word_kind == SIGNED && total >= TOP_BIT; }
  INLINE bool negative_item(Word item) const { return args.item_kind != UNSIGNED && item >= TOP_BIT; }
};

// Integers run modulo 2^64, which is associative. Each step is then checked against the exact
// result; every total in a row before its first failed check is exact, so that is the true overflow.
struct IntegerSum : WordOp<IntegerSum> {
  INLINE static State identity() { return 0; }
  INLINE static State combine(State a, State b) { return a + b; }

  INLINE bool fails(Word before, Word item, Word after) const {
    const int carry = after < before;
    return carry - negative_total(before) - negative_item(item) != -int(negative_total(after));
  }
};

struct IntegerProduct : WordOp<IntegerProduct> {
  INLINE static State identity() { return 1; }
  INLINE static State combine(State a, State b) { return a * b; }

  INLINE bool fails(Word before, Word item, Word after) const {
    const u64 high =
        __umul64hi(before, item) - (negative_total(before) ? item : 0) - (negative_item(item) ? before : 0);
    // Two large unsigned factors can fill the high word with ones too, so the sign must agree.
    const bool negative = negative_total(before) != negative_item(item) && before && item;
    return high != (negative ? ~0ull : 0) || negative != negative_total(after);
  }
};

// Both extremes are the maximum of an order-preserving code, in which NaN beats everything.
template <bool IsFloat> struct Extreme : WordOp<Extreme<IsFloat>> {
  static constexpr Word INFINITE = WORD_BYTES == 4 ? 0xffull << 23 : 0x7ffull << 52;

  INLINE static Word identity() { return 0; }
  INLINE static Word combine(Word a, Word b) { return larger(a, b); }
  INLINE Word flip() const {
    return (this->args.smallest ? ~Word(0) : 0) ^ (this->args.word_kind == UNSIGNED ? 0 : TOP_BIT);
  }
  INLINE static Word mirror(Word word) { return IsFloat && word >= TOP_BIT ? word ^ ~TOP_BIT : word; }
  INLINE Word lift(Word word) const {
    return IsFloat && (word & ~TOP_BIT) > INFINITE ? ~Word(0) : mirror(word) ^ flip();
  }
  INLINE Word lower(Word state) const { return mirror(state ^ flip()); }
};

// A partial sum can overflow where the running sum would not. The host then runs scan_wide.cu.
struct FloatSum {
  using State = double;
  const ScanArgs& args;

  INLINE static State identity() { return -0.0; }
  INLINE static State combine(State a, State b) { return a + b; }
  INLINE State start() const { return args.float_start; }
  INLINE State lift(Word word) const { return as_double(word); }
  INLINE Word lower(State state) const { return as_word(state); }
  INLINE u64 in_full(State state) const { return __double_as_longlong(state); }
  INLINE bool fails(State, State, State after) const { return WORD_BYTES == 8 && !isfinite(after); }
  INLINE void fail(u64) const { args.report->non_finite = 1; }
};

template <class Op> INLINE void scan(const ScanArgs& args) {
  using State = typename Op::State;
  const Op op{args};
  ScanTile tile(args);
  tile.load();

  State total = Op::identity();
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) total = Op::combine(tile.is_head(i) ? op.start() : total, op.lift(tile.own(i)));
  total = tile.prefix<Op>(op.start(), total, args.tree);

  u32 failures = 0;
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) {
    const State before = tile.is_head(i) ? op.start() : total, item = op.lift(tile.own(i));
    total = Op::combine(before, item);
    failures |= u32(op.fails(before, item, total)) << i;
    tile.own(i) = op.lower(args.exclusive ? before : total);
  }
  for (; failures && args.checked; failures &= failures - 1) op.fail(tile.own_position(__ffs(failures) - 1));
  if (tile.holds_the_end()) {
    args.report->total = op.in_full(total);
    if (args.starts_overflowed) args.report_overflow_from(0);
  }
  tile.store();
}

#define SCAN_KERNEL KERNEL __launch_bounds__(THREADS, RESIDENT_BLOCKS)

SCAN_KERNEL scan_integer_extreme(const ScanArgs args) { scan<Extreme<false>>(args); }
SCAN_KERNEL scan_float_extreme(const ScanArgs args) { scan<Extreme<true>>(args); }
SCAN_KERNEL scan_float_sum(const ScanArgs args) { scan<FloatSum>(args); }
#if WORD_BYTES == 8
SCAN_KERNEL scan_integer_sum(const ScanArgs args) { scan<IntegerSum>(args); }
SCAN_KERNEL scan_integer_prod(const ScanArgs args) { scan<IntegerProduct>(args); }
#endif
