// Finds where runs of equal rows start: each column marks the rows at which it changes. The marks are then listed,
// or give each run's item and length, or each item's rank.
#include "rows.cuh"

constexpr int BATCH = 4;  // words of marks that a warp works on at once, to have more loads in flight

struct ChangeArgs {
  const void* items;
  u64 count, word_bytes, words_per_item;
  u64 infinity;  // its bits, if the items are floats
  u64 is_bool, ignores_sign;
  u64 mask;    // the bits that count
  u32* marks;  // a bit for each row, and one for the end
};

// One pattern of bits for all words that count as equal.
template <class Word> INLINE Word canonical(Word word, const ChangeArgs& args) {
  word &= args.mask;
  if (args.is_bool) return word != 0;
  const Word magnitude = word & Word(Word(~Word()) >> 1);
  if (!args.infinity) return args.ignores_sign && word != magnitude ? Word(0 - word) : word;
  return magnitude > args.infinity ? Word(~Word()) : magnitude && !args.ignores_sign ? word : magnitude;
}

KERNEL mark_changes(const ChangeArgs args) {
  with_width(args.word_bytes, [&](auto zero) {
    using Word = decltype(zero);
    const Word* words = static_cast<const Word*>(args.items);
    const u64 step = args.words_per_item;
    for (u64 first = (grid_thread() - lane_id()) * BATCH; first <= args.count; first += grid_size() * BATCH) {
      bool changes[BATCH] = {};
      for (u64 part = 0; part < step; ++part) {
        Word own[BATCH], previous[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
          const u64 row = first + i * WARP + lane_id();
          const bool is_inner = row > 0 && row < args.count;
          own[i] = is_inner ? words[row * step + part] : zero;
          previous[i] = is_inner ? words[(row - 1) * step + part] : zero;
        }
#pragma unroll
        for (int i = 0; i < BATCH; ++i) changes[i] |= canonical(own[i], args) != canonical(previous[i], args);
      }
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const u64 row = first + i * WARP + lane_id();
        const u32 lanes = __ballot_sync(ALL_LANES, changes[i] || row == 0 || row == args.count);
        if (lane_id() == 0 && lanes) atomicOr(&args.marks[row / WARP], lanes);
      }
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

// The marks, with what each word needs of the others, so that any item finds its run at once.
struct Runs {
  const u32* marks;
  u64 words;
  u64* before;  // [words + 1]: how many marks the earlier words have
  u64* heads;   // the position of the last of those
  u64* tails;   // that of the first mark in a later word

  INLINE u32 marks_through(u64 item) const { return marks[item / WARP] & (ALL_LANES >> (WARP - 1 - item % WARP)); }
  INLINE u64 number(u64 item) const { return before[item / WARP] + __popc(marks_through(item)) - 1; }

  INLINE u64 start(u64 item) const {
    const u32 own = marks_through(item);
    return own ? item - item % WARP + (WARP - 1 - __clz(own)) : heads[item / WARP];
  }

  INLINE u64 stop(u64 item) const {
    const u32 later = marks[item / WARP] >> item % WARP >> 1;
    return later ? item + __ffs(later) : tails[item / WARP];
  }

  // The word that holds this mark. Mostly it is the one guessed.
  INLINE u64 word_of(u64 mark, u64 guess) const {
    if (marks[guess]) return guess;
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
};

// Here `positions` is the `before` of `Runs`.
KERNEL index_marks(const MarkArgs args) {
  const u64 own = __popc(own_marks(args)), before = args.counts[blockIdx.x] + sum_of_earlier_threads(own);
  if (grid_thread() == 0) args.positions[0] = 0;
  if (grid_thread() < args.words) args.positions[grid_thread() + 1] = before + own;
}

// The first word and the last always have a mark.
KERNEL span_marks(const Runs runs) {
  for (u64 word = grid_thread(); word < runs.words; word += grid_size()) {
    if (word > 0) {
      const u64 earlier = runs.word_of(runs.before[word] - 1, word - 1);
      runs.heads[word] = earlier * WARP + (WARP - 1 - __clz(runs.marks[earlier]));
    }
    if (word + 1 < runs.words) {
      const u64 later = runs.word_of(runs.before[word + 1], word + 1);
      runs.tails[word] = later * WARP + __ffs(runs.marks[later]) - 1;
    }
  }
}

struct TakeArgs {
  Runs runs;
  u64 count, takes_last;
  const void* items;
  void* out;
  u64 word_bytes, words_per_item;
  u64* lengths;  // or null
};

// A warp reads a word of marks with each lane, and then takes those that have any in turn, with a lane for each bit.
KERNEL take_runs(const TakeArgs args) {
  with_width(args.word_bytes, [&](auto zero) {
    using Word = decltype(zero);
    const Word* __restrict__ items = static_cast<const Word*>(args.items);
    Word* __restrict__ out = static_cast<Word*>(args.out);
    const u64 step = args.words_per_item;
    for (u64 word = grid_thread(); word - lane_id() < args.runs.words; word += grid_size()) {
      const u32 own = word < args.runs.words ? args.runs.marks[word] : 0;
      const u64 before = own ? args.runs.before[word] : 0, tail = own ? args.runs.tails[word] : 0;
      for (u32 filled = __ballot_sync(ALL_LANES, own != 0); filled;) {
        u64 runs[BATCH], picks[BATCH];
        bool takes[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; ++i, filled &= filled - 1) {
          const int turn = filled ? __ffs(filled) - 1 : 0;
          const u32 marks = __shfl_sync(ALL_LANES, own, turn), later = marks >> lane_id() >> 1;
          const u64 next = __shfl_sync(ALL_LANES, tail, turn), start = (word - lane_id() + turn) * WARP + lane_id();
          const u64 stop = later ? start + __ffs(later) : next;
          runs[i] = __shfl_sync(ALL_LANES, before, turn) + __popc(marks & ((1u << lane_id()) - 1));
          picks[i] = args.takes_last ? stop - 1 : start;
          takes[i] = filled && (marks >> lane_id() & 1) && start < args.count;
          if (takes[i] && args.lengths) args.lengths[runs[i]] = stop - start;
        }
        for (u64 part = 0; part < step; ++part) {
          Word taken[BATCH];
#pragma unroll
          for (int i = 0; i < BATCH; ++i) taken[i] = takes[i] ? items[picks[i] * step + part] : zero;
#pragma unroll
          for (int i = 0; i < BATCH; ++i)
            if (takes[i]) out[runs[i] * step + part] = taken[i];
        }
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
