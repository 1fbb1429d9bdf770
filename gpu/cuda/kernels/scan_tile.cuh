// What all scans share: a tile is loaded into shared memory as words (see gpu/arithmetic.py), each
// thread scans ITEMS consecutive words in place, and the tile is narrowed and stored.
// Positions count in the scan's direction. Compiled with WORD_BYTES, HAS_ROWS and TILES_AHEAD.
#pragma once
#include "items.cuh"
#include "tile_prefix.cuh"

using Word = Unsigned<WORD_BYTES>;

constexpr int TILE = THREADS * ITEMS;
constexpr int VECTOR = sizeof(uint4) / sizeof(Word), VECTORS = ITEMS / VECTOR;
constexpr Word TOP_BIT = Word(1) << (8 * WORD_BYTES - 1);
static_assert(32 % ITEMS == 0, "a thread's flags lie within one 32-bit word");

struct ScanReport {
  u64 overflow;    // the complement of the first position that overflowed, or 0
  u64 non_finite;  // a plain float sum left the finite range
  // What the next piece of a long row needs.
  u64 total;            // a word, or a float sum in full
  u64 has_items;        // set only if there can be nulls
  u64 ends_overflowed;  // and no result has shown it yet
  u32 ticket;
};

struct ScanArgs {
  const void* items;
  const u8* nulls;  // optional
  void* out;
  u64 count, row_length;
  const u32* heads;  // for ragged rows, a bit at the first position of each
  Kind item_kind;
  u64 item_bytes;
  Kind word_kind;
  u64 out_bytes, out_is_bfloat;
  u64 exclusive, reverse, smallest, checked;
  u64 starts_overflowed;
  u64 neutral, start, empty;  // words: a null's, a row's first, and the result of no items
  u64 lowest, highest;        // words: what the result's type can hold
  double float_start;         // `start` in full, where words are narrower than the total
  ScanReport* report;         // zeroed
  u64 *tree, *second_tree;    // zeroed

  INLINE u64 index(u64 position) const { return reverse ? count - 1 - position : position; }

  INLINE bool is_null(u64 position) const {
    if (item_kind == TIME) return static_cast<const u64*>(items)[index(position)] == NOT_A_TIME;
    return nulls && nulls[index(position)];
  }

  INLINE bool starts_row(u64 position) const {
    if (!HAS_ROWS) return position == 0;
    return heads ? heads[position / 32] >> position % 32 & 1 : position % row_length == 0;
  }

  INLINE bool follows_an_item(u64 position) const {
    while (!starts_row(position))
      if (!is_null(--position)) return true;
    return false;
  }

  INLINE void report_overflow(u64 position) const {
    if (*static_cast<volatile u64*>(&report->overflow) < ~position) atomicMax(&report->overflow, ~position);
  }

  // An exclusive scan first shows a total at the row's next item, if there is one.
  INLINE void report_overflow_from(u64 position) const {
    for (; position < count; ++position) {
      if (HAS_ROWS && starts_row(position)) return;
      if (!is_null(position)) return report_overflow(position);
    }
    report->ends_overflowed = 1;
  }
};

INLINE double as_double(Word word) { return WORD_BYTES == 4 ? __uint_as_float(word) : __longlong_as_double(word); }
INLINE Word as_word(double value) {
  return WORD_BYTES == 4 ? __float_as_uint(float(value)) : __double_as_longlong(value);
}

// An operation that starts afresh in each row.
template <class Op> struct WithinRows {
  struct State {
    typename Op::State total;
    u32 restarted;
  };

  INLINE static State identity() { return {Op::identity(), false}; }
  INLINE static State combine(State a, State b) {
    return b.restarted ? b : State{Op::combine(a.total, b.total), a.restarted};
  }
};

struct ScanTile {
  const ScanArgs& args;
  Word* words;
  u32 number;
  u64 first;
  int present;
  u32 null_flags = 0;  // of the items that this thread loads and stores
  u32 head_flags = 0;  // of the items that it scans

  INLINE explicit ScanTile(const ScanArgs& args) : args(args) {
    words = reinterpret_cast<Word*>(dynamic_shared());
    number = take_ticket(&args.report->ticket);
    first = u64(number) * TILE;
    present = smaller<u64>(args.count - first, TILE);
  }

