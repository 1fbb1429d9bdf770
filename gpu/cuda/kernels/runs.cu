// Finds where runs of equal rows start: each column marks the rows at which it changes. The marks are then listed,
// or give each run's item and length, or each item's rank.
#include "rows.cuh"

constexpr int BATCH = 4;  // items that a thread works on at once, to have more loads in flight

struct ChangeArgs {
  const void* items;
  u64 count, word_bytes, words_per_item;
  u64 infinity;  // its bits, if the items are floats
  u64 is_bool, ignores_sign;
  u64 mask;   // the bits that count
  u8* marks;  // a bit for each row, and one for the end
};

// One pattern of bits for all words that count as equal.
template <class Word> INLINE Word canonical(Word word, const ChangeArgs& args) {
  word &= args.mask;
  if (args.is_bool) return word != 0;
  const Word magnitude = word & Word(Word(~Word()) >> 1);
  if (!args.infinity) return args.ignores_sign && word != magnitude ? Word(0 - word) : word;
  return magnitude > args.infinity ? Word(~Word()) : magnitude && !args.ignores_sign ? word : magnitude;
}

template <class Word> struct alignas(sizeof(Word) > 1 ? 16 : 8) Eight {
  Word words[8];
};

// For eight rows of one word each, in a few wide loads. They have a row before them.
template <class Word> INLINE u32 changes_among_words(const Word* first, const ChangeArgs& args) {
  const Eight<Word> eight = *reinterpret_cast<const Eight<Word>*>(first);
  Word previous = canonical(first[-1], args);
  u32 changes = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const Word own = canonical(eight.words[i], args);
    changes |= u32(own != previous) << i;
    previous = own;
  }
  return changes;
}

template <class Word> INLINE u32 changes_among_rows(const Word* words, u64 first, const ChangeArgs& args) {
  const u64 step = args.words_per_item;
  u32 changes = 0;
  for (u64 row = first; row < first + 8 && row <= args.count; ++row) {
    bool differs = row == 0 || row == args.count;
    for (u64 at = row * step; !differs && at < (row + 1) * step; ++at)
      differs = canonical(words[at], args) != canonical(words[at - step], args);
    changes |= u32(differs) << (row - first);
  }
  return changes;
}

// A thread owns a byte of marks at a time, so it needs no atomics.
KERNEL mark_changes(const ChangeArgs args) {
  with_width(args.word_bytes, [&](auto zero) {
    using Word = decltype(zero);
    const Word* words = static_cast<const Word*>(args.items);
    const bool loads_wide = args.words_per_item == 1 && u64(words) % alignof(Eight<Word>) == 0;
    for (u64 first = 8 * grid_thread(); first <= args.count; first += 8 * grid_size()) {
      const u32 earlier = args.marks[first / 8];
      const bool is_inner = first > 0 && first + 8 <= args.count;
      args.marks[first / 8] = earlier | (loads_wide && is_inner ? changes_among_words(words + first, args)
                                                                : changes_among_rows(words, first, args));
    }
  });
}

struct RowMarkArgs {
  Rows rows;
  u32* marks;
};

// No run goes on from one sorted row into the next.
KERNEL mark_rows(const RowMarkArgs args) {
  for (u64 row = grid_thread(); row < args.rows.count; row += grid_size()) {
    const u64 start = args.rows.start(row);
    atomicOr(&args.marks[start / WARP], 1u << start % WARP);
  }
}

// A tile is one word of marks for each thread of a block.
struct MarkArgs {
  const u32* marks;
  u64 words;
  u64* counts;  // of each tile's marks; then of those before each tile, and of all
  u64 tiles;
  u64* positions;
};

INLINE u32 own_marks(const MarkArgs& args) { return grid_thread() < args.words ? args.marks[grid_thread()] : 0; }

KERNEL count_marks(const MarkArgs args) {
  const u64 own = __popc(own_marks(args)), before = sum_of_earlier_threads(own);
  if (threadIdx.x == blockDim.x - 1) args.counts[blockIdx.x] = before + own;
}

// One block.
KERNEL offset_marks(const MarkArgs args) {
  const u64 share = (args.tiles + blockDim.x - 1) / blockDim.x;
  const u64 first = smaller(threadIdx.x * share, args.tiles), last = smaller(first + share, args.tiles);
  u64 own = 0;
  for (u64 tile = first; tile < last; ++tile) own += args.counts[tile];
  u64 sum = sum_of_earlier_threads(own);
  for (u64 tile = first; tile < last; ++tile) {
    const u64 count = args.counts[tile];
    args.counts[tile] = sum;
    sum += count;
  }
  if (threadIdx.x == blockDim.x - 1) args.counts[args.tiles] = sum;
}

