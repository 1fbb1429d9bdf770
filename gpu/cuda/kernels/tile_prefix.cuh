// The running total that precedes each thread, across the whole grid, in a single pass.
//
// Tiles publish their totals in a fixed tree with WARP children to a node, and a tile's prefix is
// the fold of its elder siblings on every level. Unlike a look-back that stops at whichever
// prefix happens to be ready, the order of operations never depends on timing, so float results
// repeat bit for bit.
//
// An Op has a State, identity() and an associative combine(earlier, later).
#pragma once
#include "common.cuh"

constexpr int WARPS = THREADS / WARP;
constexpr int LEVEL_BITS = 5;
constexpr int MAX_LEVELS = 7;  // enough for the largest grid
static_assert(WARPS > MAX_LEVELS, "one warp reads each level and one more publishes");

template <class State> union Pieces {
  static constexpr int COUNT = sizeof(State) / sizeof(u32);
  State state;
  u32 piece[COUNT];
};

template <class State> INLINE State from_lane(State state, int lane) {
  Pieces<State> pieces{state};
#pragma unroll
  for (int i = 0; i < pieces.COUNT; ++i) pieces.piece[i] = __shfl_sync(ALL_LANES, pieces.piece[i], lane & (WARP - 1));
  return pieces.state;
}

template <class Op, class State> INLINE State warp_scan(State state) {
#pragma unroll
  for (int step = 1; step < WARP; step *= 2) {
    const State earlier = from_lane(state, lane_id() - step);
    if (lane_id() >= step) state = Op::combine(earlier, state);
  }
  return state;
}

// Each 32-bit piece of a node shares a 64-bit word with its own ready flag, so no fence is needed.
template <class Op> struct Tree {
  using State = typename Op::State;
  static constexpr int PIECES = Pieces<State>::COUNT;
  static constexpr u64 READY = 1ull << 32;

  volatile u64* words;  // zeroed

  INLINE volatile u64* node(int level, u32 index) const {
    u64 skipped = 0;
    for (int below = 0; below < level; ++below) skipped += (gridDim.x >> below * LEVEL_BITS) + 1;
    return words + (skipped + index) * PIECES;
  }

  INLINE void publish(int level, u32 index, State state) const {
    if (lane_id() != 0) return;
    const Pieces<State> pieces{state};
    volatile u64* target = node(level, index);
#pragma unroll
    for (int i = 0; i < PIECES; ++i) target[i] = READY | pieces.piece[i];
  }

  INLINE static bool read(const volatile u64* node, Pieces<State>& pieces) {
    u64 ready = READY;
#pragma unroll
    for (int i = 0; i < PIECES; ++i) {
      const u64 word = node[i];
      pieces.piece[i] = u32(word);
      ready &= word;
    }
    return ready;
  }

  INLINE State fold_elders(int level, u32 index) const {
    Pieces<State> pieces{Op::identity()};
    const int elders = index % WARP;
    const volatile u64* source = node(level, index - elders + lane_id());
    // Hundreds of blocks poll the same few nodes, so only the one likely to be last is watched.
    constexpr int PAUSE_NANOSECONDS = 100;
    if (lane_id() == elders - 1)
      while (!read(source, pieces)) __nanosleep(PAUSE_NANOSECONDS);
    __syncwarp();
    if (lane_id() < elders - 1)
      while (!read(source, pieces)) __nanosleep(PAUSE_NANOSECONDS);
    return from_lane(warp_scan<Op>(pieces.state), WARP - 1);
  }

  // The youngest child of a node publishes that node too.
  INLINE void publish_upwards(u32 index, State total) const {
    publish(0, index, total);
    for (int level = 0; index % WARP == WARP - 1; ++level) {
      total = Op::combine(fold_elders(level, index), total);
      index /= WARP;
      publish(level + 1, index, total);
    }
  }
};

template <class Op, class State> INLINE State grid_prefix(State own_total, Tree<Op> tree, u32 tile) {
  __shared__ State warp_totals[WARPS], level_totals[MAX_LEVELS];
  const State inclusive = warp_scan<Op>(own_total);
  if (lane_id() == WARP - 1) warp_totals[warp_id()] = inclusive;
  __syncthreads();

  State earlier_warps = Op::identity();
  for (int warp = 0; warp < warp_id(); ++warp) earlier_warps = Op::combine(earlier_warps, warp_totals[warp]);

  int levels = 0;
  for (u32 index = tile; index; index /= WARP) ++levels;
  if (warp_id() == WARPS - 1) {
    tree.publish_upwards(tile, Op::combine(earlier_warps, warp_totals[WARPS - 1]));
  } else if (warp_id() < levels) {
    const State elders = tree.fold_elders(warp_id(), tile >> warp_id() * LEVEL_BITS);
    if (lane_id() == 0) level_totals[warp_id()] = elders;
  }
  __syncthreads();

  State prefix = Op::identity();
  for (int level = levels - 1; level >= 0; --level) prefix = Op::combine(prefix, level_totals[level]);
  prefix = Op::combine(prefix, earlier_warps);
  const State earlier_lanes = from_lane(inclusive, lane_id() - 1);
  return lane_id() ? Op::combine(prefix, earlier_lanes) : prefix;
}
