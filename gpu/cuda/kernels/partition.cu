// Splits a stretch of items in place: those whose code is at most a bound go left, the others right.
// Each tile is split by itself. What then lies on the wrong side is a few known runs, and the
// k-th stray item on the left changes places with the k-th from the far end.
// Compiled with ITEMS for each thread.
#include "key_order.cuh"

constexpr int TILE = THREADS * ITEMS;
constexpr int WARPS = THREADS / WARP;

struct SampleArgs {
  const Key* keys;
  u64 count, samples;
  u64* codes;
  KeyOrder order;
};

// At scattered positions: an even stride would never meet a run that lies in one place twice.
KERNEL sample_codes(const SampleArgs args) {
  for (u64 i = grid_thread(); i < args.samples; i += grid_size()) {
    u64 noise = (i + 1) * 0x9e3779b97f4a7c15ull;
    noise = (noise ^ noise >> 32) * 0xd6e8feb86659fd93ull;
    noise = (noise ^ noise >> 32) * 0xd6e8feb86659fd93ull;
    args.codes[i] = args.order.encode(args.keys[__umul64hi(noise, args.count)]);
  }
}

struct SplitReport {
  u64 lefts;
  u64 just_above;  // items whose code is the bound plus one
};

struct SplitArgs {
  Key* keys;
  void* payload;
  u64 payload_bytes, count, tiles, bound;
  u64* lefts_before;    // [tiles + 1]; each tile's own count, until `offset_tiles`
  SplitReport* report;  // zeroed
  KeyOrder order;
};

// Reads every item of the tile before it writes any.
template <class Item> INLINE void move_items(Item* items, const u32 (&slots)[ITEMS], int own, int present) {
  Item held[ITEMS];
#pragma unroll
  for (int i = 0; i < ITEMS; ++i)
    if (own + i * WARP < present) held[i] = items[own + i * WARP];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < ITEMS; ++i)
    if (own + i * WARP < present) items[slots[i]] = held[i];
}

KERNEL __launch_bounds__(THREADS) split_tiles(const SplitArgs args) {
  __shared__ u32 warp_lefts[WARPS], warp_just_above[WARPS];
  const u64 first = u64(blockIdx.x) * TILE;
  const int present = smaller<u64>(args.count - first, TILE), own = warp_id() * WARP * ITEMS + lane_id();
  Key codes[ITEMS];
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) codes[i] = args.order.encode(args.keys[first + smaller(own + i * WARP, present - 1)]);

  u32 slots[ITEMS], lefts = 0, just_above = 0;
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) {
    const bool held = own + i * WARP < present;
    const u32 lanes = __ballot_sync(ALL_LANES, held && codes[i] <= args.bound);
    slots[i] = lefts + __popc(lanes & ((1u << lane_id()) - 1));
    lefts += __popc(lanes);
    just_above += __popc(__ballot_sync(ALL_LANES, held && codes[i] == args.bound + 1));
  }
  if (lane_id() == 0) warp_lefts[warp_id()] = lefts, warp_just_above[warp_id()] = just_above;
  __syncthreads();

  u32 earlier = 0;
  lefts = just_above = 0;
  for (int warp = 0; warp < WARPS; ++warp) {
    if (warp == warp_id()) earlier = lefts;
    lefts += warp_lefts[warp], just_above += warp_just_above[warp];
  }
  if (threadIdx.x == 0) {
    args.lefts_before[blockIdx.x] = lefts;
    if (just_above) atomicAdd(&args.report->just_above, u64(just_above));
  }
  if (lefts == 0 || lefts == present) return;
#pragma unroll
  for (int i = 0; i < ITEMS; ++i)
    slots[i] = codes[i] <= args.bound ? earlier + slots[i] : lefts + own + i * WARP - (earlier + slots[i]);
  move_items(args.keys + first, slots, own, present);
  if (args.payload_bytes == 4) move_items(static_cast<u32*>(args.payload) + first, slots, own, present);
  if (args.payload_bytes == 8) move_items(static_cast<u64*>(args.payload) + first, slots, own, present);
}

// One block.
KERNEL __launch_bounds__(THREADS) offset_tiles(const SplitArgs args) {
  const u64 share = (args.tiles + THREADS - 1) / THREADS;
  const u64 first = threadIdx.x * share, stop = smaller(first + share, args.tiles);
  u64 own = 0;
  for (u64 tile = first; tile < stop; ++tile) own += args.lefts_before[tile];
  u64 before = sum_of_earlier_threads(own);
  for (u64 tile = first; tile < stop; ++tile) {
    own = args.lefts_before[tile];
    args.lefts_before[tile] = before;
    before += own;
  }
  if (threadIdx.x == THREADS - 1) args.report->lefts = args.lefts_before[args.tiles] = before;
}

// The tile in [low, high] that holds the left item of this rank.
INLINE u64 tile_of(const u64* lefts_before, u64 rank, u64 low, u64 high) {
  while (low < high) {
    const u64 middle = high - (high - low) / 2;
    if (lefts_before[middle] <= rank)
      low = middle;
    else
      high = middle - 1;
  }
  return low;
}

template <class Item> INLINE void exchange(Item* items, u64 a, u64 b) {
  const Item first = items[a], second = items[b];
  items[a] = second, items[b] = first;
}

// A block for each tile that starts left of the split.
KERNEL __launch_bounds__(THREADS) swap_strays(const SplitArgs args) {
  const u64* before = args.lefts_before;
  const u64 lefts = before[args.tiles], through = before[blockIdx.x + 1], tile_start = u64(blockIdx.x) * TILE;
  const u64 first = tile_start + through - before[blockIdx.x], stop = smaller(tile_start + TILE, lefts);
  if (first >= stop) return;
  const auto partner_rank = [&](u64 position) { return lefts - 1 - (position - through); };
  const u64 high = tile_of(before, partner_rank(first), 0, args.tiles - 1);
  const u64 low = tile_of(before, partner_rank(stop - 1), 0, high);
  for (u64 position = first + threadIdx.x; position < stop; position += THREADS) {
    const u64 rank = partner_rank(position), tile = tile_of(before, rank, low, high);
    const u64 partner = tile * TILE + rank - before[tile];
    exchange(args.keys, position, partner);
    if (args.payload_bytes == 4) exchange(static_cast<u32*>(args.payload), position, partner);
    if (args.payload_bytes == 8) exchange(static_cast<u64*>(args.payload), position, partner);
  }
}
