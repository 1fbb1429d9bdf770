// What all scans share: a tile is loaded into shared memory as 64-bit words (int64, uint64 or
// float64; see gpu/arithmetic.py), each thread scans ITEMS consecutive words in place, and the
// tile is narrowed to the result's type and stored. Positions count in the scan's direction.
#pragma once
#include "tile_prefix.cuh"

constexpr int TILE = THREADS * ITEMS;
constexpr u64 TOP_BIT = 1ull << 63;
constexpr u64 NOT_A_TIME = TOP_BIT;
static_assert(ITEMS <= 32, "a thread keeps its null flags in one word");

enum Kind : u64 { BOOLEAN, UNSIGNED, SIGNED, FLOAT, TIME };

struct ScanReport {
  u64 overflow;    // the complement of the first position that overflowed, or 0
  u64 non_finite;  // a plain float sum left the finite range
  u32 ticket;
};

struct ScanArgs {
  const void* items;
  const u8* nulls;  // optional
  void* out;
  u64 count;
  Kind item_kind;
  u64 item_bytes;
  Kind word_kind;
  u64 out_bytes;
  u64 exclusive, reverse, smallest, checked;
  u64 neutral, start, empty;  // words: a null's, the scan's first, and the result of no items
  u64 lowest, highest;        // words: what the result's type can hold
  ScanReport* report;         // zeroed
  u64 *tree, *second_tree;    // zeroed

  INLINE u64 index(u64 position) const { return reverse ? count - 1 - position : position; }

  INLINE bool is_null(u64 position) const {
    if (item_kind == TIME) return static_cast<const u64*>(items)[index(position)] == NOT_A_TIME;
    return nulls && nulls[index(position)];
  }

  INLINE bool follows_an_item(u64 position) const {
    while (position > 0)
      if (!is_null(--position)) return true;
    return false;
  }

  INLINE void report_overflow(u64 position) const {
    if (*static_cast<volatile u64*>(&report->overflow) < ~position) atomicMax(&report->overflow, ~position);
  }
};

INLINE double as_double(u64 word) { return __longlong_as_double(word); }
INLINE u64 as_word(double value) { return __double_as_longlong(value); }

struct ScanTile {
  const ScanArgs& args;
  u64* words;
  u32 number;
  u64 first;
  int present;
  u32 null_flags = 0;  // of the items that this thread loads and stores

  INLINE explicit ScanTile(const ScanArgs& args) : args(args) {
    words = reinterpret_cast<u64*>(dynamic_shared());
    number = take_ticket(&args.report->ticket);
    first = u64(number) * TILE;
    present = smaller<u64>(args.count - first, TILE);
  }

  // One word of padding after each thread's run keeps both access patterns off the same bank.
  INLINE u64& own(int i) const { return words[threadIdx.x * (ITEMS + 1) + i]; }
  INLINE u64& striped(int i) const { return words[slot(i) + slot(i) / ITEMS]; }
  INLINE static int slot(int i) { return i * THREADS + threadIdx.x; }
  INLINE u64 own_position(int i) const { return first + threadIdx.x * ITEMS + i; }

  template <class Item, class Widen> INLINE void load_as(Widen widen) {
    const Item* origin = static_cast<const Item*>(args.items) + args.index(first);
    const int step = args.reverse ? -1 : 1;
    Item items[ITEMS];
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) items[i] = origin[step * smaller(slot(i), present - 1)];
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) striped(i) = widen(items[i]);
  }

  template <class Item> INLINE void load_integers() {
    if (args.word_kind == FLOAT)
      load_as<Item>([](Item item) { return as_word(double(item)); });
    else
      load_as<Item>([](Item item) { return u64(item); });
  }

  INLINE void load() {
    const u64 bytes = args.item_bytes;
    if (args.item_kind == BOOLEAN) {
      const u64 one = args.word_kind == FLOAT ? as_word(1.0) : 1;
      load_as<u8>([=](u8 item) { return item ? one : 0; });
    } else if (args.item_kind == FLOAT) {
      if (bytes == 2) load_as<u16>([](u16 item) { return as_word(half_to_double(item)); });
      if (bytes == 4) load_as<float>([](float item) { return as_word(item); });
      if (bytes == 8) load_as<u64>([](u64 item) { return item; });
    } else if (args.item_kind == UNSIGNED) {
      with_width(bytes, [&](auto zero) { load_integers<decltype(zero)>(); });
    } else {
      if (bytes == 1) load_integers<signed char>();
      if (bytes == 2) load_integers<short>();
      if (bytes == 4) load_integers<int>();
      if (bytes == 8) load_integers<i64>();
    }
    if (args.nulls || args.item_kind == TIME || present < TILE) {
      for (int i = 0; i < ITEMS; ++i) {
        if (slot(i) < present && !args.is_null(first + slot(i))) continue;
        null_flags |= 1u << i;
        striped(i) = args.neutral;
      }
    }
    __syncthreads();
  }

  // Results that are not the running total itself: nulls, the empty total, and those too large.
  INLINE void amend() {
    const bool marks_empty = args.exclusive && args.empty != args.start;
    const bool narrows = args.checked && args.highest - args.lowest != ~0ull;
    if (!null_flags && !marks_empty && !narrows) return;
    for (int i = 0; i < ITEMS; ++i) {
      u64& word = striped(i);
      if (null_flags >> i & 1)
        word = args.item_kind == TIME ? NOT_A_TIME : 0;
      else if (marks_empty && word == args.start && !args.follows_an_item(first + slot(i)))
        word = args.empty;
      else if (narrows && word - args.lowest > args.highest - args.lowest)
        args.report_overflow(first + slot(i));
    }
  }

  template <class Result, class Narrow> INLINE void store_as(Narrow narrow) const {
    Result* origin = static_cast<Result*>(args.out) + args.index(first);
    const int step = args.reverse ? -1 : 1;
#pragma unroll
    for (int i = 0; i < ITEMS; ++i)
      if (slot(i) < present) origin[step * slot(i)] = narrow(striped(i));
  }

  INLINE void store() {
    __syncthreads();
    amend();
    if (args.word_kind == FLOAT && args.out_bytes == 2)
      store_as<u16>([](u64 word) { return double_to_half(as_double(word)); });
    else if (args.word_kind == FLOAT && args.out_bytes == 4)
      store_as<float>([](u64 word) { return float(as_double(word)); });
    else
      with_width(args.out_bytes, [&](auto zero) { store_as<decltype(zero)>([](u64 word) { return word; }); });
  }
};