  // One vector of padding after each thread's run keeps both access patterns off the same banks.
  INLINE Word& own(int i) const { return words[threadIdx.x * (ITEMS + VECTOR) + i]; }
  INLINE Word& striped(int i) const {
    return words[threadIdx.x + (threadIdx.x / ITEMS + i * (THREADS / ITEMS)) * VECTOR + i * THREADS];
  }
  INLINE uint4* striped_vector(int i) const {
    return reinterpret_cast<uint4*>(words) + threadIdx.x + threadIdx.x / VECTORS + i * (THREADS + THREADS / VECTORS);
  }
  INLINE bool is_whole() const { return present == TILE && !args.reverse; }
  INLINE static int slot(int i) { return i * THREADS + threadIdx.x; }
  INLINE u64 own_position(int i) const { return first + threadIdx.x * ITEMS + i; }
  INLINE bool items_are_words() const {
    return args.item_bytes == WORD_BYTES && (args.word_kind == FLOAT) == (args.item_kind == FLOAT);
  }
  INLINE bool holds_the_end() const { return !HAS_ROWS && number == gridDim.x - 1 && threadIdx.x == THREADS - 1; }
  INLINE bool is_head(int i) const { return HAS_ROWS && head_flags >> i & 1; }

  // The total before this thread's items. `own_total` runs from its last head, `start` included.
  template <class Op, class State> INLINE State prefix(State start, State own_total, u64* tree) const {
    if constexpr (HAS_ROWS) {
      using Rowwise = WithinRows<Op>;
      return grid_prefix(typename Rowwise::State{own_total, head_flags != 0}, Tree<Rowwise>{tree}, number).total;
    } else {
      return Op::combine(start, grid_prefix(own_total, Tree<Op>{tree}, number));
    }
  }