// A warp takes its words in turn, with a lane for each bit, so that its stores lie side by side.
KERNEL list_marks(const MarkArgs args) {
  const u32 own = own_marks(args);
  const u64 before = args.counts[blockIdx.x] + sum_of_earlier_threads(__popc(own));
  for (u32 filled = __ballot_sync(ALL_LANES, own != 0); filled; filled &= filled - 1) {
    const int turn = __ffs(filled) - 1;
    const u32 word = __shfl_sync(ALL_LANES, own, turn);
    const u64 first = __shfl_sync(ALL_LANES, before, turn);
    if (word >> lane_id() & 1)
      args.positions[first + __popc(word & ((1u << lane_id()) - 1))] = (grid_thread() - lane_id() + turn) * WARP + lane_id();
  }
}

// The marks, counted so that any one is found at once.
struct Marks {
  const u32* bits;
  u64 words;
  const u64* before;  // [words + 1]: how many marks the earlier words have

  // The word that holds this mark. Mostly it is the one guessed.
  INLINE u64 word_of(u64 mark, u64 guess) const {
    if (bits[guess]) return guess;
    u64 low = 0, high = words - 1;
    while (low < high) {
      const u64 middle = low + (high - low) / 2;
      if (before[middle + 1] <= mark)
        low = middle + 1;
      else
        high = middle;
    }
    return low;
  }

  // The first word and the last always have a mark.
  INLINE u64 last_before(u64 word) const {
    const u64 found = word_of(before[word] - 1, word - 1);
    return found * WARP + (WARP - 1 - __clz(bits[found]));
  }

  INLINE u64 first_from(u64 word) const {
    const u64 found = word_of(before[word], word);
    return found * WARP + __ffs(bits[found]) - 1;
  }
};

// With what each word needs of the others, so that any item finds its run at once.
struct Runs {
  Marks marks;
  u64* heads;  // the position of the last mark in an earlier word
  u64* tails;  // that of the first mark in a later word

  INLINE u32 marks_through(u64 item) const { return marks.bits[item / WARP] & (ALL_LANES >> (WARP - 1 - item % WARP)); }
  INLINE u64 number(u64 item) const { return marks.before[item / WARP] + __popc(marks_through(item)) - 1; }

  INLINE u64 start(u64 item) const {
    const u32 own = marks_through(item);
    return own ? item - item % WARP + (WARP - 1 - __clz(own)) : heads[item / WARP];
  }

  INLINE u64 stop(u64 item) const {
    const u32 later = marks.bits[item / WARP] >> item % WARP >> 1;
    return later ? item + __ffs(later) : tails[item / WARP];
  }
};

// Here `positions` is the `before` of `Marks`.
KERNEL index_marks(const MarkArgs args) {
  const u64 own = __popc(own_marks(args)), before = args.counts[blockIdx.x] + sum_of_earlier_threads(own);
  if (grid_thread() == 0) args.positions[0] = 0;
  if (grid_thread() < args.words) args.positions[grid_thread() + 1] = before + own;
}

KERNEL span_marks(const Runs runs) {
  for (u64 word = grid_thread(); word < runs.marks.words; word += grid_size()) {
    if (word > 0) runs.heads[word] = runs.marks.last_before(word);
    if (word + 1 < runs.marks.words) runs.tails[word] = runs.marks.first_from(word + 1);
  }
}

struct TakeArgs {
  Marks marks;
  u64 takes_last;
  const void* items;
  void* out;
  u64 word_bytes, words_per_item;
  u64* lengths;  // or null
};

// Lanes whose words are full of marks would otherwise all write to two banks of shared memory.
INLINE u32 padded(u32 index) { return index + index / WARP * 2; }

// A block lists its tile's marks and then takes a run with each thread, so short runs and long ones keep all lanes busy.
KERNEL take_runs(const TakeArgs args) {
  __shared__ u16 starts[THREADS * (WARP + 2)];  // within the tile
  __shared__ u64 tail;
  const Marks& marks = args.marks;
  const u64 first_word = u64(blockIdx.x) * THREADS, stop_word = smaller(first_word + THREADS, marks.words);
  const u64 first_run = marks.before[first_word], origin = first_word * WARP;
  const u32 listed = marks.before[stop_word] - first_run;
  if (!listed) return;
  if (grid_thread() < stop_word) {
    u32 index = marks.before[grid_thread()] - first_run;
    for (u32 own = marks.bits[grid_thread()]; own; own &= own - 1)
      starts[padded(index++)] = threadIdx.x * WARP + __ffs(own) - 1;
  }
  const bool is_last = stop_word == marks.words;
  if (threadIdx.x == 0 && !is_last) tail = marks.first_from(stop_word);
  __syncthreads();

  const u32 runs = listed - is_last;  // the last mark of all is the end
  with_width(args.word_bytes, [&](auto zero) {
    using Word = decltype(zero);
    const u64 step = args.words_per_item;
    const Word* __restrict__ items = static_cast<const Word*>(args.items);
    Word* __restrict__ out = static_cast<Word*>(args.out) + first_run * step;
    for (u32 first = threadIdx.x; first < runs; first += THREADS * BATCH) {
      u64 picks[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const u32 own = first + i * THREADS, run = smaller(own, runs - 1);
        const u64 start = origin + starts[padded(run)], stop = run + 1 < listed ? origin + starts[padded(run + 1)] : tail;
        picks[i] = args.takes_last ? stop - 1 : start;
        if (own < runs && args.lengths) args.lengths[first_run + own] = stop - start;
      }
      for (u64 part = 0; part < step; ++part) {
        Word taken[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; ++i) taken[i] = items[picks[i] * step + part];
#pragma unroll
        for (int i = 0; i < BATCH; ++i)
          if (first + i * THREADS < runs) out[(first + i * THREADS) * step + part] = taken[i];
      }
    }
  });
}

enum Method { AVERAGE, MIN, MAX, DENSE, ORDINAL };

// An average is carried as twice itself, which is whole.
INLINE u64 finished(u64 rank, u64 method) { return method == AVERAGE ? __double_as_longlong(0.5 * double(rank)) : rank; }

struct RankArgs {
  Runs runs;
  Rows rows;
  const u64* positions;
  u64 count, positions_in_rows, method;
  u64* out;
  // If not null, the ranks wait here with their places, which are shifted up to the top of their words.
  u32 *places, *ranks;
  u64 shift;
};

INLINE u64 rank_of(u64 item, u64 row, const RankArgs& args) {
  if (args.method == ORDINAL) return item + 1 - row;
  if (args.method == DENSE) return args.runs.number(item) - args.runs.number(row) + 1;
  const u64 lowest = args.runs.start(item) + 1 - row, highest = args.runs.stop(item) - row;
  return args.method == AVERAGE ? lowest + highest : args.method == MIN ? lowest : highest;
}

KERNEL rank_runs(const RankArgs args) {
  for (u64 first = (grid_thread() - lane_id()) * BATCH + lane_id(); first < args.count; first += grid_size() * BATCH) {
    u64 places[BATCH], ranks[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) places[i] = args.positions[smaller(first + i * WARP, args.count - 1)];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const u64 item = smaller(first + i * WARP, args.count - 1), row = args.rows.start_of_row_holding(item);
      ranks[i] = rank_of(item, row, args);
      places[i] += args.positions_in_rows ? row : 0;
    }
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const u64 item = first + i * WARP;
      if (item >= args.count) break;
      if (args.places)
        args.places[item] = u32(places[i] << args.shift), args.ranks[item] = u32(ranks[i]);
      else
        args.out[places[i]] = finished(ranks[i], args.method);
    }
  }
}

// The places are a permutation, and grouped by their leading bits. So a tile of them holds just its own, in some order.
KERNEL scatter_ranks(const RankArgs args) {
  __shared__ u32 ranks[RANK_TILE];
  const u64 first = u64(blockIdx.x) * RANK_TILE;
  const u32 count = smaller<u64>(RANK_TILE, args.count - first);
#pragma unroll 4
  for (u32 i = threadIdx.x; i < count; i += blockDim.x)
    ranks[(args.places[first + i] >> args.shift) % RANK_TILE] = args.ranks[first + i];
  __syncthreads();
  for (u32 i = threadIdx.x; i < count; i += blockDim.x) args.out[first + i] = finished(ranks[i], args.method);
}