  template <class Item, class Widen> INLINE void load_as(Widen widen) {
    constexpr int BATCH = 16;  // loads in flight
    const Item* origin = static_cast<const Item*>(args.items) + args.index(first + threadIdx.x);
    const int step = args.reverse ? -THREADS : THREADS;
#pragma unroll 1
    for (int done = 0; done < ITEMS; done += BATCH) {
      Item items[BATCH] = {};
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        if (slot(done + i) < present) items[i] = origin[(done + i) * step];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) striped(done + i) = widen(items[i]);
    }
  }

  // Items that are words already go straight to shared memory, and hold no registers on the way.
  INLINE void load_vectors() {
    const uint4* origin = reinterpret_cast<const uint4*>(static_cast<const Word*>(args.items) + first) + threadIdx.x;
#pragma unroll
    for (int i = 0; i < VECTORS; ++i) start_copy(striped_vector(i), origin + i * THREADS);
  }

  template <class Item> INLINE void load_integers() {
    if (WORD_BYTES == 8 && args.word_kind == FLOAT)
      load_as<Item>([](Item item) { return as_word(double(item)); });
    else
      load_as<Item>([](Item item) { return Word(item); });
  }

  INLINE void load_items() {
    const u64 bytes = args.item_bytes;
    const bool is_signed = args.item_kind != UNSIGNED;
    if (args.item_kind == BOOL) {
      const Word one = args.word_kind == FLOAT ? as_word(1.0) : 1;
      load_as<u8>([=](u8 item) { return item ? one : 0; });
    } else if (items_are_words()) {
      load_as<Word>([](Word item) { return item; });
    } else if (WORD_BYTES == 8 && args.item_kind == BFLOAT) {
      load_as<u16>([](u16 item) { return as_word(bfloat_to_double(item)); });
    } else if (args.item_kind != FLOAT) {
      if (bytes == 1) is_signed ? load_integers<signed char>() : load_integers<u8>();
      if (bytes == 2) is_signed ? load_integers<short>() : load_integers<u16>();
      if (bytes == 4 && WORD_BYTES == 8) is_signed ? load_integers<int>() : load_integers<u32>();
      if (bytes == 8 && WORD_BYTES == 8) is_signed ? load_integers<i64>() : load_integers<u64>();
    } else if (WORD_BYTES == 8) {
      if (bytes == 2) load_as<u16>([](u16 item) { return as_word(half_to_double(item)); });
      if (bytes == 4) load_as<float>([](float item) { return as_word(item); });
    }
  }

  INLINE void find_heads() {
    const u64 position = own_position(0);
    if (position >= args.count) return;
    if (args.heads) {
      head_flags = args.heads[position / 32] >> position % 32 & ~0u >> (32 - ITEMS);
      return;
    }
    const u64 into_row = args.count >> 32 ? position % args.row_length : u32(position) % u32(args.row_length);
    for (u64 i = into_row ? args.row_length - into_row : 0; i < ITEMS; i += args.row_length) head_flags |= 1u << i;
  }

  // A tile waits for the slowest load among all before it. Fetching a later tile into the L2 cache
  // keeps memory busy meanwhile, and makes that tile's own load quick.
  INLINE void fetch_ahead() const {
    constexpr int LINE_BYTES = 128;
    const u64 start = (first + u64(TILES_AHEAD) * TILE) * args.item_bytes, size = args.count * args.item_bytes;
    for (u32 offset = threadIdx.x * LINE_BYTES; offset < TILE * u32(args.item_bytes); offset += THREADS * LINE_BYTES)
      if (start + offset < size)
        prefetch(static_cast<const u8*>(args.items) + (args.reverse ? size - 1 - (start + offset) : start + offset));
  }

  INLINE void load() {
    const bool has_nulls = args.nulls || args.item_kind == TIME;
    fetch_ahead();
    if (is_whole() && items_are_words() && !has_nulls)
      load_vectors();
    else
      load_items();
    if (HAS_ROWS) find_heads();
    await_copies();
    if (has_nulls || present < TILE) {
#pragma unroll 1
      for (int i = 0; i < ITEMS; ++i) {
        if (slot(i) < present && !args.is_null(first + slot(i))) continue;
        null_flags |= 1u << i;
        striped(i) = args.neutral;
      }
      volatile u64& has_items = args.report->has_items;
      if (has_nulls && null_flags != ~0u >> (32 - ITEMS) && !has_items) has_items = 1;
    }
    __syncthreads();
  }

  // Results that are not the running total itself: nulls, the empty total, and those too large.
  INLINE void amend() {
    const bool marks_empty = args.exclusive && args.empty != args.start;
    const bool narrows = args.checked && args.highest - args.lowest != ~0ull;
    if (!args.nulls && args.item_kind != TIME && !marks_empty && !narrows) return;
#pragma unroll 1
    for (int i = 0; i < ITEMS; ++i) {
      Word& word = striped(i);
      if (null_flags >> i & 1)
        word = args.item_kind == TIME ? Word(NOT_A_TIME) : 0;
      else if (marks_empty && word == args.start && !args.follows_an_item(first + slot(i)))
        word = args.empty;
      else if (narrows && word - args.lowest > args.highest - args.lowest)
        args.report_overflow(first + slot(i));
    }
    __syncthreads();
  }

  template <class Result, class Narrow> INLINE void store_as(Narrow narrow) const {
    Result* origin = static_cast<Result*>(args.out) + args.index(first + threadIdx.x);
    const int step = args.reverse ? -THREADS : THREADS;
#pragma unroll 8
    for (int i = 0; i < ITEMS; ++i)
      if (slot(i) < present) origin[i * step] = narrow(striped(i));
  }

  INLINE void store_vectors() const {
    uint4* origin = reinterpret_cast<uint4*>(static_cast<Word*>(args.out) + first) + threadIdx.x;
#pragma unroll
    for (int i = 0; i < VECTORS; ++i) origin[i * THREADS] = *striped_vector(i);
  }

  INLINE void store() {
    __syncthreads();
    amend();
    if (is_whole() && args.out_bytes == WORD_BYTES)
      store_vectors();
    else if (WORD_BYTES == 8 && args.out_is_bfloat)
      store_as<u16>([](Word word) { return double_to_bfloat(as_double(word)); });
    else if (WORD_BYTES == 8 && args.word_kind == FLOAT && args.out_bytes == 2)
      store_as<u16>([](Word word) { return double_to_half(as_double(word)); });
    else if (WORD_BYTES == 8 && args.word_kind == FLOAT && args.out_bytes == 4)
      store_as<float>([](Word word) { return float(as_double(word)); });
    else
      with_width(args.out_bytes, [&](auto zero) { store_as<decltype(zero)>([](Word word) { return word; }); });
  }
};
